"""Turning the `--out` of `treadle predict` into a folder and the name of an output in it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.errors import SettingError

_FILE_SUFFIXES = (".csv", ".json", ".txt", ".npy", ".png", ".tif", ".tiff", ".jpg")
_OUTPUT_NAME_IN_FOLDER = "predictions"


class Destination(NamedTuple):
    """Where a prediction goes."""

    folder: Path
    name: str
    """The output's name in the folder. A new output replaces all files of the one with its name."""


def file_or_folder(out: Path, suffixes: Sequence[str]) -> tuple[Destination, str]:
    """Return the destination and the table's file name, which in a folder is `predictions` with the first suffix."""
    if out.is_dir() or not (out.suffix or out.is_file()):
        return Destination(out, _OUTPUT_NAME_IN_FOLDER), f"predictions{suffixes[0]}"
    if out.suffix.lower() not in suffixes:
        raise SettingError(f"--out {out} must be a {' or '.join(suffixes)} file, or a folder.")
    return Destination(out.parent, out.name), out.name


def folder_only(out: Path) -> Destination:
    """Return the destination of a prediction that needs a folder. Raise if `out` names a file."""
    if out.is_file() or (out.suffix.lower() in _FILE_SUFFIXES and not out.is_dir()):
        raise SettingError(f"--out {out} must be a folder.")
    return Destination(out, _OUTPUT_NAME_IN_FOLDER)
