"""The Trainer's `settings=` and `info=` as plain dicts, from a namespace, a dataclass, pydantic or OmegaConf."""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from treadle._configs import omega
from treadle.errors import SettingError

_MAX_DEPTH = 100
_HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|secret|(api|access|secret|private|wandb)_?key|(api|access|auth|hf|hub)_?token)$|^token$",
    re.IGNORECASE,
)


def as_plain_dict(argument: str, config: object) -> dict[str, Any]:
    """Return a copy of the Trainer's `argument` in which configs are dicts, enums their names and paths text.

    Nobody has picked the entries of a whole config, so a password or a key among them is hidden.
    """
    if config is None:
        return {}
    plain = _to_plain(config, argument, 0, hides_secrets=False)
    if not isinstance(plain, dict):
        given = f"the class {config.__name__}" if isinstance(config, type) else f"a {type(config).__name__}"
        raise SettingError(
            f"{argument}= takes a dict, a Namespace, a dataclass, a pydantic model or a DictConfig, not {given}. "
            "For another object, pass vars(object)."
        )
    return plain


def _to_plain(value: object, argument: str, depth: int, *, hides_secrets: bool) -> object:
    if depth > _MAX_DEPTH:
        raise SettingError(f"{argument}= holds itself, or is nested over {_MAX_DEPTH} levels deep.")
    if (contents := _contents_of_config(value)) is not None:
        value = contents
        hides_secrets = True

    def convert(item: object) -> object:
        return _to_plain(item, argument, depth + 1, hides_secrets=hides_secrets)

    if isinstance(value, Mapping):
        return {
            _plain_leaf(key): _HIDDEN if hides_secrets and _is_secret(key, item) else convert(item)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [convert(item) for item in value]
    return _plain_leaf(value)


def _contents_of_config(value: object) -> object:
    """Return a config's fields as a dict, or a `ListConfig`'s items. For any other value return None."""
    if omega.is_omegaconf(value):
        return omega.resolved(value)
    if isinstance(value, (argparse.Namespace, SimpleNamespace)):
        return vars(value)
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def _plain_leaf(value: object) -> object:
    if isinstance(value, Enum):  # one that is text or a number too is known by that
        return value.value if isinstance(value, (str, int, float)) else value.name
    return str(value) if isinstance(value, PurePath) else value


def _is_secret(key: object, value: object) -> bool:
    return isinstance(value, str) and _SECRET_NAME.search(str(key)) is not None
