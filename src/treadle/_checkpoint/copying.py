"""Copying the state to the CPU of rank 0, so that training can go on while it is written."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import IO

import torch
from torch import Tensor

from treadle import _codec
from treadle._checkpoint import frozen
from treadle._checkpoint.frozen import FrozenFile, PartlyFrozen
from treadle._checkpoint.tensorfile import Snapshot, TensorBytes

_Names = tuple[str, ...]


@dataclass(frozen=True)
class PartCopy:
    """One part of the state, such as the model: what its own file holds, and the frozen files that hold the rest."""

    own: Snapshot
    frozen_files: list[FrozenFile]

    def write(self, file: IO[bytes] | None) -> str:
        """Write the part's own file, and return its SHA-256. With None, only hash it."""
        names_by_hash = {other.sha256: list(other.snapshot.tensors) for other in self.frozen_files}
        return replace(self.own, frozen=names_by_hash).write(file)

    def non_finite(self) -> list[str]:
        """Return the names of the tensors that have a NaN or an infinity."""
        return self.own.non_finite() + [name for other in self.frozen_files for name in other.non_finite]


class StateCopier:
    """Keeps its memory from save to save. A part's next copy overwrites the one before.

    Args:
        is_main: whether this is rank 0. The others only take part in gathering sharded tensors.
    """

    def __init__(self, *, is_main: bool) -> None:
        self._is_main = is_main
        self._buffers: dict[str, dict[str, Tensor]] = {}
        """For each part, the CPU tensors that it is copied into."""
        self._frozen_files: dict[_Names, FrozenFile] = {}
        """By the names of their tensors. The model and its EMA share them."""
        self._frozen_of_part: dict[str, list[_Names]] = {}
        self._compared: dict[_Names, object] = {}
        """Where the live tensors lie that each frozen file was compared with in this save."""

    def copy(self, parts: Mapping[str, object]) -> dict[str, PartCopy]:
        """Copy each part's state, which may be marked as `PartlyFrozen`. Every rank must call this."""
        self._compared = {}
        copies = {}
        for part, state in parts.items():
            marked = state if isinstance(state, PartlyFrozen) else PartlyFrozen(state, ())
            copies[part] = self._copy_part(part, marked)
        in_use = {names for groups in self._frozen_of_part.values() for names in groups}
        self._frozen_files = {names: file for names, file in self._frozen_files.items() if names in in_use}
        return copies

    def _copy_part(self, part: str, marked: PartlyFrozen) -> PartCopy:
        tree, tensors = _codec.encode(marked.state)
        stored_once = frozen.worth_storing_once(tensors, marked.frozen)
        old_buffers = self._buffers.pop(part, {})
        buffers = {}
        frozen_files = []
        small_frozen = {}
        for name, tensor in tensors.items():
            if hasattr(tensor, "full_tensor"):  # sharded: the ranks gather one tensor at a time
                tensor = tensor.full_tensor()
            if not self._is_main:
                continue
            if name not in stored_once:
                buffers[name] = _copy_to_cpu(tensor, old_buffers.pop(name, None))
            elif frozen.size_in_bytes(tensor) >= frozen.OWN_FILE_BYTES:
                frozen_files.append(self._frozen_file({name: tensor}, tensors))
            else:
                small_frozen[name] = tensor
        if small_frozen:
            frozen_files.append(self._frozen_file(small_frozen, tensors))
        if self._is_main:
            for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
                torch.cuda.synchronize(device)
        self._buffers[part] = buffers
        self._frozen_of_part[part] = [tuple(file.snapshot.tensors) for file in frozen_files]
        own = Snapshot(tree, {name: TensorBytes.from_tensor(name, buffer) for name, buffer in buffers.items()})
        return PartCopy(own, frozen_files)

    def _frozen_file(self, whole: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> FrozenFile:
        """Return the earlier file of these tensors if it has the same bits, and else a new one.

        Args:
            whole: the tensors, gathered if they are sharded.
            live: the part's tensors as they lie in memory, where nothing changes them during a save.
        """
        names = tuple(whole)
        memory = [_memory_of(live[name]) for name in names]
        is_compared = self._compared.get(names) == memory
        self._compared[names] = memory
        if names in self._frozen_files and (is_compared or self._frozen_files[names].holds(whole)):
            return self._frozen_files[names]
        self._frozen_files.pop(names, None)  # frees its memory for the new one
        self._frozen_files[names] = FrozenFile({name: _copy_to_cpu(tensor, None) for name, tensor in whole.items()})
        return self._frozen_files[names]


def _copy_to_cpu(tensor: Tensor, buffer: Tensor | None) -> Tensor:
    """Copy into `buffer` if that fits. From a GPU, the copy is complete once the device is synchronized."""
    if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    # A real copy: on the CPU, `.cpu().contiguous()` would be the live tensor.
    return buffer.copy_(tensor, non_blocking=tensor.is_cuda)


def _memory_of(tensor: Tensor) -> object:
    """Return what two views of the same values have in common. A sharded tensor has no address, and equals no other."""
    if type(tensor) is not Tensor:
        return object()
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
