"""Single files that a command writes where the user says, such as a chart or an ONNX model."""

import mmap
from contextlib import suppress
from pathlib import Path

from treadle.errors import SettingError

SIGNATURE = "Made by Treadle"
"""It stands in the metadata of the pictures that Treadle writes."""


def require_replaceable(path: Path, signature: bytes = SIGNATURE.encode()) -> None:
    """Refuse to write over a file unless it is empty, or holds the bytes by which Treadle knows its own."""
    if not path.is_file() or not path.stat().st_size:
        return
    with suppress(OSError), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(signature) >= 0:
            return
    raise SettingError(f"This would overwrite {path}, which Treadle did not write. Move it, or name another place.")
