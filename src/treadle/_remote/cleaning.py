"""Freeing the local disk of runs that have not been used here for a week. Only what their stores have is deleted."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from treadle._checkpoint.store import CheckpointStore
from treadle._remote.working_folder import FolderState
from treadle._run import names
from treadle._run.lock import RunLock
from treadle.errors import RunError

_IDLE_SECONDS = 7 * 24 * 3600


def clean_idle_homes(root: Path) -> None:
    """Delete the tensors of the idle runs in `root`, which holds a folder for each URL. A resume fetches them again."""
    for home in root.iterdir():
        with suppress(OSError, RunError):
            if re.fullmatch(r"[0-9a-f]{20}", home.name) and time.time() - home.stat().st_mtime > _IDLE_SECONDS:
                _clean(home)


def _clean(home: Path) -> None:
    for name in ("objects", "views"):
        shutil.rmtree(home / name, ignore_errors=True)
    if not FolderState.read(home).is_uploaded:
        return
    lock = RunLock(home / "writer", for_run=False)
    try:
        state = FolderState.read(home)
        if state.is_uploaded:
            FolderState(claim=state.claim).write(home)  # nothing trusts the folder from here on
            for folder in home.glob("work/*"):
                if (folder / names.INVENTORY).exists():
                    CheckpointStore(folder).remove_all()
    finally:
        lock.release()
