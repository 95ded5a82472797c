"""Which tensors of a state are stored once in a run, and the copies by which a change in them is noticed.

That a tensor is frozen is only a hint. Each save compares its bits with the copy, so a write through `.data` is seen.
Which file a tensor goes into depends on the state alone, and not on earlier saves, so a resumed run writes the same.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import _codec
from treadle._checkpoint.tensorfile import Snapshot, TensorBytes

OWN_FILE_BYTES = 1_000_000
"""A frozen tensor of this size gets a file to itself, so that its change rewrites no other. The rest share one."""
MIN_BYTES = 4_000_000
MIN_SHARE = 0.25
"""With less that is frozen, in bytes or as a share of a file's, the file stays whole."""

_CPU_PIECE_BYTES = 1 << 19  # what the comparison gives stays in the cache
_DEVICE_PIECE_BYTES = 1 << 25  # the memory that a comparison takes on a GPU


class PartlyFrozen(NamedTuple):
    """A state to be saved, with the tensors in it that are expected not to change."""

    state: object
    frozen: Collection[str]
    """Their paths in the state. In a `state_dict` those are the keys."""


def size_in_bytes(tensor: Tensor) -> int:
    """Of a sharded tensor, this is the size of the whole."""
    return tensor.numel() * tensor.element_size()


def worth_storing_once(tensors: Mapping[str, Tensor], frozen: Collection[str]) -> set[str]:
    """Return the names of the frozen tensors, or none if they are too small a part."""
    names = tensors.keys() & frozen
    frozen_bytes = sum(size_in_bytes(tensors[name]) for name in names)
    if frozen_bytes < MIN_BYTES or frozen_bytes < MIN_SHARE * sum(map(size_in_bytes, tensors.values())):
        return set()
    return names


class FrozenFile:
    """The content of one file of frozen tensors. It is never changed, so it is hashed and checked only once.

    Args:
        copies: the tensors by name, as contiguous copies on the CPU.
    """

    def __init__(self, copies: dict[str, Tensor]) -> None:
        self._copies = copies
        tree, _ = _codec.encode(copies)
        self.snapshot = Snapshot(tree, {name: TensorBytes.from_tensor(name, copy) for name, copy in copies.items()})

    def holds(self, tensors: Mapping[str, Tensor]) -> bool:
        """Return whether the live tensors of these names still have the same bits."""
        return all(_has_same_bits(tensors[name], copy) for name, copy in self._copies.items())

    @cached_property
    def sha256(self) -> str:
        return self.snapshot.write(None)

    @cached_property
    def non_finite(self) -> list[str]:
        return self.snapshot.non_finite()


def _has_same_bits(live: Tensor, copy: Tensor) -> bool:
    """Compare bytes: as floats, NaN would differ from itself, and -0.0 would equal 0.0."""
    if type(live) is not Tensor:  # a subclass may have no bytes to view; it is copied again, and its hash will tell
        return False
    if live.shape != copy.shape or live.dtype != copy.dtype:
        return False
    if live.is_cpu:  # `torch.equal` goes through bytes one by one, ten times slower than NumPy
        pieces = _pieces(live, copy, _CPU_PIECE_BYTES)
        return all(np.array_equal(live_piece.numpy(), copy_piece.numpy()) for live_piece, copy_piece in pieces)
    pieces = _pieces(live, copy, _DEVICE_PIECE_BYTES)
    return all(torch.equal(live_piece, copy_piece.to(live.device)) for live_piece, copy_piece in pieces)


def _pieces(live: Tensor, copy: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(_flat_bytes(live).split(size), _flat_bytes(copy).split(size), strict=True)


def _flat_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
