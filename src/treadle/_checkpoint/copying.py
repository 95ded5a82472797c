"""Copying the state to the CPU, so that training can go on while it is written.

Each rank copies its own shards, and rank 0 also all that is not sharded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO

import torch
from torch import Tensor

from treadle import _codec
from treadle._checkpoint import frozen
from treadle._checkpoint.frozen import FrozenFile, PartlyFrozen
from treadle._checkpoint.shard_files import PublishedShard
from treadle._checkpoint.shards import is_sharded_by_rows, local_shard, place_of
from treadle._checkpoint.tensorfile import ShardGroup, Snapshot, TensorBytes

_Names = tuple[str, ...]


@dataclass(frozen=True)
class ShardCopy:
    """The content of one of this rank's shard files."""

    snapshot: Snapshot
    shapes: dict[str, tuple[int, ...]]
    """Those of the whole tensors."""
    frozen_file: FrozenFile | None = None

    def sha256(self) -> str:
        return self.frozen_file.sha256 if self.frozen_file else self.snapshot.write(None)

    def non_finite(self) -> list[str]:
        return self.frozen_file.non_finite if self.frozen_file else self.snapshot.non_finite()

    def describe(self, files: Sequence[PublishedShard]) -> ShardGroup:
        """Return the entry that lists these tensors, given every rank's file of them."""
        return {
            "tensors": {name: (self.snapshot.tensors[name].dtype, shape) for name, shape in self.shapes.items()},
            "files": [file.sha256 for file in files],
            "frozen": self.frozen_file is not None,
        }


@dataclass(frozen=True)
class PartCopy:
    """One part of the state, such as the model: what its own file holds, and the files that hold the rest."""

    own: Snapshot
    frozen_files: list[FrozenFile]
    is_sharded: bool = False
    shards: Sequence[ShardCopy] = ()
    """This rank's. It has none if another node holds the same."""
    published: Sequence[Sequence[PublishedShard]] = ()
    """For each of `shards`, every rank's file. It is known once all have written theirs."""
    non_finite_shards: Sequence[str] = ()
    """The tensors that are not finite on some rank, which is known then too."""

    def write(self, file: IO[bytes] | None) -> str:
        """Write the part's own file, and return its SHA-256. With None, only hash it."""
        names_by_hash = {other.sha256: list(other.snapshot.tensors) for other in self.frozen_files}
        groups = [group.describe(files) for group, files in zip(self.shards, self.published, strict=True)]
        return replace(self.own, frozen=names_by_hash, shards=groups).write(file)

    def shard_files(self, *, frozen: bool) -> list[PublishedShard]:
        """Return every rank's files of frozen tensors, or of the others."""
        groups = zip(self.shards, self.published, strict=True)
        return [file for group, files in groups if frozen == (group.frozen_file is not None) for file in files]

    def non_finite(self) -> list[str]:
        """Return the names of the tensors that have a NaN or an infinity."""
        in_frozen_files = [name for other in self.frozen_files for name in other.non_finite]
        return [*self.own.non_finite(), *in_frozen_files, *self.non_finite_shards]

    def non_finite_in_shards(self) -> list[str]:
        return [name for group in self.shards for name in group.non_finite()]


class StateCopier:
    """Keeps its memory from save to save. A part's next copy overwrites the one before.

    Args:
        is_main: whether this is rank 0. The others copy only their shards.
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
        sharded = {name: tensor for name, tensor in tensors.items() if is_sharded_by_rows(tensor)}
        shards = {name: local_shard(tensor) for name, tensor in sharded.items() if place_of(tensor).is_first_replica}
        whole = {name: _gathered(tensor) for name, tensor in tensors.items() if name not in sharded}
        if not self._is_main:
            whole = {}
        local = whole | shards
        # Decided without rank 0's other state, so that every rank puts the same tensors into a file.
        stored_once = frozen.worth_storing_once(sharded, marked.frozen) if sharded else set()
        stored_once |= frozen.worth_storing_once(tensors, marked.frozen) - sharded.keys()

        old_buffers = self._buffers.pop(part, {})
        buffers = {
            name: _copy_to_cpu(tensor, old_buffers.pop(name, None))
            for name, tensor in local.items()
            if name not in stored_once
        }
        frozen_files = self._frozen_files_of(whole, stored_once, tensors)
        frozen_shards = self._frozen_files_of(shards, stored_once, tensors)
        for device in {tensor.device for tensor in local.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        self._buffers[part] = buffers
        self._frozen_of_part[part] = [tuple(file.snapshot.tensors) for file in [*frozen_files, *frozen_shards]]

        def shard_copy(snapshot: Snapshot, frozen_file: FrozenFile | None) -> ShardCopy:
            return ShardCopy(snapshot, {name: tuple(sharded[name].shape) for name in snapshot.tensors}, frozen_file)

        shard_copies = [shard_copy(file.snapshot, file) for file in frozen_shards]
        if changing := {name: buffers[name] for name in shards if name in buffers}:
            shard_copies.append(shard_copy(Snapshot.of(changing), None))
        own = {name: TensorBytes.from_tensor(name, buffers[name]) for name in whole if name in buffers}
        return PartCopy(Snapshot(tree, own), frozen_files, bool(sharded), shard_copies)

    def _frozen_files_of(
        self, local: Mapping[str, Tensor], stored_once: set[str], tensors: Mapping[str, Tensor]
    ) -> list[FrozenFile]:
        """Return a file for each large frozen tensor among `local`, and one for the small ones.

        Args:
            tensors: the state's tensors, which have their whole size also if they are sharded.
        """
        names = [name for name in local if name in stored_once]
        large = {name: None for name in names if frozen.size_in_bytes(tensors[name]) >= frozen.OWN_FILE_BYTES}
        groups = [[name] for name in large] + [[name for name in names if name not in large]]
        return [self._frozen_file({name: local[name] for name in group}) for group in groups if group]

    def _frozen_file(self, live: Mapping[str, Tensor]) -> FrozenFile:
        """Return the earlier file of these tensors if it has the same bits, and else a new one."""
        names = tuple(live)
        memory = [_memory_of(tensor) for tensor in live.values()]
        is_compared = self._compared.get(names) == memory
        self._compared[names] = memory
        if names in self._frozen_files and (is_compared or self._frozen_files[names].holds(live)):
            return self._frozen_files[names]
        self._frozen_files.pop(names, None)  # frees its memory for the new one
        self._frozen_files[names] = FrozenFile({name: _copy_to_cpu(tensor, None) for name, tensor in live.items()})
        return self._frozen_files[names]


def _gathered(tensor: Tensor) -> Tensor:
    """Return all of a tensor that is spread over the ranks in another way than by rows, such as a partial sum."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _copy_to_cpu(tensor: Tensor, buffer: Tensor | None) -> Tensor:
    """Copy into `buffer` if that fits. From a GPU, the copy is complete once the device is synchronized."""
    if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    # A real copy: on the CPU, `.cpu().contiguous()` would be the live tensor.
    return buffer.copy_(tensor, non_blocking=tensor.is_cuda)


def _memory_of(tensor: Tensor) -> object:
    """Return what two views of the same values have in common. A subclass may have no address, and equals no other."""
    if type(tensor) is not Tensor:
        return object()
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
