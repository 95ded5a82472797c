"""Batches from any iterable. Treadle cannot seek in one or split it, so each process reads its own."""

import copy
import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle import _nest, _seeding
from treadle._data.batch import Batch, MicroBatch, Split, has_no_samples
from treadle._data.identity import digest_of_batch
from treadle._data.order import refuse_drop_last
from treadle._data.workers import signals_held
from treadle._world import World
from treadle.errors import DataError, warn

_END: Any = object()
_MAX_DRAINED = 1000
_RANK_STRIDE = 1 << 32  # keeps the processes' offsets, and so their dropout, apart


class Stream:
    """To know that a batch ends its epoch, it reads one ahead. Its state is taken just before that."""

    was_a_copy = False
    """Whether, in the last pass, every process read the very same batches, and this one's must not count."""

    def __init__(self, loader: Any, seed: int, world: World, *, training: bool) -> None:
        self.loader, self._source, self._world = loader, loader, world
        self.micro_batch: int | None = None
        self._key = (seed, "train stream" if training else "evaluate stream")
        inner = getattr(loader, "dataset", None)
        self._parts = [part for part in (loader, inner, getattr(loader, "sampler", None)) if part is not None]
        in_process = self._parts[:1] if getattr(loader, "num_workers", 0) else self._parts[:2]
        self._stateful: Any = next((part for part in in_process if hasattr(part, "load_state_dict")), None)
        self._state: Any = None
        self._taken = 0  # from a generator, which cannot start again
        self._training = training
        refuse_drop_last(not training and getattr(loader, "drop_last", False) is True)
        lengths = world.gather(_length(loader)) if training else [0]
        self.batches_per_epoch: int | None = min(lengths) or None

    def describe(self) -> dict[str, Any]:
        size = getattr(self.loader, "batch_size", None) if self._training else None
        return {"data set": "a stream", **({"batch size": size * self._world.size} if isinstance(size, int) else {})}

    def describe_content(self) -> str | None:
        workers = getattr(self.loader, "num_workers", None)
        return None if workers is None else f"a stream read by {workers} worker(s)"

    def state_dict(self) -> list[Any]:
        return self._world.gather(self._state)

    def load_state_dict(self, states: list[Any]) -> None:
        self._state = states[self._world.rank] if len(states) == self._world.size else None
        if len(states) != self._world.size:
            warn("Each process reads its own stream, so on another number of them samples may be repeated or missed.")

    def epochs(self, epoch: int, number: int) -> Generator[Batch, None, None]:
        restored = self._state is not None and self._stateful is not None and (epoch, number) != (0, 0)
        if restored and not number:  # the state is that of an epoch's last batch: let the stream end, as it did then
            _drain(self._read(epoch - 1, 0, restore=True))
        while True:
            start = number if restored else min(number, self._taken)
            items = self._read(epoch, start, restore=restored and number > 0)
            yield from self._one_epoch(itertools.islice(items, number - start, None), epoch, number)
            epoch, number = epoch + 1, 0

    def one_pass(self, micro_batch: int | None) -> Generator[Batch, None, None]:
        """Numbered in turn with the other processes' batches."""
        world, items = self._world, self._read(0, 0)
        first = next(items, _END)
        may_be_shared = world.size > 1 and len(set(world.gather(digest_of_batch(first)))) == 1
        digests = []
        for number, data in enumerate(itertools.chain([] if first is _END else [first], items)):
            digests += [digest_of_batch(data)] if may_be_shared else []
            yield Batch(number * world.size + world.rank, False, (), Split(0, 1, micro_batch).sliced(data))
        self.was_a_copy = may_be_shared and len(set(world.gather(tuple(digests)))) == 1 and not world.is_main

    def first(self, micro_batch: int | None) -> MicroBatch | None:
        with rewinding(self):
            data = next(self._read(0, 0), _END)
        if isinstance(self._source, Iterator) and data is not _END:
            self._source = itertools.chain([data], self._source)
        return None if data is _END else Split(0, 1, micro_batch).sliced(data)[0]

    def warn_if_unrepeatable(self) -> None:
        pass

    def batch_at(self, step: int, micro_batch: int | None = None) -> Batch:
        """By reading up to it."""
        with _seeding.preserved(), rewinding(self):
            return next(itertools.islice(self.epochs(0, 0), step - 1, None))

    def name_sample(self, index: Any) -> str:
        return ""

    def name_samples(self, indices: Sequence[Any]) -> str:
        return ""

    def close(self) -> None:
        pass

    def _one_epoch(self, items: Iterator[Any], epoch: int, start: int) -> Iterator[Batch]:
        """It ends with the shortest of the processes' streams, since they must all take part in every update."""
        ahead = next(items, _END)
        if self._world.maximum(ahead is _END)[0]:
            once = " A generator can be read only once: pass an object that can be iterated again." * (epoch > 0)
            raise DataError(f"The training stream has no batch {start + 1} in epoch {epoch + 1}.{once}")
        if (epoch, start) == (0, 0) and len(set(self._world.gather(digest_of_batch(ahead)))) < self._world.size:
            warn(
                "Two processes read the same first batch. Treadle does not split a stream: give each rank its own part."
            )
        for number in itertools.count(start):
            data, self._state = ahead, self._current_state()
            ahead = next(items, _END)
            ends, largest = self._world.maximum(ahead is _END, _nest.num_samples(data))
            if ends and (left := sum(self._world.gather(_drain(itertools.chain([ahead], items))))):
                warn(f"Epoch {epoch + 1} ends with the shortest stream: {left:,} samples of the others are dropped.")
            try:
                yield from self._until_accepted(Batch(number, bool(ends), (), []), data, largest)
            except GeneratorExit:
                if isinstance(self._source, Iterator) and not ends:  # for the next `fit`
                    self._source, self._taken = itertools.chain([ahead], self._source), number + 1
                raise
            if ends:
                return

    def _until_accepted(self, batch: Batch, data: Any, largest: int) -> Iterator[Batch]:
        """A batch is given again if it is to be cut finer."""
        while True:
            width = self.micro_batch
            yield batch._replace(parts=self._cut(data, largest))
            if width == self.micro_batch:
                return

    def _cut(self, data: Any, largest: int) -> list[MicroBatch]:
        parts = Split(0, 1, self.micro_batch).sliced(data)
        rounds = -(-largest // (self.micro_batch or largest or 1))
        parts += [parts[0]._replace(samples=0)] * (rounds - len(parts))
        return [part._replace(offset=part.offset + self._world.rank * _RANK_STRIDE) for part in parts]

    def _read(self, epoch: int, start: int, *, restore: bool = False) -> Iterator[Any]:
        """The global generators are seeded for each batch, alike on every process."""
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if restore:  # after `set_epoch`, which may rewind the stream
            self._stateful.load_state_dict(self._state)
        _seeding.reseed((*self._key, epoch))
        with signals_held(self.loader):
            items = iter(self._source)
        for number in itertools.count(start):
            _seeding.reseed((*self._key, epoch, number))
            if (data := next(items, _END)) is _END:
                return
            if not has_no_samples(data, self.loader):
                yield data

    def _current_state(self) -> Any:
        return copy.deepcopy(self._stateful.state_dict()) if self._stateful is not None else None


@contextmanager
def rewinding(feed: object) -> Iterator[None]:
    """Around a reading that must not count: a stream that has a state goes back to it."""
    stateful = feed._stateful if isinstance(feed, Stream) else None
    state = None if stateful is None else copy.deepcopy(stateful.state_dict())
    try:
        yield
    finally:
        if stateful is not None:
            stateful.load_state_dict(state)


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        return 0


def _drain(items: Iterator[Any]) -> int:
    """Count the samples that are left. One process's stream may be endless, so there is a limit."""
    return sum(_nest.num_samples(data) for data in itertools.islice(items, _MAX_DRAINED) if data is not _END)
