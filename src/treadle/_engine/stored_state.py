"""Reading one small entry of a stored run's state, without verifying or loading its checkpoint."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle._checkpoint import tensorfile
from treadle._checkpoint.manifest import STATE_FILE
from treadle._checkpoint.store import CheckpointStore
from treadle._engine.progress import Progress
from treadle._remote import reading
from treadle.errors import RunError


def peek_state(source: Path, entry: str) -> Any:
    """Return an entry of `CheckpointState` from a checkpoint, or from a run's newest readable one; or else None.

    A checkpoint that cannot be read is for the resume to report.
    """
    with reading.fetched(source, reading.STATE) as local_source:
        return _peek_local_state(local_source, entry)


def _peek_local_state(source: Path, entry: str) -> Any:
    if not source.is_dir():
        return None
    checkpoints = [source] if (source / STATE_FILE).exists() else CheckpointStore(source).list_checkpoints()
    for path in reversed(checkpoints):
        with suppress(RunError):
            return tensorfile.read(path / STATE_FILE, entry)
    return None


def stored_progress(folder: Path | None) -> Progress:
    """Return how far the run in `folder` has come, which is not at all if there is none."""
    state = peek_state(folder, "progress") if folder else None
    return Progress.from_state_dict(state) if state else Progress()
