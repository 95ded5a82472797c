"""The user's iterable of batches, and one pass over it."""

import copy
import itertools
import os
import random
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, default_collate

from treadle import _seeding
from treadle._data.batch import has_no_samples
from treadle._data.streams.buffers import count_held_items
from treadle._data.streams.changes import StreamChanges
from treadle._data.streams.checksums import checksum, detached_copy
from treadle._data.streams.counting import Counted, counting, has_stock_iterator
from treadle._data.streams.worker_check import workers_repeat_each_other
from treadle._data.workers.pool import end_workers, signals_held
from treadle.errors import warn

END: Any = object()
"""What is read after a pass's last batch."""

_MIN_READS_BETWEEN_MILESTONES = 256
_MAX_WRAPPERS = 8
_MAX_WRAPPED = 4096


class Mark(NamedTuple):
    """A place in a pass."""

    reads: int
    """The batches that were read up to here. Finding the end counts as one more."""
    checksum: int
    """Of all those batches, in order."""
    state: Any
    """The stream's own `state_dict` here, if it has one."""
    generators: tuple[Any, ...] | None = None
    """The states of the global generators, with which a pass goes on from `state`."""


class Source:
    """An iterable of batches, with what it offers: `set_epoch`, `state_dict` and workers."""

    def __init__(self, loader: Any, key: _seeding.Key) -> None:
        self.key = key
        self.is_iterator = isinstance(loader, Iterator)
        """Whether its pass cannot be started again, as far as is known."""
        self.changes = StreamChanges(loader)
        self.seeds_each_batch = False
        """Release 0.1.0 seeded the global generators for each batch. Its runs go on so, to get the same batches."""
        self._given = loader
        self._end_workers: Callable[[], Any] = lambda: None
        self._iterator_with_workers: Callable[[], Any] = lambda: None
        self._use(loader)
        if self.has_persistent_workers and type(loader).__iter__ is DataLoader.__iter__:
            self._use(_with_workers(loader, self.workers))  # so that its counting workers serve no loop of the user's

    @property
    def has_persistent_workers(self) -> bool:
        return bool(self.workers and getattr(self.loader, "persistent_workers", False))

    @cached_property
    def usual_workers(self) -> int:
        """The loader's number of workers, or one if each of them would read the whole data set."""
        workers = getattr(self._given, "num_workers", 0)
        if not workers_repeat_each_other(self._given, _wrapped(self._given, set())):
            return workers
        warn(
            f"The stream's {workers} workers give the same samples, so it is read by one. To use them all, split the "
            "rows by torch.utils.data.get_worker_info() in the data set's __iter__."
        )
        return 1

    def use_workers(self, workers: int) -> None:
        """Read through a copy of the loader, unless it has this many workers itself."""
        if workers == self.workers or not isinstance(self._given, DataLoader):
            return
        is_as_given = workers == self._given.num_workers and not self._given.persistent_workers
        self._use(self._given if is_as_given else _with_workers(self._given, workers))

    def begin(self) -> Iterator[Any]:
        """An iterator over the batches, some of which may be `Counted`."""
        with signals_held(self.loader), counting(self.loader):
            items = iter(self.loader)
        if self.workers and has_stock_iterator(self.loader) and items is not self._iterator_with_workers():
            self._end_workers()
            self._iterator_with_workers = weakref.ref(items)
            # Left to the garbage collector, the iterator would lose its queues before it could tell the workers to end.
            self._end_workers = finalizer = weakref.finalize(self.loader, _end_own_workers, items, os.getpid())
            finalizer.atexit = False
        return items

    def end_workers(self) -> None:
        """End those of the latest pass. The next pass starts new ones."""
        if self.has_persistent_workers:
            self.loader._iterator = None
        self._end_workers()

    def state(self) -> Any:
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())

    def parts(self) -> list[Any]:
        """The loader and all that it wraps, each before its wrapper."""
        return list({id(part): part for part in _wrapped(self.loader, set())}.values())

    def undo_point(self) -> Callable[[], None]:
        """A function that puts the stream back to where it is now, as far as its state reaches."""
        if self.stateful is None:
            return lambda: None
        if _starts_from_loaded_state(self.stateful):  # its `state_dict` is where its last pass got to, not its next
            return partial(self.stateful.load_state_dict, self.stateful._starting_state_dict)
        stateful = self.stateful
        if self.workers and _is_unstarted_over_a_stream(stateful):  # its state is all in workers that are yet to start
            return partial(_rewind_unstarted, stateful, stateful.next_iter_state)
        with signals_held(self.loader), counting(self.loader), _seeding.preserved():  # torchdata begins a pass for this
            _seeding.reseed((*self.key, 0))
            state = self.state()
        return lambda: stateful.load_state_dict(copy.deepcopy(state))

    @contextmanager
    def loading_for_one_pass(self) -> Iterator[None]:
        """A Hugging Face data set would start every later pass of the same epoch from a state loaded in here."""
        before = [(part, part._starting_state_dict) for part in self.parts() if _starts_from_loaded_state(part)]
        try:
            yield
        finally:
            for part, state in before:
                part.load_state_dict(state)

    def restart_persistent_workers(self) -> bool:
        """Have the next pass made by new workers. Gives whether there were any to replace."""
        if self.has_persistent_workers:
            self.end_workers()
        return self.has_persistent_workers

    def _use(self, loader: Any) -> None:
        self.loader = loader
        self.workers: int = getattr(loader, "num_workers", 0)
        in_process = [loader] if self.workers else [loader, getattr(loader, "dataset", None)]
        self.stateful: Any = next((part for part in in_process if hasattr(part, "load_state_dict")), None)
        is_stock = type(loader) is DataLoader and (bool(self.workers) or loader.collate_fn is default_collate)
        self.may_reuse_buffers = not is_stock and type(loader) not in (list, tuple)


class Pass:
    """One epoch of a source. `batch` is the one that was read last, or `END`.

    The global generators are seeded for the epoch, alike on every process. Each read finds them as the last one left
    them, so a seed that the stream sets itself holds. With `start`, the pass goes on from there.
    """

    def __init__(self, source: Source, epoch: int, start: Mark | None = None, *, keeps_states: bool = True) -> None:
        self.epoch = epoch
        self.workers = source.workers
        self._source = source
        self._state = source.state if keeps_states else lambda: None
        source.changes.go_back_to((epoch, start.reads if start else 0))
        self._parts = source.parts()
        self._lists = [
            (value, len(value))
            for part in self._parts
            for value in getattr(part, "__dict__", {}).values()
            if type(value) is list
        ]
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if start is not None:  # after `set_epoch`, which may rewind the stream
            source.stateful.load_state_dict(copy.deepcopy(start.state))
        _seeding.reseed((*source.key, epoch))
        state_is_the_iterators = isinstance(source.stateful, DataLoader)  # torchdata's
        state = None if start or state_is_the_iterators else self._state()
        self._items = source.begin()
        self._generators = start.generators if start else self._generators_to_carry()
        self.start = start or self._mark(0, 0, self._state() if state_is_the_iterators else state)
        self.marks = (self.start, self.start, self.start)
        """The places before the last two reads, and after them."""
        self.milestones: list[Mark] = []
        """Up to two earlier places, far apart."""
        self._reads_at_start = self.start.reads
        self.batch: Any = None
        self.collated: int | None = None
        """How many samples the collate function was given for `batch`, if that is known."""
        self.batch_checksum = 0
        self.advance()

    @property
    def reads(self) -> int:
        return self.marks[-1].reads

    def advance(self) -> None:
        if self.batch is END:
            return
        here = self.marks[-1]
        self._source.changes.go_back_to((self.epoch, here.reads))
        if self._generators is None:
            _seeding.reseed((*self._source.key, self.epoch, here.reads))
        else:
            _set_generator_states(*self._generators)
        batch, self.collated = self._next_with_samples()
        self._generators = self._generators_to_carry()
        self.batch_checksum = -1 if batch is END else checksum(batch)
        self.batch = detached_copy(batch) if self._source.may_reuse_buffers and batch is not END else batch
        mark = self._mark(here.reads + 1, zlib.crc32(b"%d," % self.batch_checksum, here.checksum), self._state())
        self.marks = (self.marks[1], here, mark)
        since_milestone = mark.reads - (self.milestones[-1].reads if self.milestones else 0)
        if since_milestone >= max(_MIN_READS_BETWEEN_MILESTONES, mark.reads // 16) and batch is not END:
            self.milestones = [*self.milestones[-1:], mark]

    def advance_to(self, reads: int) -> None:
        while self.reads < reads and self.batch is not END:
            self.advance()

    def held_items(self) -> int | None:
        """How many items wait inside the stream. None if they are out of sight, as in a worker."""
        if self.workers:
            return None
        if self.batch is END:
            return 0
        # A list that gains a number with every batch is the stream's log of its reading, and holds no rows.
        reads = self.reads - self._reads_at_start
        logs = {
            id(items)
            for items, length in self._lists
            if len(items) - length >= reads and isinstance(items[-1], (int, float, str))
        }
        return count_held_items([self._items, *self._parts], logs)

    def _next_with_samples(self) -> Counted:
        while (item := next(self._items, END)) is not END:
            counted = item if isinstance(item, Counted) else Counted(item, None)
            if not has_no_samples(counted.batch, self._source.loader):
                return counted
        return Counted(END, None)

    def _generators_to_carry(self) -> tuple[Any, ...] | None:
        draws_nothing = type(self._source.loader) in (list, tuple)
        return None if self._source.seeds_each_batch or draws_nothing else _generator_states()

    def _mark(self, reads: int, running_checksum: int, state: Any) -> Mark:
        return Mark(reads, running_checksum, state, None if state is None else self._generators)


def _end_own_workers(iterator: Any, parent: int) -> None:
    if os.getpid() == parent:  # a forked process collects the garbage that it has inherited
        end_workers(iterator, iterator._workers)


def _with_workers(loader: DataLoader, workers: int) -> DataLoader:
    loader = copy.copy(loader)
    loader.num_workers = workers
    loader.prefetch_factor = (loader.prefetch_factor or 2) if workers else None
    loader.timeout = loader.timeout if workers else 0
    loader._iterator = None
    return loader


def _is_unstarted_over_a_stream(loader: Any) -> bool:
    """Whether this is torchdata's loader over an `IterableDataset`, with no pass begun."""
    is_torchdatas = isinstance(loader, DataLoader) and hasattr(loader, "next_iter_state")
    return is_torchdatas and loader._iterator is None and isinstance(loader.dataset, IterableDataset)


def _rewind_unstarted(loader: Any, loaded_state: Any) -> None:
    loader.load_state_dict({})
    loader.next_iter_state = loaded_state


def _starts_from_loaded_state(part: Any) -> bool:
    """Whether this is an `IterableDataset` of Hugging Face's `datasets`."""
    return "_starting_state_dict" in getattr(part, "__dict__", {})


def _wrapped(node: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    seen.add(id(node))
    for value in list(getattr(node, "__dict__", {}).values()) if depth < _MAX_WRAPPERS else ():
        members: Iterable[Any] = value.values() if type(value) is dict else [value]
        members = value if type(value) in (list, tuple) else members
        for member in itertools.islice(members, _MAX_WRAPPED):
            if not isinstance(member, (Dataset, DataLoader, Sampler)) and not hasattr(type(member), "set_epoch"):
                break  # a list of rows
            if id(member) not in seen:
                yield from _wrapped(member, seen, depth + 1)
    yield node


def _generator_states() -> tuple[Any, ...]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_generator_states(in_torch: Any, in_numpy: Any, in_random: Any) -> None:
    torch.set_rng_state(in_torch)
    kind, words, *rest = in_numpy
    np.random.set_state((kind, words.tolist(), *rest))  # NumPy reads a list three times as fast as an array
    random.setstate(in_random)
