"""Checking the URL of a run, and the local folders that belong to it."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple, overload

from treadle._run.files import reporting_write_errors
from treadle._run.user_cache import cache_folder
from treadle._urls import as_url, url_of, urls_by_folder
from treadle.errors import SettingError

_WITHIN_RUN = re.compile(r"(?P<run>.+)/(?P<inner>checkpoints/step-[^/]+(/[^/]+)?|weights/[^/]+\.safetensors)")
_PASSWORD_OR_QUERY = re.compile(r"^[^/]*:.*@|[?#]", re.DOTALL)
_SCHEMES_WITH_A_USER = ("abfs", "abfss", "az", "sftp", "ssh")


class Location(NamedTuple):
    """A place in a store."""

    run: str
    """The URL of the run, or of a folder of runs."""
    inner: str
    """The checkpoint or the file of weights within the run, or nothing for the run itself."""


def local_path(location: str | os.PathLike[str]) -> Path:
    """Return the path that the user means. A URL gives its place in the run's working folder, which may not exist."""
    url = as_url(location)
    if url is None:
        return Path(location).expanduser()
    run, inner = _split(checked_url(url))
    folder = working_folder(run)
    urls_by_folder[folder] = run
    return folder / inner


@overload
def run_folder(location: None) -> None: ...
@overload
def run_folder(location: str | os.PathLike[str]) -> Path: ...


def run_folder(location: str | os.PathLike[str] | None) -> Path | None:
    """Return the folder that a run is trained in, for a `run_dir` that is a path, a URL or None."""
    if location is None:
        return None
    folder = local_path(location)
    if as_url(location) and (place := locate(folder)) and place.inner:
        raise SettingError(f"{folder} is a part of a run. Name a folder for a run, and branch with from_checkpoint=.")
    return folder


def locate(path: Path) -> Location | None:
    """Return the place in a store that a result of `local_path` stands for. Return None for any other path."""
    url = url_of(path)
    if url is None:
        return None
    location = _split(url)
    return location if path == working_folder(location.run) / location.inner else None


def checked_url(url: str) -> str:
    """Return the URL in its one spelling. An error never repeats it, since it may hold a credential."""
    scheme, _, rest = url.partition("://")
    has_user = "@" in rest.partition("/")[0] and scheme not in _SCHEMES_WITH_A_USER
    if has_user or _PASSWORD_OR_QUERY.search(rest):
        raise SettingError(
            f"The {scheme}:// URL has a user, a password or a query, which would end up in logs. Leave that out, and "
            "give credentials as the store's own tools take them, such as in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        )
    if ":" in scheme or scheme in ("http", "https"):
        raise SettingError(f"A run cannot be kept at a {scheme}:// URL. Name its store, as in s3://bucket/runs/pets.")
    if scheme == "file":
        return f"file://{Path(rest).expanduser().resolve().as_posix()}"
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if not parts or ".." in parts:
        raise SettingError(f"A URL needs a bucket and a folder, and no '..', as in {scheme}://bucket/runs/pets.")
    return f"{scheme}://{'/'.join(parts)}"


def working_folder(url: str) -> Path:
    """Return where the run at `url` is trained on this machine. It has the run's name, which trackers show."""
    return home_of(url) / "work" / folder_name(url)


def folder_name(url: str) -> str:
    return re.sub(r"[\\:]", "_", url.rstrip("/").rpartition("/")[2])


def home_of(url: str) -> Path:
    """Return the folder for all that this machine keeps of the run at `url`."""
    root = Path(os.environ.get("TREADLE_WORK_DIR") or cache_folder("runs")).expanduser().resolve()
    return root / hashlib.sha256(os.fsencode(url)).hexdigest()[:20]


def make_home(url: str) -> Path:
    """Make `home_of(url)`, for this user alone: the store may admit fewer people than the machine does."""
    home = home_of(url)
    with reporting_write_errors(home):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.chmod(0o700)
        home.touch()  # its date tells when the run was last used here
    return home


def _split(url: str) -> Location:
    match = _WITHIN_RUN.fullmatch(url)
    return Location(match["run"], match["inner"]) if match else Location(url, "")
