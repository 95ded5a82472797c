"""Checkpoint writing on the disk: write a checkpoint atomically, find and verify the newest, and delete old ones.

`checkpoints/step-N/` holds a few `.safetensors` files and a manifest of their hashes. The manifest also names the
files in `weights/` that the run had kept by then, such as its best. Whatever else lies in the two folders is the
user's: the run's inventory tells them apart.
"""

import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from treadle._checkpoint.manifest import (
    EMA_FILE,
    MANIFEST_FILE,
    MODEL_FILE,
    STATE_FILE,
    DamagedCheckpointError,
    encode_manifest,
    read_manifest,
    require_hash,
)
from treadle._migration import FORMAT
from treadle._run import names
from treadle._run.files import (
    PARTIAL,
    atomic_write,
    make_folder,
    rename,
    reporting_write_errors,
    sync_file,
    sync_folder,
)
from treadle._run.guards import require_still_ours
from treadle._run.inventory import Inventory, inventory_of
from treadle.errors import RunError, warn

FileWriter = Callable[[IO[bytes]], str]
"""Writes a file's content, and returns its SHA-256."""

_CHECKPOINTS_TO_KEEP = 2
_PARTIAL_NAME = re.compile(rf"\.(old-)?({names.CHECKPOINT.pattern}|{names.WEIGHTS.pattern}){re.escape(PARTIAL)}")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and the content of its manifest."""

    path: Path
    manifest: dict[str, Any]

    @classmethod
    def verified(cls, path: Path) -> "Checkpoint":
        """Read the manifest, and check the hash of each file. Raise `DamagedCheckpointError` if one fails."""
        manifest = read_manifest(path)
        for name, sha256 in manifest["files"].items():
            require_hash(path / name, sha256)
        return cls(path, manifest)


class CheckpointStore:
    """The folders `checkpoints/` and `weights/` of one run."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.checkpoints = run / "checkpoints"
        self.weights = run / "weights"
        self._written_weights: dict[Path, tuple[int, int]] = {}
        """The size and time of each weights file that this process wrote, which spares hashing it before it goes."""

    def write_checkpoint(self, step: int, writers: Mapping[str, FileWriter], fields: Mapping[str, object]) -> None:
        """Write a checkpoint into a hidden folder, and rename that once all of it is on the disk.

        Args:
            writers: the function that writes each file, by the file's name.
            fields: further entries for the manifest.
        """
        inventory = inventory_of(self._run)
        target = self._path_for_step(step, inventory)
        partial = target.with_name(f".{target.name}{PARTIAL}")
        with reporting_write_errors(target):
            try:
                require_still_ours(partial)
                partial.mkdir(parents=True)
                hashes = {name: _write_synced(partial / name, write) for name, write in writers.items()}
                manifest = {"format": FORMAT, "layout": "whole", "step": step, "files": hashes, **fields}
                _write_manifest(partial, manifest)
                sync_folder(partial)
                for name in names.RESULTS:  # the run has gone on, so they no longer describe it
                    inventory.remove(self._run / name)
                inventory.add(target, hashes[MODEL_FILE])
                replaced = _rename_for_removal(target)  # a step is saved twice when the run's settings change there
                rename(partial, target)
                sync_folder(self.checkpoints)
                _remove(replaced)
            finally:
                with suppress(OSError, RunError):
                    _remove(partial)

    def write_weights(self, name: str, write: FileWriter) -> str:
        """Write a file in `weights/` atomically, and return its SHA-256."""
        inventory = inventory_of(self._run)
        path = self.weights / name
        inventory.refuse_if_foreign(path)
        make_folder(self.weights)
        with atomic_write(path) as file:
            sha256 = write(file)
            inventory.add(path, sha256)
        with reporting_write_errors(path):
            self._written_weights[path] = _size_and_time(path)
        return sha256

    def free_weights_name(self, step: int, *, ema: bool, taken: Collection[str] = ()) -> str:
        """Return a name for this step's weights that is not among `taken`, and not that of a file of the user's."""
        inventory = inventory_of(self._run)
        suffix = "-ema" if ema else ""
        candidates = names.numbered(self.weights / f"step-{step:010d}{suffix}.safetensors")
        return next(path.name for path in candidates if path.name not in taken and not inventory.is_foreign(path))

    def list_checkpoints(self) -> list[Path]:
        """Return the run's checkpoints, the oldest first and not yet verified."""
        if not names.is_run(self._run):  # a folder of bare checkpoints can be read from, but no run starts in one
            return self._all_checkpoints()
        return self._checkpoints_of_run(inventory_of(self._run))

    def newest(self) -> Checkpoint | None:
        """Return the run's newest checkpoint that verifies. Raise `RunError` if there are some, and none does."""
        paths = self.list_checkpoints()
        for path in reversed(paths):
            try:
                return Checkpoint.verified(path)
            except DamagedCheckpointError as error:
                warn(f"{error} Falling back to the checkpoint before it.")
        if paths:
            raise RunError(f"Every checkpoint in {self.checkpoints} is damaged. Move that folder away to start afresh.")
        if foreign := self._all_checkpoints():
            raise RunError(
                f"{foreign[-1]} was not written by a run in {self._run}, and there is no checkpoint that was. Move it "
                f"away to start afresh. To use its weights, name it in full: trainer.load({str(foreign[-1])!r}), or "
                f"init_from={foreign[-1]}."
            )
        return None

    def clear_after(self, checkpoint: Checkpoint | None) -> None:
        """Remove what a kill left half written, and set aside the damaged checkpoints that `newest` skipped."""
        inventory = inventory_of(self._run)
        with reporting_write_errors(self.checkpoints):
            for folder in (self.checkpoints, self.weights):
                for path in names.matching(folder, f".*{PARTIAL}", _PARTIAL_NAME):
                    _remove(path)
            for path in self._checkpoints_of_run(inventory):
                if checkpoint and _position(path) > _position(checkpoint.path) and inventory.is_listed(path):
                    candidates = names.numbered(path.with_name(f"damaged-{path.name}"))
                    rename(path, next(candidate for candidate in candidates if not candidate.exists()))
                    inventory.note_removed(path)

    def remove_old(self, weights_in_use: Iterable[str], *, keep: int = _CHECKPOINTS_TO_KEEP) -> None:
        """Delete all but the newest `keep` checkpoints, and the weights that are neither in use nor named by one.

        All that is the user's stays.
        """
        inventory = inventory_of(self._run)
        with reporting_write_errors(self.checkpoints):
            checkpoints = self._checkpoints_of_run(inventory)
            old_checkpoints = checkpoints[:-keep] if keep else checkpoints
            for path in old_checkpoints:
                if _is_removable(path, inventory):
                    _remove(_rename_for_removal(path))
                    inventory.note_removed(path)
            self._remove_unused_weights(weights_in_use, inventory)

    def remove_all(self) -> None:
        """Remove the run's checkpoints and weights, and their folders unless the user has something in them."""
        self.clear_after(None)
        self.remove_old([], keep=0)
        for folder in (self.checkpoints, self.weights):
            require_still_ours(folder)
            with suppress(OSError):
                folder.rmdir()

    def _remove_unused_weights(self, weights_in_use: Iterable[str], inventory: Inventory) -> None:
        needed = set(weights_in_use)
        for checkpoint in self._checkpoints_of_run(inventory):
            try:
                needed.update(read_manifest(checkpoint)["weights"])
            except DamagedCheckpointError:
                return  # there is no telling what it names
        for path in names.matching(self.weights, "step-*", names.WEIGHTS):
            if path.name in needed:
                continue
            if self._written_weights.pop(path, None) == _size_and_time(path):
                _remove(path)
                inventory.note_removed(path)
            else:
                inventory.remove(path)

    def _all_checkpoints(self) -> list[Path]:
        """Return all that is named like a checkpoint, the oldest first."""
        return sorted(names.matching(self.checkpoints, "step-*", names.CHECKPOINT), key=_position)

    def _checkpoints_of_run(self, inventory: Inventory) -> list[Path]:
        """Return those that this run wrote, with the damaged ones and any deleted one that the user has put back."""
        return [path for path in self._all_checkpoints() if _was_written_by_run(path, inventory)]

    def _path_for_step(self, step: int, inventory: Inventory) -> Path:
        """Return the path of a new checkpoint. It replaces the run's last one of this step, or else sorts after it."""
        newest = max(self._checkpoints_of_run(inventory), key=_position, default=None)

        def is_usable(path: Path) -> bool:
            if newest and _position(newest).step == step and _position(path) < _position(newest):
                return False
            return not path.exists() or (_was_written_by_run(path, inventory) and _is_removable(path, inventory))

        return next(filter(is_usable, names.numbered(self.checkpoints / f"step-{step:010d}")))


class _Position(NamedTuple):
    """Orders checkpoints from old to new."""

    step: int
    number_within_step: int


def _position(checkpoint: Path) -> _Position:
    match = names.CHECKPOINT.fullmatch(checkpoint.name)
    assert match is not None
    return _Position(int(match["step"]), int(match["count"] or 1))


def _was_written_by_run(checkpoint: Path, inventory: Inventory) -> bool:
    """Another run's may have been copied in under the same name, so the hash of its model must be known too."""
    if not inventory.ever_wrote(checkpoint):
        return False
    try:
        return inventory.ever_wrote(checkpoint, read_manifest(checkpoint)["files"][MODEL_FILE])
    except DamagedCheckpointError:
        return inventory.is_listed(checkpoint)


def _is_removable(checkpoint: Path, inventory: Inventory) -> bool:
    """Return False for a checkpoint of the run's that the user has put back, or has put anything into."""
    try:
        file_names = read_manifest(checkpoint)["files"].keys()
    except DamagedCheckpointError:
        file_names = {MODEL_FILE, EMA_FILE, STATE_FILE}
    if not inventory.is_listed(checkpoint) or not checkpoint.is_dir():
        return False
    return {path.name for path in checkpoint.iterdir()} <= {*file_names, MANIFEST_FILE}


def _write_synced(path: Path, write: FileWriter) -> str:
    require_still_ours(path)
    with path.open("xb") as file:
        sha256 = write(file)
        sync_file(file)
    return sha256


def _write_manifest(checkpoint: Path, manifest: Mapping[str, object]) -> None:
    path = checkpoint / MANIFEST_FILE
    content = encode_manifest(manifest)
    require_still_ours(path)
    with path.open("xb") as file:
        file.write(content)
        sync_file(file)


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _rename_for_removal(checkpoint: Path) -> Path:
    """Hide a checkpoint and return its new path, so that a kill never leaves part of one under its own name."""
    hidden = checkpoint.with_name(f".old-{checkpoint.name}{PARTIAL}")
    if checkpoint.exists():
        rename(checkpoint, hidden)
    return hidden


def _remove(path: Path) -> None:
    require_still_ours(path)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
