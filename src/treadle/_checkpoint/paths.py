"""Telling whether a path that the user gives is a run or a checkpoint, and saying what is wrong with any other."""

from pathlib import Path

from treadle._checkpoint.manifest import MANIFEST_FILE
from treadle._checkpoint.store import CheckpointStore
from treadle._run import names
from treadle._run.confinement import require_confined, require_no_links
from treadle.errors import RunError

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")

_MAX_CHECKPOINTS_IN_MESSAGE = 12
_WHAT_TO_NAME = "Name a run's folder, or a folder in its checkpoints/."


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a checkpoint's folder, which may be damaged."""
    if names.is_run(path):
        return False
    return (path / MANIFEST_FILE).exists() or (path.is_dir() and _is_named_like_checkpoint(path))


def require_run_or_checkpoint(path: Path) -> None:
    """Raise `RunError` unless `path` is a folder that is safe to read as one or the other."""
    if not path.exists():
        raise missing_path_error(path, f"There is no run or checkpoint at {path}: no such folder.")
    if is_checkpoint(path):
        require_no_links(path.iterdir())
    elif path.is_dir():
        require_confined(path)
    elif path.suffix in PICKLE_SUFFIXES:
        raise RunError(f"{path} is a pickle, which Treadle never opens. {_WHAT_TO_NAME}")
    elif is_checkpoint(path.parent):
        raise RunError(f"{path} is one file of a checkpoint. Name its folder, {path.parent}.")
    else:
        raise RunError(
            f"{path} is a file, and not a checkpoint with the optimizer's state and the step. {_WHAT_TO_NAME} To start "
            f"from weights alone, use trainer.load({str(path)!r}) or init_from={path}."
        )


def missing_path_error(path: Path, message: str) -> RunError:
    """Return the error for a path that does not exist: `message`, unless it names a step of a run."""
    if path.parent.name != "checkpoints" or not path.parent.is_dir():
        return RunError(message)
    existing = [checkpoint.name for checkpoint in CheckpointStore(path.parent.parent).list_checkpoints()]
    listed = ", ".join(existing[-_MAX_CHECKPOINTS_IN_MESSAGE:]) or "none"
    if len(existing) > _MAX_CHECKPOINTS_IN_MESSAGE:
        listed += f" and {len(existing) - _MAX_CHECKPOINTS_IN_MESSAGE} earlier ones"
    return RunError(
        f"There is no checkpoint {path}. A run keeps its two newest checkpoints and the pinned ones, and this one "
        f"has {listed}."
    )


def no_checkpoint_error(folder: Path) -> RunError:
    """Return the error for a folder in which no checkpoint was found."""
    if (folder / "weights" / names.WEIGHTS_INDEX).exists():
        return RunError(f"{folder} holds no checkpoint: it was trained with checkpoints switched off.")
    if names.is_run(folder):
        return RunError(f"{folder} holds no checkpoint yet.")
    return RunError(f"{folder} is neither a run nor a checkpoint. {_WHAT_TO_NAME}")


def _is_named_like_checkpoint(path: Path) -> bool:
    return path.parent.name == "checkpoints" and names.CHECKPOINT.fullmatch(path.name) is not None
