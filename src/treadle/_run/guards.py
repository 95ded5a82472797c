"""The check before every write into a locked folder: does this process still own it?

A lock registers its check here, and the functions in `files.py` call it. So no writer has to be handed the lock.
"""

from collections.abc import Callable
from pathlib import Path

OwnershipCheck = Callable[[], None]
"""Raises `RunError` if its folder no longer belongs to this process."""

checks_by_folder: dict[Path, OwnershipCheck] = {}
"""Each folder is spelled as it was given to the lock."""


def checks_for(path: Path) -> list[OwnershipCheck]:
    """Return the checks of the locked folders that contain `path`.

    A file that stays open keeps them, since it may be closed only after the lock is released.
    """
    return [check for folder, check in list(checks_by_folder.items()) if path.is_relative_to(folder)]


def require_still_ours(path: Path) -> None:
    """Raise `RunError` if `path` lies in a locked folder that has been moved, removed or taken over."""
    for check in checks_for(path):
        check()
