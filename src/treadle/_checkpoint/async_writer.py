"""Saving in the background: the loop pays for one copy in memory, and a thread does the rest."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _codec
from treadle._checkpoint.store import CheckpointStore
from treadle._checkpoint.tensorfile import Block, Snapshot
from treadle._distributed.world import World
from treadle.errors import NonFiniteError, RunError


class AsyncCheckpointWriter:
    """One write is in flight at a time. Every rank calls the same methods; rank 0 alone copies and writes."""

    def __init__(self, store: CheckpointStore, world: World, manifest: Mapping[str, Any]) -> None:
        self.kept: dict[str, str] = dict(manifest.get("kept", {}))
        """The file of each label, such as `best val/loss`."""
        self.hashes: dict[str, str] = dict(manifest.get("weights", {}))
        self._in_checkpoint = set(self.hashes)
        """The files that the newest checkpoint names, which must keep their content."""
        self._store, self._world = store, world
        self._buffers: dict[str, dict[str, Tensor]] = {}
        self._infinite: list[str] | None = manifest.get("infinite")
        """The model's tensors that were not finite from the start, such as an attention mask."""
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def keep(self, labels: Sequence[str], step: int, state: Any, *, part: str) -> None:
        """Keep `state` as it is now under these labels, in place of what they had. `part` is model, ema or extras."""
        self.wait()
        snapshot = self._snapshot(part, state)
        if not self._world.is_main:
            return
        name = self._name_for(snapshot, step, ema=part == "ema")
        is_written = name in self.kept.values()
        self.kept |= dict.fromkeys(labels, name)
        if is_written:
            return
        wanted = set(self.kept.values())

        def write() -> None:
            if part != "extras":
                self._check_finite(step, {"model": snapshot})
            self.hashes[name] = self._store.write_weights(name, snapshot.write)
            self._store.prune(wanted)

        self._start(write)

    def _name_for(self, snapshot: Snapshot, step: int, *, ema: bool) -> str:
        """A step's weights may be kept several times. They share a file only if they are still the same."""
        digest = None
        taken: list[str] = []
        while True:
            name = self._store.free_weights_name(step, ema=ema, taken=taken)
            if name not in self.kept.values() and name not in self._in_checkpoint:
                return name
            digest = digest or snapshot.write(None)
            if self.hashes.get(name) == digest:
                return name
            taken.append(name)

    def save(self, step: int, parts: Mapping[str, Any], fields: Mapping[str, Any], before: Callable[[], None]) -> None:
        """Write a checkpoint with a file for each part. The writer calls `before` first."""
        self.wait()
        snapshots, kept = {part: self._snapshot(part, state) for part, state in parts.items()}, dict(self.kept)
        self._in_checkpoint = set(kept.values())

        def write() -> None:
            self._check_finite(step, snapshots)
            before()
            weights = {name: self.hashes[name] for name in sorted(kept.values())}
            files = {f"{part}.safetensors": snapshot.write for part, snapshot in snapshots.items()}
            self._store.commit(step, files, {"kept": kept, "weights": weights, "infinite": self._infinite, **fields})
            self._store.prune(weights)

        self._start(write)

    def written(self) -> tuple[dict[str, str], dict[str, str]]:
        """The labels and hashes of the kept weights, once all are on the disk."""
        self.wait()
        return self.kept, self.hashes

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
        self.check()

    def check(self) -> None:
        """Raise the writer's error, if it had one."""
        error, self._error = self._error, None
        if error:
            raise error

    def _start(self, write: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                write()
            except OSError as error:
                self._error = RunError(f"Cannot save to {self._store.checkpoints}: {error.strerror or error}.")
            except BaseException as error:
                self._error = error

        if self._world.is_main:
            thread = threading.Thread(target=guarded, name="treadle-saver")
            try:
                thread.start()
                self._thread = thread
            except RuntimeError:  # no thread starts while the interpreter exits
                guarded()

    def _snapshot(self, part: str, state: Any) -> Snapshot:
        tree, tensors = _codec.encode(state)
        spare, buffers = self._buffers.pop(part, {}), {}
        devices = set()
        for name, tensor in tensors.items():
            if hasattr(tensor, "full_tensor"):  # sharded: the ranks gather one tensor at a time
                tensor = tensor.full_tensor()
            if self._world.is_main:
                buffer = spare.pop(name, None)
                if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
                # A real copy: on the CPU, `.cpu().contiguous()` would be the live tensor.
                buffers[name] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                devices.add(tensor.device)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        self._buffers[part] = buffers
        return Snapshot(tree, {name: Block.of(name, buffer) for name, buffer in buffers.items()})

    def _check_finite(self, step: int, snapshots: Mapping[str, Snapshot]) -> None:
        infinite = [name for name, block in snapshots["model"].blocks.items() if not block.is_finite()]
        if self._infinite is None:
            self._infinite = infinite
        if spoilt := [name for name in infinite if name not in self._infinite]:
            raise NonFiniteError(
                f"After step {step} the model's {spoilt[0]} is not finite, so it was not saved. The earlier "
                "checkpoints are intact. Lower the rate, or use bf16 in place of fp16."
            )
