"""Treadle's exceptions and its warning, with the helpers that word and issue them."""

import difflib
import operator
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from treadle._output import guarded_streams
from treadle._urls import with_urls

__all__ = [
    "DataError",
    "MismatchError",
    "NonFiniteError",
    "PeerError",
    "RunError",
    "SettingError",
    "TreadleError",
    "TreadleWarning",
]


class TreadleError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return with_urls(super().__str__())


class SettingError(TreadleError, ValueError):
    """An argument or setting is wrong, or differs from the one that the run was started with."""


class DataError(TreadleError, ValueError):
    """A file, sample or label cannot be used."""


class RunError(TreadleError):
    """A run folder, checkpoint or weights file cannot be read or written."""


class NonFiniteError(TreadleError, ArithmeticError):
    """A loss, gradient or weight is NaN or infinite."""

    step: int | None = None
    """The step whose loss or gradient it was."""


class MismatchError(TreadleError):
    """`verify` found that a job does not repeat, or does not resume, bit for bit."""


class PeerError(TreadleError):
    """Another process of the job has failed or died."""


class TreadleWarning(UserWarning):
    """The run goes on, but the user should know."""


def is_launched() -> bool:
    """Return whether `torchrun`, or a launcher like it, started this process."""
    # Some platforms set `RANK` alone on any task.
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_rank_zero() -> bool:
    """Return whether this is the job's main process. It needs no torch, and works before the process group exists."""
    return not is_launched() or os.environ["RANK"] == "0" or os.environ["WORLD_SIZE"] == "1"


def warn(message: str) -> None:
    """Issue a `TreadleWarning`, on the main process only."""
    if not is_rank_zero():
        return
    # `warnings.warn` shows a text once per process; a second run in a notebook must hear it too.
    with guarded_streams():
        warnings.warn_explicit(with_urls(message), TreadleWarning, "treadle", 0)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name closest to a misspelt one, or an empty text."""
    matches = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def require_whole_number(name: str, value: Any, minimum: int) -> int:
    """Return the setting `name` as an int. Raise a `SettingError` unless it is an integer of at least `minimum`."""
    with suppress(TypeError):
        if operator.index(value) >= minimum:
            return operator.index(value)
    raise SettingError(f"{name}={value!r} must be a whole number, {minimum} or more.")
