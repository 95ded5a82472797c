"""Reading one epoch of a stream, with seeded generators, and with bookmarks from which a resume can go on."""

import copy
import random
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from treadle import _nest, _seeding
from treadle._data.streams.buffers import count_held_items
from treadle._data.streams.checksums import checksum, detached_copy
from treadle._data.streams.counting import CountedBatch
from treadle._data.streams.source import StreamSource

END = object()
"""What is read after an epoch's last batch."""
END_CHECKSUM = -1

_MIN_READS_BETWEEN_MILESTONES = 256

GeneratorStates = tuple[torch.Tensor, Any, tuple[Any, ...]]
"""The states of the global generators of torch, NumPy and `random`."""


class Bookmark(NamedTuple):
    """A point between two batches of an epoch. A checkpoint holds it as a list, so the fields' order must stay."""

    reads: int
    """The number of batches that were read up to here. Finding the end counts as one more."""
    checksum: int
    """Of all those batches, in order."""
    state: object
    """The stream's own `state_dict` here, if it has one."""
    generator_states: GeneratorStates | None = None
    """Those with which a reader goes on from `state`."""


class EpochReader:
    """Reads one epoch of a stream. `batch` is the one that was read last, or `END`. The first is read at once.

    The global generators are seeded for the epoch, alike on every process. Each read finds them as the last one left
    them, so a seed that the stream sets itself holds.

    Args:
        source: The stream.
        epoch: The epoch, for `set_epoch` and for the seed.
        start: A bookmark with a state, to go on from there.
        records_states: Whether the bookmarks hold the stream's `state_dict`.
    """

    def __init__(
        self, source: StreamSource, epoch: int, start: Bookmark | None = None, *, records_states: bool = True
    ) -> None:
        self.epoch = epoch
        self.num_workers = source.num_workers
        self._source = source
        self._stream_state = source.state if records_states else lambda: None
        source.changes.replay_at((epoch, start.reads if start else 0))
        self._components = source.components()
        self._lists_and_lengths = [
            (value, len(value))
            for component in self._components
            for value in getattr(component, "__dict__", {}).values()
            if type(value) is list
        ]

        for component in self._components:
            if hasattr(component, "set_epoch"):
                component.set_epoch(epoch)
        if start is not None:  # after `set_epoch`, which may rewind the stream
            source.stateful.load_state_dict(copy.deepcopy(start.state))
        _seeding.reseed((*source.key, epoch))
        state_is_in_iterator = isinstance(source.stateful, DataLoader)  # torchdata's
        state = None if start or state_is_in_iterator else self._stream_state()
        self._iterator = source.new_iterator()
        self._generator_states = start.generator_states if start else self._generator_states_to_carry()

        self.start = start or self._bookmark(0, 0, self._stream_state() if state_is_in_iterator else state)
        self.bookmarks = (self.start, self.start, self.start)
        """Those before the last two reads, and after them."""
        self.milestones: list[Bookmark] = []
        """Up to two earlier bookmarks, far apart."""
        self._reads_at_start = self.start.reads
        self.batch: object = None
        self.num_collated: int | None = None
        """How many samples the collate function was given for `batch`, if that is known."""
        self.batch_checksum = 0
        self.advance()

    @property
    def reads(self) -> int:
        return self.bookmarks[-1].reads

    def advance(self) -> None:
        """Read the next batch, unless the epoch has ended."""
        if self.batch is END:
            return
        before = self.bookmarks[-1]
        self._source.changes.replay_at((self.epoch, before.reads))
        if self._generator_states is None:
            _seeding.reseed((*self._source.key, self.epoch, before.reads))
        else:
            _set_generator_states(*self._generator_states)
        batch, self.num_collated = self._next_with_samples()
        self._generator_states = self._generator_states_to_carry()
        self.batch_checksum = END_CHECKSUM if batch is END else checksum(batch)
        self.batch = detached_copy(batch) if self._source.may_reuse_buffers and batch is not END else batch

        running_checksum = zlib.crc32(b"%d," % self.batch_checksum, before.checksum)
        after = self._bookmark(before.reads + 1, running_checksum, self._stream_state())
        self.bookmarks = (self.bookmarks[1], before, after)
        since_milestone = after.reads - (self.milestones[-1].reads if self.milestones else 0)
        if since_milestone >= max(_MIN_READS_BETWEEN_MILESTONES, after.reads // 16) and batch is not END:
            self.milestones = [*self.milestones[-1:], after]

    def advance_to(self, reads: int) -> None:
        while self.reads < reads and self.batch is not END:
            self.advance()

    def held_items(self) -> int | None:
        """Return how many items wait inside the stream, or None if they are out of sight, as in a worker."""
        if self.num_workers:
            return None
        if self.batch is END:
            return 0
        # A list that gains a number with every batch is the stream's log of its reading, and holds no rows.
        reads = self.reads - self._reads_at_start
        log_ids = {
            id(items)
            for items, length_at_start in self._lists_and_lengths
            if len(items) - length_at_start >= reads and isinstance(items[-1], (int, float, str))
        }
        return count_held_items([self._iterator, *self._components], log_ids)

    def _next_with_samples(self) -> CountedBatch:
        """Return the next batch, passing over empty ones."""
        while (item := next(self._iterator, END)) is not END:
            counted = item if isinstance(item, CountedBatch) else CountedBatch(item, None)
            if not _has_no_samples(counted.batch, self._source.loader):
                return counted
        return CountedBatch(END, None)

    def _generator_states_to_carry(self) -> GeneratorStates | None:
        draws_nothing = type(self._source.loader) in (list, tuple)
        return None if self._source.seeds_each_batch or draws_nothing else _get_generator_states()

    def _bookmark(self, reads: int, running_checksum: int, state: object) -> Bookmark:
        return Bookmark(reads, running_checksum, state, None if state is None else self._generator_states)


def _has_no_samples(batch: object, loader: object) -> bool:
    """None is a batch like any other, unless a collate function gave it."""
    return hasattr(loader, "collate_fn") if batch is None else _nest.is_empty(batch)


def _get_generator_states() -> GeneratorStates:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_generator_states(torch_state: torch.Tensor, numpy_state: Any, random_state: tuple[Any, ...]) -> None:
    torch.set_rng_state(torch_state)
    algorithm, words, *rest = numpy_state
    np.random.set_state((algorithm, words.tolist(), *rest))  # NumPy reads a list three times as fast as an array
    random.setstate(random_state)
