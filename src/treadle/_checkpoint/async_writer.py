"""Checkpoint writing in the background: to save a checkpoint, the loop copies the state, and a thread writes it."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from treadle._checkpoint.copying import PartCopy, StateCopier
from treadle._checkpoint.frozen_folder import DamagedFrozenFileError, find_frozen_file
from treadle._checkpoint.manifest import (
    EXTRAS_SUFFIX,
    SHARDED,
    TRAINABLE,
    copy_verified,
    frozen_hashes,
    shard_name,
    shard_names,
)
from treadle._checkpoint.shard_commit import hash_sharded, save_sharded
from treadle._checkpoint.shard_files import PublishedShard, place_shard
from treadle._checkpoint.store import Checkpoint, CheckpointStore
from treadle._distributed.world import World
from treadle._run.confinement import require_no_links
from treadle.errors import NonFiniteError, RunError


class AsyncCheckpointWriter:
    """Saves checkpoints, and labelled weights such as the best, without waiting for the disk.

    One write is in flight at a time. Every rank calls the same methods. Each copies and writes its own shards, and
    rank 0 alone does the rest.

    Args:
        manifest: that of the checkpoint that the run resumes from, or empty for a new run.
    """

    def __init__(self, store: CheckpointStore, world: World, manifest: Mapping[str, Any]) -> None:
        self._store = store
        self._world = world
        self.files_by_label: dict[str, str] = dict(manifest.get("kept", {}))
        """The file in `weights/` of each label, such as `best val/loss`."""
        self._hashes: dict[str, str] = dict(manifest.get("weights", {}))
        """The SHA-256 of each file in `weights/`."""
        self._files_in_checkpoint = set(self._hashes)
        """The files that the newest checkpoint or index names, which must keep their content."""
        self._frozen_hashes: dict[str, list[str]] = {name: frozen_hashes(manifest, [name]) for name in self._hashes}
        """The frozen files that each file in `weights/` needs."""
        self._shard_names = {name: shard_names(name, self._hashes) for name in self._hashes}
        """The shard files of each file in `weights/`."""
        self._copier = StateCopier(is_main=world.is_main)
        self._initially_non_finite: list[str] | None = manifest.get("infinite")
        """The model's tensors that were not finite from the start, such as an attention mask."""
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def save_checkpoint(
        self,
        step: int,
        parts: Mapping[str, object],
        fields: Mapping[str, object],
        before: Callable[[], None],
        *,
        pinned: bool = False,
    ) -> None:
        """Start to write a checkpoint, and return once the state has been copied.

        Args:
            parts: the state by name: `model`, `state` and perhaps `ema`. Each becomes a safetensors file. Of one
                that is marked as `PartlyFrozen`, the frozen tensors may go into files that the run stores once.
            fields: further entries for the manifest.
            before: called in the writer's thread, before anything is written.
            pinned: whether the checkpoint, and the weights that it names, are never deleted.
        """
        self.wait()
        copies = self._copier.copy(parts)
        kept = dict(self.files_by_label)
        self._files_in_checkpoint = set(kept.values())

        def write_checkpoint(copies: Mapping[str, PartCopy]) -> None:
            self._require_finite(step, copies["model"])
            before()
            files = {f"{part}{_name_suffix(part, copy)}.safetensors": copy for part, copy in copies.items()}
            frozen = {name: self._write_frozen(copy) for name, copy in files.items()}
            manifest_fields = {**self._describe_files(kept, frozen), "infinite": self._initially_non_finite, **fields}
            writers = {name: copy.write for name, copy in files.items()}
            shards = None
            if any(copy.is_sharded for copy in copies.values()):
                shards = dict(item for name, copy in files.items() for item in _shards_by_name(name, copy).items())
            self._store.write_checkpoint(step, writers, manifest_fields, pinned=pinned, shards=shards)
            self._remove_old(kept.values())

        self._save_in_background(copies, write_checkpoint)

    def save_weights(self, labels: Sequence[str], step: int, state: object, *, part: str) -> None:
        """Start to write `state` into `weights/`, and let these labels name it in place of what they named before.

        Args:
            part: what `state` is: `model`, `ema` or `extras`.
        """
        self.wait()
        copy = self._copier.copy({part: state})[part]
        world = self._world if copy.is_sharded else World()
        if not (self._world.is_main or copy.is_sharded):
            return
        sha256 = None
        if copy.is_sharded and world.on_main(lambda: self._has_weights_of(step)):
            sha256 = hash_sharded(world, copy)
        name = world.on_main(lambda: self._weights_name_for(copy, step, part, sha256))
        is_written = world.on_main(lambda: name in self.files_by_label.values())
        self.files_by_label |= dict.fromkeys(labels, name)
        if is_written:
            return
        weights_in_use = set(self.files_by_label.values())

        def write_weights(copies: Mapping[str, PartCopy]) -> None:
            copy = copies[part]
            if part != "extras":
                self._require_finite(step, copy)
            self._frozen_hashes[name] = self._write_frozen(copy)
            shards = _shards_by_name(name, copy)
            for name_of_shard, shard in shards.items():
                self._store.weights.move_in(name_of_shard, shard.sha256, partial(place_shard, self._store.run, shard))
                self._hashes[name_of_shard] = shard.sha256
            self._shard_names[name] = list(shards)
            self._hashes[name] = self._store.weights.write(name, copy.write)
            self._remove_old(weights_in_use)

        self._save_in_background({part: copy}, write_weights)

    def save_weights_index(self, step: int, fields: Mapping[str, object]) -> None:
        """Start to write which file each label names, for a run that saves no checkpoints.

        It follows the write in flight without waiting for that, and is not written if that fails.

        Args:
            fields: further entries, as for a checkpoint's manifest.
        """
        kept = dict(self.files_by_label)
        self._files_in_checkpoint = set(kept.values())
        write_in_flight = self._thread

        def write_index() -> None:
            if write_in_flight:
                write_in_flight.join()
            if self._error is None:
                self._store.write_weights_index(step, {**self._describe_files(kept, {}), **fields})
                self._remove_old(kept.values())

        if self._world.is_main:
            self._run_in_background(write_index)

    def adopt_weights(self, parent: Checkpoint, labels: Collection[str]) -> list[str]:
        """Copy another run's labelled weights and their extras into this run, under the same labels.

        Return the labels that were adopted. Those that the parent lacks, or whose files are absent, are left out.
        A file that fails its hash raises `RunError`.
        """
        self.wait()
        files_by_label = self._world.on_main(lambda: self._copy_weights(parent, labels))
        self.files_by_label |= files_by_label
        return [label for label in labels if label in files_by_label]

    def wait_for_weights(self) -> tuple[dict[str, str], dict[str, str]]:
        """Wait until all labelled weights are on the disk. Return the file of each label, and the hash of each file."""
        self.wait()
        return self.files_by_label, self._hashes

    def wait(self) -> None:
        """Wait for the write in flight, and raise its error if it had one."""
        if self._thread:
            self._thread.join()
            self._thread = None
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Raise the error of the last write, if it had one. This does not wait."""
        error = self._error
        if error and not self.is_writing:  # a write that is queued behind the failed one must see the error too
            self._error = None
            raise error

    def _write_frozen(self, copy: PartCopy) -> list[str]:
        """Write those of a part's frozen files that the run lacks, and return the hashes of all."""
        for file in copy.frozen_files:
            self._store.frozen.write_unless_present(file.sha256, file.snapshot.write_unhashed)
        shards = copy.shard_files(frozen=True)
        for shard in shards:
            if shard.hidden_name:
                self._store.frozen.move_in(shard.sha256, partial(place_shard, self._store.run, shard))
        return [file.sha256 for file in copy.frozen_files] + [shard.sha256 for shard in shards]

    def _describe_files(self, kept: Mapping[str, str], frozen_of_parts: Mapping[str, list[str]]) -> dict[str, object]:
        """Return a manifest's entries for the files outside a checkpoint's folder, which must be written by now."""
        names = sorted(set(kept.values()))
        entries: dict[str, object] = {
            "kept": kept,
            "weights": {name: self._hashes[name] for name in self._with_shards(names)},
        }
        frozen = {**frozen_of_parts, **{name: self._frozen_hashes[name] for name in names}}
        if any(frozen.values()):
            entries["frozen"] = {name: hashes for name, hashes in frozen.items() if hashes}
        return entries

    def _remove_old(self, weights_in_use: Collection[str]) -> None:
        frozen_in_use = [sha256 for name in weights_in_use for sha256 in self._frozen_hashes[name]]
        self._store.remove_old(self._with_shards(weights_in_use), frozen_in_use)

    def _with_shards(self, names: Collection[str]) -> list[str]:
        return [file for name in names for file in [name, *self._shard_names[name]]]

    def _copy_weights(self, parent: Checkpoint, labels: Collection[str]) -> dict[str, str]:
        """Copy the files of those labels that have all of theirs, and return the file of each label."""
        if parent.run is None:
            return {}
        folder = CheckpointStore(parent.run).weights.path
        require_no_links([folder])
        kept = parent.manifest["kept"]
        wanted = set(labels)
        for label, name in kept.items():
            has_shards = all((folder / shard).is_file() for shard in shard_names(name, parent.manifest["weights"]))
            if not (has_shards and _is_present(folder / name, frozen_hashes(parent.manifest, [name]))):
                wanted.discard(label.removesuffix(EXTRAS_SUFFIX))
        files_by_label = {label: name for label, name in kept.items() if label.removesuffix(EXTRAS_SUFFIX) in wanted}
        for name in sorted(set(files_by_label.values())):
            self._frozen_hashes[name] = frozen_hashes(parent.manifest, [name])
            for sha256 in self._frozen_hashes[name]:
                source = find_frozen_file(sha256, folder / name)
                self._store.frozen.write_unless_present(sha256, partial(copy_verified, source, sha256))
            self._shard_names[name] = shard_names(name, parent.manifest["weights"])
            for file in self._with_shards([name]):
                copy = partial(copy_verified, folder / file, parent.manifest["weights"][file])
                self._hashes[file] = self._store.weights.write(file, copy)
        return files_by_label

    def _has_weights_of(self, step: int) -> bool:
        names = {*self.files_by_label.values(), *self._files_in_checkpoint}
        return any(name.startswith(f"step-{step:010d}") for name in names)

    def _weights_name_for(self, copy: PartCopy, step: int, part: str, sha256: str | None) -> str:
        """Choose a file name. A step's weights may be kept several times, and share a file only if they are equal.

        Args:
            sha256: that of the file, if it is known.
        """
        suffix = ("-ema" if part == "ema" else "") + _name_suffix(part, copy)
        taken: list[str] = []
        while True:
            name = self._store.weights.free_name(step, suffix, taken)
            if name not in self.files_by_label.values() and name not in self._files_in_checkpoint:
                return name
            sha256 = sha256 or copy.write(None)
            if self._hashes.get(name) == sha256:
                return name
            taken.append(name)

    def _save_in_background(
        self, copies: Mapping[str, PartCopy], write: Callable[[Mapping[str, PartCopy]], None]
    ) -> None:
        """Have rank 0 call `write`, after all the ranks have written their shards if there are any."""
        if any(copy.is_sharded for copy in copies.values()):
            world = self._world.in_background
            self._run_in_background(partial(save_sharded, self._store, world, copies, write))
        elif self._world.is_main:
            self._run_in_background(partial(write, copies))

    def _run_in_background(self, write: Callable[[], None]) -> None:
        def write_and_record_error() -> None:
            try:
                write()
            except OSError as error:
                self._error = RunError(f"Cannot save to {self._store.checkpoints}: {error.strerror or error}.")
            except BaseException as error:
                self._error = error

        thread = threading.Thread(target=write_and_record_error, name="treadle-saver")
        try:
            thread.start()
            self._thread = thread
        except RuntimeError:  # no thread starts while the interpreter exits
            write_and_record_error()

    def _require_finite(self, step: int, model: PartCopy) -> None:
        """Raise `NonFiniteError` if a tensor of the model has a NaN or an infinity, and had none at the first save."""
        non_finite = model.non_finite()
        if self._initially_non_finite is None:
            self._initially_non_finite = non_finite
        for name in non_finite:
            if name not in self._initially_non_finite:
                raise NonFiniteError(
                    f"After step {step} the model's {name} is not finite, so it was not saved. The earlier "
                    "checkpoints are intact. Lower the learning rate, or use bf16 in place of fp16."
                )


def _name_suffix(part: str, copy: PartCopy) -> str:
    """Return what marks a file of weights that lacks some tensors. Nobody takes `state` for a model."""
    if part == "state":
        return ""
    if copy.is_sharded:
        return SHARDED
    return TRAINABLE if copy.frozen_files else ""


def _shards_by_name(name: str, copy: PartCopy) -> dict[str, PublishedShard]:
    """Return the shard files that go beside the file `name`."""
    return {shard_name(name, number): shard for number, shard in enumerate(copy.shard_files(frozen=False))}


def _is_present(weights: Path, frozen: Collection[str]) -> bool:
    """Return whether a file of weights exists, with the frozen files that it needs."""
    try:
        for sha256 in frozen:
            find_frozen_file(sha256, weights)
    except DamagedFrozenFileError:
        return False
    return weights.is_file()
