"""Where `check` and `predict` write."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from treadle._run.outputs import require_replaceable
from treadle.errors import SettingError

_OF_FILES = (".csv", ".json", ".txt", ".npy", ".png", ".tif", ".tiff", ".jpg")
_WHOLE_FOLDER = "predictions"


class Destination(NamedTuple):
    folder: Path
    name: str
    """That of the output in the folder. A new output replaces all files of the one with its name."""


def check_picture(data: str, out: Path | None) -> Path:
    path = out or Path(f"{Path(data).resolve().stem}-check.jpg")
    require_replaceable(path)
    return path


def file_or_folder(out: Path, suffixes: Sequence[str]) -> tuple[Destination, str]:
    """Also gives the table's name: that of `out`, or in a folder `predictions` with the first suffix."""
    if out.is_dir() or not (out.suffix or out.is_file()):
        return Destination(out, _WHOLE_FOLDER), f"predictions{suffixes[0]}"
    if out.suffix.lower() not in suffixes:
        raise SettingError(f"--out {out} must be a {' or '.join(suffixes)} file, or a folder.")
    return Destination(out.parent, out.name), out.name


def folder_only(out: Path) -> Destination:
    if out.is_file() or (out.suffix.lower() in _OF_FILES and not out.is_dir()):
        raise SettingError(f"--out {out} must be a folder.")
    return Destination(out, _WHOLE_FOLDER)
