"""The process group of a distributed job and its collectives: gather, all-reduce and broadcast.

With one process each of them is a no-op.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.errors import PeerError, TreadleError

T = TypeVar("T")

_BUCKET_NUMEL = 1 << 23
_FAILURE_KEY = "treadle/failure"
_CONNECTION_LOST = re.compile(r"by peer|Broken pipe|gloo/transport")

_before_collective: ContextVar[Callable[[], None] | None] = ContextVar("before_collective", default=None)


@dataclass(frozen=True)
class World:
    """The processes of one job, and this one's rank among them. Every rank must call each collective."""

    rank: int = 0
    size: int = 1
    host_group: "dist.ProcessGroup | None" = None
    """A gloo group. It carries Python values between CPUs, so that agreeing on them never waits for a GPU."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @cached_property
    def in_background(self) -> "World":
        """The same processes, for the collectives of another thread. Every rank must first ask at the same point."""
        return World(self.rank, self.size, cast("dist.ProcessGroup", dist.new_group(backend="gloo")))

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            _prepare_collective()
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def maximum(self, *numbers: int) -> list[int]:
        """Return the largest of each number over the ranks. This is how the ranks agree on flags."""
        if self.size == 1:
            return list(numbers)
        _prepare_collective()
        packed = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(packed, dist.ReduceOp.MAX, group=self.host_group)
        return packed.tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks of a tensor on the device."""
        if self.size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_in_place(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks (all-reduce)."""
        self._in_buckets(tensors, dist.all_reduce)

    def broadcast_from_main(self, tensors: list[Tensor]) -> None:
        """Overwrite each tensor with rank 0's (broadcast)."""
        self._in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))

    def _in_buckets(self, tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
        """Apply an in-place collective to many tensors, in a few large calls."""
        if self.size == 1:
            return
        buckets: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = {}
        total_numel = 0
        for tensor in tensors:
            total_numel += tensor.numel()
            key = (tensor.device, tensor.dtype, total_numel // _BUCKET_NUMEL)
            buckets.setdefault(key, []).append(tensor.data)
        for bucket in buckets.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            collective(flat)
            pieces = flat.split([tensor.numel() for tensor in bucket])
            for tensor, piece in zip(bucket, pieces, strict=True):
                tensor.copy_(piece.view(tensor.shape))

    @contextmanager
    def propagating_failures(self) -> Iterator[None]:
        """Leave the cause of a failure where the other ranks, who will only see a closed connection, can find it."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            if _is_lost_connection(error):
                # If `torchrun` itself was killed, this rank is about to follow it, and its store is gone.
                time.sleep(0.5)
                fallback = f"Another rank is gone: it was killed, or its own output says why. ({str(error)[:200]})"
                raise PeerError(_read_failure() or fallback) from None
            _post_failure(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
            raise

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone. Every rank gets its result, or raises its `TreadleError`."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [function()]
            except TreadleError as error:
                outcome = [error]
        _prepare_collective()
        dist.broadcast_object_list(outcome, 0, group=self.host_group)
        if isinstance(outcome[0], TreadleError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def calling_before_collectives(function: Callable[[], None] | None) -> Iterator[None]:
    """Call `function` before each `gather`, `maximum` and `on_main`, for work that other ranks may be waiting on."""
    token = _before_collective.set(function)
    try:
        yield
    finally:
        _before_collective.reset(token)


def _prepare_collective() -> None:
    if function := _before_collective.get():
        function()


def _is_lost_connection(error: Exception) -> bool:
    """Return whether the error only says that another rank has gone."""
    if isinstance(error, dist.DistError):
        return True
    return type(error) is RuntimeError and _CONNECTION_LOST.search(str(error)) is not None


def _post_failure(cause: str) -> None:
    with suppress(RuntimeError):  # the store may have died with rank 0
        dist.distributed_c10d._get_default_store().set(_FAILURE_KEY, cause)


def _read_failure() -> str | None:
    """Return the cause that a failing rank has posted, if any."""
    with suppress(RuntimeError):  # the store may have died with rank 0
        store = dist.distributed_c10d._get_default_store()
        if store.check([_FAILURE_KEY]):
            return store.get(_FAILURE_KEY).decode()
    return None


class ForwardShard:
    """A context that tells `treadle.gather` which shard of a training batch is in its forward pass.

    Args:
        world: the processes that the batch is sharded over.
        samples: the number of samples in this forward pass.
        has_micro_batches: whether this rank's shard is split further, into micro-batches.
    """

    def __init__(self, world: World, samples: int, *, has_micro_batches: bool) -> None:
        self.world = world
        self.samples = samples
        self.has_micro_batches = has_micro_batches

    def __enter__(self) -> None:
        self._token = current_forward_shard.set(self)

    def __exit__(self, *_: object) -> None:
        current_forward_shard.reset(self._token)


current_forward_shard: ContextVar[ForwardShard | None] = ContextVar("current_share", default=None)
