"""Where `check` and `predict` may write."""

from contextlib import suppress
from pathlib import Path

from treadle._run.outputs import require_replaceable
from treadle.errors import SettingError

_OF_FILES = (".csv", ".json", ".txt", ".npy", ".png", ".tif", ".tiff", ".jpg")


def check_picture(data: str, out: Path | None) -> Path:
    path = out or Path(f"{Path(data).resolve().stem}-check.jpg")
    require_replaceable(path)
    return path


def file_in(out: Path, usual: str, beginnings: dict[str, bytes]) -> Path:
    """`out`, or the `usual` file in it if it is a folder. `beginnings` says by suffix how our own files begin: any
    other that is there is likely somebody's labels."""
    path = out if out.suffix and not out.is_dir() else out / usual
    if path.suffix.lower() not in beginnings:
        raise SettingError(f"--out {out} must be a {' or '.join(beginnings)} file, or a folder.")
    ours = beginnings[path.suffix.lower()]
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(ours)) not in (b"", ours):
            raise SettingError(f"--out would overwrite {path}, which Treadle did not predict. Name another file.")
    return path


def require_folder(out: Path) -> None:
    if out.is_file() or (out.suffix.lower() in _OF_FILES and not out.is_dir()):
        raise SettingError(f"--out {out} must be a folder.")
