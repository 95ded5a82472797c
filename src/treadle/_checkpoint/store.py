"""Checkpoint writing on the disk: write a checkpoint atomically, find and verify the newest, and delete old ones.

`checkpoints/step-N/` holds a few `.safetensors` files and a manifest of their hashes. The manifest also names the
files in `weights/` that the run had kept by then, such as its best, and the files in `frozen/` that any of them
needs. Whatever else lies in the three folders is the user's: the run's inventory tells them apart.
"""

import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from treadle._checkpoint.frozen_folder import DamagedFrozenFileError, FrozenFolder, require_frozen_files
from treadle._checkpoint.hashing import require_hashes
from treadle._checkpoint.manifest import (
    MANIFEST_FILE,
    PIN_FILE,
    DamagedCheckpointError,
    encode_manifest,
    frozen_hashes,
    part_file,
    part_file_names,
    read_manifest,
    shard_number,
)
from treadle._checkpoint.shard_files import UNPLACED_NAME, PublishedShard, place_shard
from treadle._checkpoint.weights_folder import WeightsFolder
from treadle._migration import FORMAT
from treadle._run import names
from treadle._run.files import (
    PARTIAL,
    FileWriter,
    rename,
    reporting_write_errors,
    sync_file,
    sync_folder,
)
from treadle._run.guards import require_still_ours
from treadle._run.inventory import Inventory, inventory_of
from treadle.errors import RunError, warn

_CHECKPOINTS_TO_KEEP = 2
_WRITTEN_NAMES = (names.CHECKPOINT, names.WEIGHTS, names.FROZEN, UNPLACED_NAME)
_PARTIAL_NAME = re.compile(rf"\.(old-)?({'|'.join(name.pattern for name in _WRITTEN_NAMES)}){re.escape(PARTIAL)}")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and the content of its manifest."""

    path: Path
    manifest: dict[str, Any]

    @classmethod
    def verified(cls, path: Path) -> "Checkpoint":
        """Read the manifest, and hash each file with its frozen ones. Raise `DamagedCheckpointError` if one fails."""
        manifest = read_manifest(path)
        require_hashes({path / name: sha256 for name, sha256 in manifest["files"].items()})
        require_frozen_files(frozen_hashes(manifest, manifest["files"]), path / _model_file(manifest))
        return cls(path, manifest)

    @property
    def run(self) -> Path | None:
        """The folder of its run, or None if it was copied out of that."""
        for path in (self.path, self.path.resolve()):
            if path.parent.name == "checkpoints":
                return path.parent.parent
        return None


class CheckpointStore:
    """The folders `checkpoints/`, `weights/` and `frozen/` of one run."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.is_on_main_disk = True
        """Whether this rank's folder is the one that rank 0 writes the run to."""
        self.checkpoints = run / "checkpoints"
        self.weights = WeightsFolder(run)
        self.frozen = FrozenFolder(run)

    def write_checkpoint(
        self,
        step: int,
        writers: Mapping[str, FileWriter],
        fields: Mapping[str, object],
        *,
        pinned: bool = False,
        shards: Mapping[str, PublishedShard] | None = None,
    ) -> None:
        """Write a checkpoint into a hidden folder, and rename that once all of it is on the disk.

        Args:
            writers: the function that writes each file, by the file's name.
            fields: further entries for the manifest.
            pinned: whether it is never deleted. One that replaces a pinned checkpoint is pinned in any case.
            shards: the shard files that the ranks have published, by their names in the checkpoint.
        """
        inventory = inventory_of(self.run)
        target = self._path_for_step(step, inventory)
        partial = target.with_name(f".{target.name}{PARTIAL}")
        with reporting_write_errors(target):
            try:
                require_still_ours(partial)
                partial.mkdir(parents=True)
                hashes = {name: _write_synced(partial / name, write) for name, write in writers.items()}
                for name, shard in (shards or {}).items():
                    place_shard(self.run, shard, partial / name)
                    hashes[name] = shard.sha256
                layout = "whole" if shards is None else "sharded"
                manifest = {"format": FORMAT, "layout": layout, "step": step, "files": hashes, **fields}
                _write_manifest(partial, manifest)
                if pinned:
                    (partial / PIN_FILE).touch()
                sync_folder(partial)
                self._remove_results()
                inventory.add(target, hashes[_model_file(manifest)])
                replaced = _rename_for_removal(target)  # a step is saved twice when the run's settings change there
                if is_pinned(replaced):
                    (partial / PIN_FILE).touch()
                    sync_folder(partial)
                rename(partial, target)
                sync_folder(self.checkpoints)
                self.weights.remove_index()
                _remove(replaced)
            finally:
                with suppress(OSError, RunError):
                    _remove(partial)

    def write_weights_index(self, step: int, fields: Mapping[str, object]) -> None:
        """Write the index of the labelled weights. It stands until the run saves a checkpoint, or starts again."""
        self._remove_results()
        self.weights.write_index(step, fields)

    def list_checkpoints(self) -> list[Path]:
        """Return the run's checkpoints, the oldest first and not yet verified."""
        if not names.is_run(self.run):  # a folder of bare checkpoints can be read from, but no run starts in one
            return self._all_checkpoints()
        return self._checkpoints_of_run(inventory_of(self.run))

    def newest(self) -> Checkpoint | None:
        """Return the run's newest checkpoint that verifies. Raise `RunError` if there are some, and none does."""
        paths = self.list_checkpoints()
        frozen_damage: DamagedFrozenFileError | None = None
        for path in reversed(paths):
            try:
                if frozen_damage and _position(path).step == 0:  # it may have been saved whole, and is untrained
                    break
                return Checkpoint.verified(path)
            except DamagedCheckpointError as error:
                if isinstance(error, DamagedFrozenFileError):
                    frozen_damage = error
                    if is_pinned(path):  # going back past it would write over the weights that it names
                        break
                warn(f"{error} Falling back to the checkpoint before it.")
        if frozen_damage:  # one file that can be put back is no reason to start afresh
            raise RunError(f"No checkpoint in {self.checkpoints} can be read. {frozen_damage}")
        if paths:
            raise RunError(f"Every checkpoint in {self.checkpoints} is damaged. Move that folder away to start afresh.")
        if foreign := self._all_checkpoints():
            raise RunError(
                f"{foreign[-1]} was not written by a run in {self.run}, and there is no checkpoint that was. Move it "
                f"away to start afresh. To use its weights, name it in full: trainer.load({str(foreign[-1])!r}), or "
                f"init_from={foreign[-1]}."
            )
        return None

    def restore_pinned(self) -> None:
        """Put back a pinned checkpoint that a kill has left hidden. Call it with the lock held, before `newest`."""
        with reporting_write_errors(self.checkpoints):
            for hidden in names.matching(self.checkpoints, f".old-*{PARTIAL}", _PARTIAL_NAME):
                path = hidden.with_name(hidden.name.removeprefix(".old-").removesuffix(PARTIAL))
                if is_pinned(hidden) and not path.exists():
                    rename(hidden, path)

    def clear_after(self, checkpoint: Checkpoint | None) -> None:
        """Clear away what is newer than the checkpoint that the run goes on from, or with None its start.

        That is what a kill left half written, and an index of weights with the files that only it names. The damaged
        checkpoints that `newest` skipped are set aside.
        """
        inventory = inventory_of(self.run)
        with reporting_write_errors(self.checkpoints):
            for folder in (self.checkpoints, self.weights.path, self.frozen.path):
                for path in names.matching(folder, f".*{PARTIAL}", _PARTIAL_NAME):
                    _remove(path)
            for path in self._checkpoints_of_run(inventory):
                if checkpoint and _position(path) > _position(checkpoint.path) and inventory.is_listed(path):
                    candidates = names.numbered(path.with_name(f"damaged-{path.name}"))
                    rename(path, next(candidate for candidate in candidates if not candidate.exists()))
                    inventory.note_removed(path)
            if self.weights.remove_index():
                self._remove_unused(self.weights.written, self.frozen.verified, inventory)

    def remove_old(
        self, weights_in_use: Iterable[str], frozen_in_use: Iterable[str], *, keep: int = _CHECKPOINTS_TO_KEEP
    ) -> None:
        """Delete all but the newest `keep` checkpoints, and the files that are neither in use nor named by one.

        Pinned checkpoints stay, and are not counted. All that is the user's stays too.
        """
        inventory = inventory_of(self.run)
        with reporting_write_errors(self.checkpoints):
            checkpoints = [path for path in self._checkpoints_of_run(inventory) if not is_pinned(path)]
            old_checkpoints = checkpoints[:-keep] if keep else checkpoints
            for path in old_checkpoints:
                if _is_removable(path, inventory):
                    _remove_unless_pinned(path, inventory)
            self._remove_unused(weights_in_use, frozen_in_use, inventory)

    def remove_all(self) -> None:
        """Remove the run's checkpoints and weights, and their folders unless the user has something in them."""
        self.clear_after(None)
        self.remove_old([], [], keep=0)
        for folder in (self.checkpoints, self.weights.path, self.frozen.path):
            require_still_ours(folder)
            with suppress(OSError):
                folder.rmdir()

    def _remove_results(self) -> None:
        """The run has gone on, so its final scores no longer describe it."""
        for name in names.RESULTS:
            inventory_of(self.run).remove(self.run / name)

    def _remove_unused(self, weights_in_use: Iterable[str], frozen_in_use: Iterable[str], inventory: Inventory) -> None:
        try:
            manifests = [read_manifest(checkpoint) for checkpoint in self._checkpoints_of_run(inventory)]
            if index := self.weights.read_index():
                manifests.append(index)
        except DamagedCheckpointError:
            return  # there is no telling what it names
        weights = set(weights_in_use)
        frozen = set(frozen_in_use)
        for manifest in manifests:
            weights.update(manifest["weights"])
            frozen.update(*manifest.get("frozen", {}).values())
        self.weights.remove_all_but(weights)
        self.frozen.remove_all_but(frozen)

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


def is_pinned(checkpoint: Path) -> bool:
    return (checkpoint / PIN_FILE).exists()


class _Position(NamedTuple):
    """Orders checkpoints from old to new."""

    step: int
    number_within_step: int


def _position(checkpoint: Path) -> _Position:
    match = names.CHECKPOINT.fullmatch(checkpoint.name)
    assert match is not None
    return _Position(int(match["step"]), int(match["count"] or 1))


def _model_file(manifest: Mapping[str, Any]) -> str:
    name = part_file(manifest, "model")
    assert name is not None
    return name


def _was_written_by_run(checkpoint: Path, inventory: Inventory) -> bool:
    """Another run's may have been copied in under the same name, so the hash of its model must be known too."""
    if not inventory.ever_wrote(checkpoint):
        return False
    try:
        manifest = read_manifest(checkpoint)
        return inventory.ever_wrote(checkpoint, manifest["files"][_model_file(manifest)])
    except DamagedCheckpointError:
        return inventory.is_listed(checkpoint)


def _is_removable(checkpoint: Path, inventory: Inventory) -> bool:
    """Return False for a checkpoint of the run's that the user has put back, or has put anything into."""
    try:
        file_names = read_manifest(checkpoint)["files"].keys()
    except DamagedCheckpointError:
        file_names = {name for part in ("model", "ema", "state") for name in part_file_names(part)}
        file_names |= {path.name for path in checkpoint.glob("*") if shard_number(path.name) is not None}
    if not inventory.is_listed(checkpoint) or not checkpoint.is_dir():
        return False
    return {path.name for path in checkpoint.iterdir()} <= {*file_names, MANIFEST_FILE, PIN_FILE}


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


def _remove_unless_pinned(checkpoint: Path, inventory: Inventory) -> None:
    """Another process may pin it at any time. So the pin is looked for last when the folder is out of its reach."""
    hidden = _rename_for_removal(checkpoint)
    if is_pinned(hidden):
        rename(hidden, checkpoint)
    else:
        _remove(hidden)
        inventory.note_removed(checkpoint)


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
