"""The run that a branch was started from, as reports and experiment trackers name it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from typing_extensions import TypedDict

from treadle._run.validation import Count, is_valid

_URL_SECRETS = re.compile(r"(?<=://)[^/]*@|[?#].*")


class _StoredParent(TypedDict):
    """The entry `parent` of `run.json`."""

    run: str
    checkpoint: str
    step: Count


class Parent(NamedTuple):
    """A branch's parent, which may no longer exist."""

    location: str
    """A path from the branch's folder, or a URL without its user, password and query."""
    checkpoint: str
    step: int
    """The last step that the branch has from it."""

    @property
    def name(self) -> str:
        """The name of its folder."""
        return re.split(r"[/\\]", self.location.rstrip("/\\"))[-1]


def parent_of(metadata: Mapping[str, object]) -> Parent | None:
    """Return the parent in a `run.json`, or None if the run is no branch or that entry is damaged."""
    stored = metadata.get("parent")
    if not isinstance(stored, dict) or not is_valid(stored, _StoredParent):
        return None
    location = _URL_SECRETS.sub("", stored["run"]) if "://" in stored["run"] else stored["run"]
    return Parent(location, stored["checkpoint"], stored["step"])
