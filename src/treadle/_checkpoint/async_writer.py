"""Checkpoint writing in the background: to save a checkpoint, the loop copies the state, and a thread writes it."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle import _codec
from treadle._checkpoint.manifest import EXTRAS_SUFFIX, copy_verified
from treadle._checkpoint.store import Checkpoint, CheckpointStore
from treadle._checkpoint.tensorfile import Snapshot, TensorBytes
from treadle._distributed.world import World
from treadle._run.confinement import require_no_links
from treadle.errors import NonFiniteError, RunError


class AsyncCheckpointWriter:
    """Saves checkpoints, and labelled weights such as the best, without waiting for the disk.

    One write is in flight at a time. Every rank calls the same methods; rank 0 alone copies and writes.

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
        self._buffers: dict[str, dict[str, Tensor]] = {}
        """For each part of the state, the CPU tensors that it is copied into. They are reused from save to save."""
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
            parts: the state by name: `model`, `state` and perhaps `ema`. Each becomes a safetensors file.
            fields: further entries for the manifest.
            before: called in the writer's thread, before anything is written.
            pinned: whether the checkpoint, and the weights that it names, are never deleted.
        """
        self.wait()
        snapshots = {part: self._snapshot(part, state) for part, state in parts.items()}
        kept = dict(self.files_by_label)
        self._files_in_checkpoint = set(kept.values())

        def write_checkpoint() -> None:
            self._require_finite(step, snapshots["model"])
            before()
            writers = {f"{part}.safetensors": snapshot.write for part, snapshot in snapshots.items()}
            manifest_fields = {**self._describe_kept(kept), "infinite": self._initially_non_finite, **fields}
            self._store.write_checkpoint(step, writers, manifest_fields, pinned=pinned)
            self._store.remove_old(kept.values())

        self._run_in_background(write_checkpoint)

    def save_weights(self, labels: Sequence[str], step: int, state: object, *, part: str) -> None:
        """Start to write `state` into `weights/`, and let these labels name it in place of what they named before.

        Args:
            part: what `state` is: `model`, `ema` or `extras`.
        """
        self.wait()
        snapshot = self._snapshot(part, state)
        if not self._world.is_main:
            return
        name = self._weights_name_for(snapshot, step, ema=part == "ema")
        is_written = name in self.files_by_label.values()
        self.files_by_label |= dict.fromkeys(labels, name)
        if is_written:
            return
        weights_in_use = set(self.files_by_label.values())

        def write_weights() -> None:
            if part != "extras":
                self._require_finite(step, snapshot)
            self._hashes[name] = self._store.weights.write(name, snapshot.write)
            self._store.remove_old(weights_in_use)

        self._run_in_background(write_weights)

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
                self._store.write_weights_index(step, {**self._describe_kept(kept), **fields})
                self._store.remove_old(kept.values())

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

    def _describe_kept(self, kept: Mapping[str, str]) -> dict[str, object]:
        """Return a manifest's entries for these labelled weights, whose files must be written by now."""
        return {"kept": kept, "weights": {name: self._hashes[name] for name in sorted(kept.values())}}

    def _copy_weights(self, parent: Checkpoint, labels: Collection[str]) -> dict[str, str]:
        """Copy the files of those labels that have all of theirs, and return the file of each label."""
        if parent.run is None:
            return {}
        folder = CheckpointStore(parent.run).weights.path
        require_no_links([folder])
        kept = parent.manifest["kept"]
        absent = {label.removesuffix(EXTRAS_SUFFIX) for label, name in kept.items() if not (folder / name).is_file()}
        wanted = set(labels) - absent
        files_by_label = {label: name for label, name in kept.items() if label.removesuffix(EXTRAS_SUFFIX) in wanted}
        for name in sorted(set(files_by_label.values())):
            copy = partial(copy_verified, folder / name, parent.manifest["weights"][name])
            self._hashes[name] = self._store.weights.write(name, copy)
        return files_by_label

    def _weights_name_for(self, snapshot: Snapshot, step: int, *, ema: bool) -> str:
        """Choose a file name. A step's weights may be kept several times, and share a file only if they are equal."""
        sha256 = None
        taken: list[str] = []
        while True:
            name = self._store.weights.free_name(step, "-ema" if ema else "", taken)
            if name not in self.files_by_label.values() and name not in self._files_in_checkpoint:
                return name
            sha256 = sha256 or snapshot.write(None)
            if self._hashes.get(name) == sha256:
                return name
            taken.append(name)

    def _run_in_background(self, write: Callable[[], None]) -> None:
        def write_and_record_error() -> None:
            try:
                write()
            except OSError as error:
                self._error = RunError(f"Cannot save to {self._store.checkpoints}: {error.strerror or error}.")
            except BaseException as error:
                self._error = error

        if self._world.is_main:
            thread = threading.Thread(target=write_and_record_error, name="treadle-saver")
            try:
                thread.start()
                self._thread = thread
            except RuntimeError:  # no thread starts while the interpreter exits
                write_and_record_error()

    def _snapshot(self, part: str, state: object) -> Snapshot:
        """Copy the state to the CPU of rank 0, so that training can go on while it is written."""
        tree, tensors = _codec.encode(state)
        old_buffers = self._buffers.pop(part, {})
        buffers = {}
        devices = set()
        for name, tensor in tensors.items():
            if hasattr(tensor, "full_tensor"):  # sharded: the ranks gather one tensor at a time
                tensor = tensor.full_tensor()
            if self._world.is_main:
                buffer = old_buffers.pop(name, None)
                if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
                # A real copy: on the CPU, `.cpu().contiguous()` would be the live tensor.
                buffers[name] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                devices.add(tensor.device)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        self._buffers[part] = buffers
        return Snapshot(tree, {name: TensorBytes.from_tensor(name, buffer) for name, buffer in buffers.items()})

    def _require_finite(self, step: int, model: Snapshot) -> None:
        """Raise `NonFiniteError` if a tensor of the model has a NaN or an infinity, and had none at the first save."""
        non_finite = [name for name, tensor in model.tensors.items() if not tensor.is_finite()]
        if self._initially_non_finite is None:
            self._initially_non_finite = non_finite
        for name in non_finite:
            if name not in self._initially_non_finite:
                raise NonFiniteError(
                    f"After step {step} the model's {name} is not finite, so it was not saved. The earlier "
                    "checkpoints are intact. Lower the learning rate, or use bf16 in place of fp16."
                )
