"""The folder in which Treadle keeps what it can make or fetch again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """Return the folder of this name in the user's cache. `Path.home` would raise for a user who has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "treadle", name)  # noqa: PTH111
