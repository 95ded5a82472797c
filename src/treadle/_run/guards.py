"""The checks that come before any write into a folder whose lock this process has taken.

A lock sets its check here, and the functions in `files.py` call it. So no writer has to be handed the lock.
"""

from collections.abc import Callable
from pathlib import Path

checks: dict[Path, Callable[[], None]] = {}
"""By folder, spelled as it was given to the lock. Each raises `RunError` if the folder is no longer ours."""


def checks_for(path: Path) -> list[Callable[[], None]]:
    """A file that stays open keeps them, since it may be closed only after the lock is released."""
    return [check for folder, check in list(checks.items()) if path.is_relative_to(folder)]


def require_still_ours(path: Path) -> None:
    """Refuse to touch `path` if it lies in a locked folder that has been moved, removed or taken over."""
    for check in checks_for(path):
        check()
