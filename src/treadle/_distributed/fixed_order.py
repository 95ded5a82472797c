"""Sums whose order of additions, and so whose every bit, does not depend on which process holds which summand.

The summands have places 0, 1, 2 and so on, and are added as the leaves of a binary tree: 0 with 1, 2 with 3, then
those two sums, and so on. A process that holds a range of places adds up the subtrees that lie wholly within it. That
leaves it with at most two partial sums for each level of the tree.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from treadle._distributed.world import World

T = TypeVar("T")


class Subtree(NamedTuple):
    """The places from `start` on that one partial sum covers. `size` is a power of two."""

    start: int
    size: int


class TreeSum(Generic[T]):
    """Adds up summands or partial sums, which must arrive in the order of their places. Places may be missing.

    Args:
        add: Returns the sum of two values, of which the first has the earlier places. It may reuse the first.
    """

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self.partial_sums: list[tuple[Subtree, T]] = []
        self._add = add

    def push(self, subtree: Subtree, value: T) -> None:
        while self.partial_sums and _are_siblings(self.partial_sums[-1][0], subtree):
            left, left_value = self.partial_sums.pop()
            subtree = Subtree(left.start, 2 * left.size)
            value = self._add(left_value, value)
        self.partial_sums.append((subtree, value))

    def extend(self, partial_sums: Iterable[tuple[Subtree, T]]) -> None:
        for subtree, value in partial_sums:
            self.push(subtree, value)

    def pop_total(self) -> T:
        """Return the sum of all that was pushed, which must be something, and become empty."""
        _, total = self.partial_sums.pop()
        while self.partial_sums:
            total = self._add(self.partial_sums.pop()[1], total)
        return total


def _are_siblings(left: Subtree, right: Subtree) -> bool:
    return left.size == right.size and left.start + left.size == right.start and left.start % (2 * left.size) == 0


def all_reduce_in_fixed_order(
    world: World,
    partial_sums: list[Tensor],
    subtrees_by_rank: Sequence[Sequence[Subtree]],
    length: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Return the total of every process's partial sums, on every process.

    As in a ring all-reduce, each process finishes one slice of the sum, and then all of them gather the slices.

    Args:
        world: The processes. Every rank must call this.
        partial_sums: This process's, as flat tensors. The list is emptied, so that each is freed once it is sent.
        subtrees_by_rank: What each process's partial sums cover. At least one process has one.
        length: That of each partial sum, a multiple of the number of processes.
        dtype: Their dtype, which a process that has none must know too.
        device: Their device.
    """
    tree: TreeSum[Tensor] = TreeSum(Tensor.add_)
    if world.size == 1:
        tree.extend(zip(subtrees_by_rank[0], partial_sums, strict=True))
        partial_sums.clear()
        return tree.pop_total()

    new_empty = partial(torch.empty, dtype=dtype, device=device)
    slice_length = length // world.size
    slices_by_rank: list[list[Tensor]] = [[] for _ in range(world.size)]
    for turn in range(max(map(len, subtrees_by_rank))):
        sent = partial_sums.pop(0) if partial_sums else new_empty(0)
        send_lengths = [len(sent) // world.size] * world.size
        receive_lengths = [slice_length if turn < len(subtrees) else 0 for subtrees in subtrees_by_rank]
        received = new_empty(sum(receive_lengths))
        dist.all_to_all_single(received, sent, receive_lengths, send_lengths)
        for slices, piece in zip(slices_by_rank, received.split(receive_lengths), strict=True):
            slices.append(piece)
    for subtrees, slices in zip(subtrees_by_rank, slices_by_rank, strict=True):
        tree.extend(zip(subtrees, slices, strict=False))  # a process's later turns were empty
    total = new_empty(length)
    dist.all_gather(list(total.chunk(world.size)), tree.pop_total())
    return total
