"""A branch's parent: finding its checkpoint, recording it in `run.json`, and copying its per-step log."""

import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle import _codec
from treadle._checkpoint.manifest import EXTRAS_SUFFIX, read_manifest
from treadle._checkpoint.paths import is_checkpoint
from treadle._checkpoint.sources import find_checkpoint
from treadle._checkpoint.store import Checkpoint
from treadle._engine.stored_state import stored_progress
from treadle._remote import reading
from treadle._remote.store import StoreError
from treadle._run import names
from treadle._run.files import atomic_write
from treadle._run.metadata import read_metadata
from treadle._urls import as_url, url_of
from treadle.errors import SettingError, TreadleError

_STEPS_LOG = "steps.jsonl"
_COPY_BYTES = 1 << 20
_UNFINISHED_STATES = {
    "paused": "is paused",
    "interrupted": "was interrupted",
    "failed": "has failed",
    "running": "is still running, or was killed",
}
_RANKED_LABEL = re.compile(r"best|best:.*|plateau:.*|epoch-\d+")
"""The labels that Treadle and its callbacks give. A user's callback may still need the weights under any other."""


@dataclass(frozen=True)
class ParentRun:
    """The run that a branch starts from."""

    folder: Path
    """The run's folder. For a checkpoint that was copied out of its run, it is the checkpoint's own."""
    checkpoint: Checkpoint
    metadata: dict[str, Any]
    """The content of its `run.json`, which is empty for such a checkpoint."""

    @classmethod
    def find(cls, source: Path, branch_folder: Path) -> "ParentRun":
        """Return the parent that `from_checkpoint=source` names."""
        source = _without_link(source)
        folder = _run_folder_of(source)
        if _is_same_place(folder, branch_folder):
            raise _own_parent_error(source)
        checkpoint = find_checkpoint(source)
        if not is_checkpoint(source):
            require_ended(folder, checkpoint.path)
        return cls(folder, checkpoint, read_metadata(folder) or {})

    @property
    def step(self) -> int:
        return self.checkpoint.manifest["step"]

    @property
    def digest(self) -> str:
        """The same for any checkpoint that has the same bytes."""
        return _codec.digest(self.checkpoint.manifest["files"])

    @property
    def last_attempt(self) -> dict[str, Any]:
        """The entry in its `run.json` of the attempt that reached the checkpoint."""
        attempts = self.metadata.get("attempts", [])
        earlier = [attempt for attempt in attempts if attempt.get("from_step", 0) < self.step]
        return (earlier or attempts or [{}])[-1]

    def entries_for_branch(self, branch_folder: Path) -> dict[str, object]:
        """Return what the branch's `run.json` holds of its parent."""
        parent = {
            "run": _relative_path(self.folder, branch_folder),
            "checkpoint": self.checkpoint.path.name,
            "step": self.step,
            "created": self.metadata.get("created"),
            "digest": self.digest,
        }
        return {"parent": parent} | {
            key: self.metadata[key] for key in ("model", "skipped_steps") if key in self.metadata
        }

    def labels_for_branch(self, *, is_variant: bool) -> list[str]:
        """Return the labels of the kept weights that a branch takes over. A variant keeps its own best ones."""
        labels = [label for label in self.checkpoint.manifest["kept"] if not label.endswith(EXTRAS_SUFFIX)]
        return [label for label in labels if not (is_variant and _RANKED_LABEL.fullmatch(label))]

    def copy_step_log(self, branch_folder: Path) -> dict[str, int]:
        """Copy `steps.jsonl` up to the checkpoint. Return its size by its name, or nothing if the parent lacks it."""
        source = self.folder / _STEPS_LOG
        size = self.checkpoint.manifest["logs"].get(_STEPS_LOG, 0)
        if not source.is_file() or source.stat().st_size < size:
            return {}
        with source.open("rb") as reader, atomic_write(branch_folder / _STEPS_LOG) as writer:
            for start in range(0, size, _COPY_BYTES):
                writer.write(reader.read(min(_COPY_BYTES, size - start)))
        return {_STEPS_LOG: size}


def require_ended(run: Path, newest_checkpoint: Path) -> None:
    """Raise unless the checkpoint is the run's end. Where else it lies depends on the clock, and not on the script."""
    progress = stored_progress(newest_checkpoint)
    if progress.ended:
        return
    status = (read_metadata(run) or {}).get("status")
    state = _UNFINISHED_STATES.get(str(status), "has no intact checkpoint of its end")
    place = url_of(run) or run
    raise SettingError(
        f"from_checkpoint={place} branches from that run's end, and it {state}. Its newest checkpoint is at step "
        f"{progress.step:,}, so the branch would depend on when it stopped. Resume it to its end first. To branch from "
        f"that step, name it: from_checkpoint={place}/checkpoints/{newest_checkpoint.name}"
    )


def require_same_parent(source: Path, folder: Path, metadata: dict[str, Any]) -> None:
    """Raise unless the run in `folder`, which is about to resume, was branched from `source`.

    The parent need not exist any more. It may also have gone on, or been moved.
    """
    with ExitStack() as stack:
        try:
            source = stack.enter_context(reading.fetched(source, reading.METADATA))
        except StoreError:  # a branch must resume without its parent's store
            if url_of(_run_folder_of(source)) == metadata.get("parent", {}).get("run"):
                return
            raise
        _require_same_parent(_without_link(source), folder, metadata)


def _require_same_parent(source: Path, folder: Path, metadata: dict[str, Any]) -> None:
    source_run = _run_folder_of(source)
    if _is_same_place(source_run, folder):
        raise _own_parent_error(source)
    if not metadata["attempts"]:  # its `run.json` was moved away, so there is no telling
        return
    parent = metadata.get("parent")
    if not isinstance(parent, dict):
        raise SettingError(
            f"{folder} holds a run that is no branch of {source}. Name another folder for the branch. To resume that "
            "run, leave from_checkpoint= out."
        )
    is_same_run = _is_recorded_parent(source_run, folder, parent)
    names_checkpoint = source_run != source
    if not is_same_run or (names_checkpoint and source.name != parent.get("checkpoint")):
        place = parent["run"] if as_url(parent["run"]) else os.path.normpath(folder / parent["run"])
        raise SettingError(
            f"{folder} was branched from step {parent['step']} of {place}, not from "
            f"what {source} holds now. Name another folder for a new branch. To resume this one, leave "
            "from_checkpoint= out."
        )


def _is_recorded_parent(run: Path, branch_folder: Path, parent: dict[str, Any]) -> bool:
    """A run that is gone counts by its place. One that was trained anew counts if it has come to the same bytes."""
    with suppress(TreadleError):
        if metadata := read_metadata(run):
            if metadata.get("created") == parent.get("created"):
                return True
            manifest = read_manifest(run / "checkpoints" / parent["checkpoint"])
            return _codec.digest(manifest["files"]) == parent.get("digest")
        return _relative_path(run, branch_folder) == parent["run"]
    return False


def _is_same_place(one: Path, other: Path) -> bool:
    return (url_of(one) or one.resolve()) == (url_of(other) or other.resolve())


def _without_link(source: Path) -> Path:
    """A link to a checkpoint must lead to its run too."""
    return source.resolve() if source.is_symlink() else source


def _run_folder_of(source: Path) -> Path:
    """Return the run that holds the checkpoint `source`, or else `source` itself."""
    if source.parent.name == "checkpoints" and names.CHECKPOINT.fullmatch(source.name):
        return source.parent.parent
    return source


def _relative_path(path: Path, start: Path) -> str:
    """Return a path that stays true when both folders are moved together, or else the URL or the whole path."""
    if url_of(path) or url_of(start):
        return url_of(path) or path.resolve().as_posix()
    try:
        return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()
    except ValueError:  # they are on two Windows drives
        return path.resolve().as_posix()


def _own_parent_error(source: Path) -> SettingError:
    return SettingError(
        f"from_checkpoint={source} is in the folder that the branch would be saved in. Name another folder for the "
        "branch. To resume the run itself, leave from_checkpoint= out."
    )
