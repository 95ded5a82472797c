"""Pinning a checkpoint that is already written, so that its run never deletes it. It needs no lock, and no torch."""

from pathlib import Path

from treadle._checkpoint.manifest import PIN_FILE, DamagedCheckpointError
from treadle._checkpoint.paths import is_checkpoint, no_checkpoint_error, require_run_or_checkpoint
from treadle._checkpoint.store import Checkpoint, CheckpointStore, is_pinned
from treadle._run.files import reporting_write_errors, sync_folder
from treadle._run.folds import refuse_cross_validation
from treadle.errors import RunError

_ATTEMPTS = 20


def pin_checkpoint(path: str | Path) -> Path:
    """Pin a checkpoint, or a run's newest one, and return its folder. The run may be live."""
    path = Path(path).expanduser()
    refuse_cross_validation(path, "pin")
    for _ in range(_ATTEMPTS):  # a live run may delete a checkpoint until the moment that it is pinned
        require_run_or_checkpoint(path)
        for checkpoint in _checkpoints_at(path)[-1:]:
            if _pin_if_present(checkpoint):
                return checkpoint
    raise no_checkpoint_error(path)


def unpin_checkpoint(path: str | Path) -> Path:
    """Remove the pin of a checkpoint, or of a run's newest pinned one, and return its folder."""
    path = Path(path).expanduser()
    require_run_or_checkpoint(path)
    pinned = [checkpoint for checkpoint in _checkpoints_at(path) if is_pinned(checkpoint)]
    if not pinned:
        raise RunError(f"{path} is not pinned." if is_checkpoint(path) else f"{path} has no pinned checkpoint.")
    with reporting_write_errors(pinned[-1]):
        (pinned[-1] / PIN_FILE).unlink(missing_ok=True)
    return pinned[-1]


def _checkpoints_at(path: Path) -> list[Path]:
    return [path] if is_checkpoint(path) else CheckpointStore(path).list_checkpoints()


def _pin_if_present(checkpoint: Path) -> bool:
    """Return False if the checkpoint has gone. Its hashes are checked once it is pinned, since that takes time."""
    was_pinned = is_pinned(checkpoint)
    with reporting_write_errors(checkpoint):
        try:
            (checkpoint / PIN_FILE).touch()
        except FileNotFoundError:
            return False
        sync_folder(checkpoint)
        try:
            Checkpoint.verified(checkpoint)
        except DamagedCheckpointError:
            if not checkpoint.exists():
                return False
            if not was_pinned:
                (checkpoint / PIN_FILE).unlink(missing_ok=True)
            raise
    return True
