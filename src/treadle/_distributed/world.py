"""The processes of one job, and the few things that they say to each other. With one process each is a no-op."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.errors import PeerError, TreadleError

T = TypeVar("T")

_BUCKET = 1 << 23
_FAILURE = "treadle/failure"
_LOST = re.compile(r"by peer|Broken pipe|gloo/transport")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    host_group: Any = None
    """Carries Python values between CPUs, so that agreeing on them never waits for a GPU."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def maximum(self, *numbers: int) -> list[int]:
        """The largest of each number over the ranks: how flags are agreed."""
        if self.size == 1:
            return list(numbers)
        packed = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(packed, dist.ReduceOp.MAX, group=self.host_group)
        return packed.tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks of a tensor on the device."""
        if self.size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        self._in_buckets(tensors, dist.all_reduce)

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        self._in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))

    def _in_buckets(self, tensors: list[Tensor], collective: Callable[[Tensor], Any]) -> None:
        buckets: dict[tuple[Any, ...], list[Tensor]] = {}
        passed = 0
        for tensor in tensors if self.size > 1 else ():
            passed += tensor.numel()
            buckets.setdefault((tensor.device, tensor.dtype, passed // _BUCKET), []).append(tensor.data)
        for bucket in buckets.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            collective(flat)
            for tensor, piece in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(piece.view(tensor.shape))

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Leave the cause of a failure where the other ranks, who will only see a closed connection, can find it."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            is_lost = isinstance(error, dist.DistError) or (type(error) is RuntimeError and _LOST.search(str(error)))
            if is_lost:  # if `torchrun` itself was killed, this rank is about to follow it, and its store is gone
                time.sleep(0.5)
            cause = None
            with suppress(RuntimeError):  # the store may have died with rank 0
                store = dist.distributed_c10d._get_default_store()
                if not is_lost:
                    store.set(_FAILURE, f"Rank {self.rank} failed with {type(error).__name__}: {error}")
                elif store.check([_FAILURE]):
                    cause = store.get(_FAILURE).decode()
            if is_lost:
                unknown = f"Another rank is gone: it was killed, or its own output says why. ({str(error)[:200]})"
                raise PeerError(cause or unknown) from None
            raise

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone. Every rank gets its result, or its refusal."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [function()]
            except TreadleError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, group=self.host_group)
        if isinstance(outcome[0], TreadleError):
            raise outcome[0]
        return outcome[0]


class Sharing:
    """While it is entered, the part of a training batch whose forward pass is running."""

    def __init__(self, world: World, samples: int, *, is_cut: bool) -> None:
        self.world, self.samples, self.is_cut = world, samples, is_cut

    def __enter__(self) -> None:
        self._token = current_share.set(self)

    def __exit__(self, *_: object) -> None:
        current_share.reset(self._token)


current_share: ContextVar[Sharing | None] = ContextVar("current_share", default=None)
