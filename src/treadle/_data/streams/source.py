"""The user's iterable of batches, with what it may offer: `set_epoch`, `state_dict` and workers.

What is particular to torchdata's `StatefulDataLoader` and to Hugging Face's `IterableDataset` is handled here.
"""

import copy
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, default_collate

from treadle import _seeding
from treadle._data.streams.changes import StreamChanges
from treadle._data.streams.counting import counting_samples, has_stock_iterator
from treadle._data.streams.worker_check import workers_repeat_each_other
from treadle._data.workers.pool import end_workers, stop_signals_blocked
from treadle.errors import warn

_MAX_WRAPPER_DEPTH = 8
_MAX_WRAPPED = 4096


class StreamSource:
    """Wraps a stream's loader: starts its iterators, manages its workers, and reaches its state.

    Attributes:
        key: The start of every seed key.
        loader: What is iterated: the user's loader, or a copy of it with workers of its own.
        num_workers: Those of `loader`.
        stateful: The loader or its dataset, whichever has a `load_state_dict` in this process, or else None.
        may_reuse_buffers: Whether the stream may write its next batch over the last one.
    """

    def __init__(self, loader: Iterable[object], key: _seeding.Key) -> None:
        self.key = key
        self.is_iterator = isinstance(loader, Iterator)
        """Whether `iter` cannot start it again, as far as is known."""
        self.changes = StreamChanges(loader)
        self.seeds_each_batch = False
        """Whether the global generators are seeded for each batch, and not once an epoch. Checkpoints hold it."""
        self._users_loader = loader
        self._end_workers: Callable[[], object] = lambda: None
        self._iterator_with_workers: Callable[[], object] = lambda: None
        self._use_loader(loader)
        if self.has_persistent_workers and type(self.loader).__iter__ is DataLoader.__iter__:
            # A copy, so that workers that give `CountedBatch`es serve no loop of the user's.
            self._use_loader(_copy_with_workers(self.loader, self.num_workers))

    @property
    def is_single_use(self) -> bool:
        """Whether what was read is gone: it is an iterator, and has no state to go back to."""
        return self.is_iterator and self.stateful is None

    @property
    def has_persistent_workers(self) -> bool:
        return bool(self.num_workers and getattr(self.loader, "persistent_workers", False))

    @property
    def batch_size(self) -> int | None:
        """The loader's, if it has one."""
        batch_size = getattr(self._users_loader, "batch_size", None)
        return batch_size if isinstance(batch_size, int) else None

    @cached_property
    def useful_workers(self) -> int:
        """The loader's number of workers, or one if each of them would read the whole dataset."""
        num_workers = getattr(self._users_loader, "num_workers", 0)
        if not workers_repeat_each_other(self._users_loader, _components_of(self._users_loader, set())):
            return num_workers
        warn(
            f"The stream's {num_workers} workers give the same samples, so it is read by one. To use them all, split "
            "the rows by torch.utils.data.get_worker_info() in the data set's __iter__."
        )
        return 1

    def use_workers(self, num_workers: int) -> None:
        """Read through a copy of the loader, unless it has this many workers itself."""
        loader = self._users_loader
        if num_workers == self.num_workers or not isinstance(loader, DataLoader):
            return
        fits_as_it_is = num_workers == loader.num_workers and not loader.persistent_workers
        self._use_loader(loader if fits_as_it_is else _copy_with_workers(loader, num_workers))

    def new_iterator(self) -> Iterator[object]:
        """Return an iterator over the batches, some of which may be `CountedBatch`es."""
        with stop_signals_blocked(self.loader), counting_samples(self.loader):
            iterator = iter(self.loader)
        if self.num_workers and has_stock_iterator(self.loader) and iterator is not self._iterator_with_workers():
            self._end_workers()
            self._iterator_with_workers = weakref.ref(iterator)
            # Left to the garbage collector, the iterator would lose its queues before it could tell the workers to end.
            finalizer = weakref.finalize(self.loader, _end_workers_if_parent, iterator, os.getpid())
            finalizer.atexit = False
            self._end_workers = finalizer
        return iterator

    def end_workers(self) -> None:
        """End the workers of the latest iterator. The next one starts new workers."""
        if self.has_persistent_workers:
            self.loader._iterator = None
        self._end_workers()

    def restart_persistent_workers(self) -> bool:
        """Have the next iterator start new workers. Return whether there were any to replace."""
        if self.has_persistent_workers:
            self.end_workers()
        return self.has_persistent_workers

    def components(self) -> list[Any]:
        """Return the datasets, samplers and loaders within the loader, each before its wrapper, and the loader last."""
        return list({id(component): component for component in _components_of(self.loader, set())}.values())

    def state(self) -> object:
        """Return a copy of the stream's own `state_dict`, or None if it has none."""
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())

    def undo_point(self) -> Callable[[], None]:
        """Return a function that puts the stream back to where it is now, as far as its state reaches."""
        stateful = self.stateful
        if stateful is None:
            return lambda: None
        if _is_hugging_face_stream(stateful):  # its `state_dict` is where its last pass got to, not its next
            return partial(stateful.load_state_dict, stateful._starting_state_dict)
        if self.num_workers and _is_unstarted_torchdata(stateful):  # its state is all in workers that are yet to start
            return partial(_rewind_unstarted_torchdata, stateful, stateful.next_iter_state)
        # torchdata starts an iterator to give its state.
        with stop_signals_blocked(self.loader), counting_samples(self.loader), _seeding.preserving_rng():
            _seeding.reseed((*self.key, 0))
            state = self.state()
        return lambda: stateful.load_state_dict(copy.deepcopy(state))

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """On exit, end the workers and put the stream back to its state on entry."""
        self.use_workers(self.useful_workers)
        undo = self.undo_point()
        try:
            yield
        finally:
            self.end_workers()
            undo()
            self.changes.after_loading(thorough=True)

    @contextmanager
    def state_loaded_for_one_pass(self) -> Iterator[None]:
        """Keep a Hugging Face dataset from starting every later pass of the epoch from a state loaded in here."""
        starting_states = [
            (component, component._starting_state_dict)
            for component in self.components()
            if _is_hugging_face_stream(component)
        ]
        try:
            yield
        finally:
            for component, state in starting_states:
                component.load_state_dict(state)

    def _use_loader(self, loader: Any) -> None:
        self.loader = loader
        self.num_workers: int = getattr(loader, "num_workers", 0)
        in_process = [loader] if self.num_workers else [loader, getattr(loader, "dataset", None)]
        self.stateful: Any = next((value for value in in_process if hasattr(value, "load_state_dict")), None)
        copies_batches = type(loader) is DataLoader and (bool(self.num_workers) or loader.collate_fn is default_collate)
        self.may_reuse_buffers = not copies_batches and type(loader) not in (list, tuple)


def _end_workers_if_parent(iterator: Any, parent_pid: int) -> None:
    if os.getpid() == parent_pid:  # a forked process collects the garbage that it has inherited
        end_workers(iterator, iterator._workers)


def _copy_with_workers(loader: DataLoader, num_workers: int) -> DataLoader:
    loader = copy.copy(loader)
    loader.num_workers = num_workers
    loader.prefetch_factor = (loader.prefetch_factor or 2) if num_workers else None
    loader.timeout = loader.timeout if num_workers else 0
    loader._iterator = None
    return loader


def _is_unstarted_torchdata(loader: object) -> bool:
    """Return whether this is torchdata's loader over an `IterableDataset`, with no iterator started."""
    if not (isinstance(loader, DataLoader) and hasattr(loader, "next_iter_state")):
        return False
    return loader._iterator is None and isinstance(loader.dataset, IterableDataset)


def _rewind_unstarted_torchdata(loader: Any, loaded_state: object) -> None:
    loader.load_state_dict({})
    loader.next_iter_state = loaded_state


def _is_hugging_face_stream(component: object) -> bool:
    """Return whether this is an `IterableDataset` of Hugging Face's `datasets`."""
    return "_starting_state_dict" in getattr(component, "__dict__", {})


def _components_of(wrapper: object, seen_ids: set[int], depth: int = 0) -> Iterator[object]:
    """Yield the datasets, samplers and loaders that `wrapper` holds at any depth, and then `wrapper` itself."""
    seen_ids.add(id(wrapper))
    if depth < _MAX_WRAPPER_DEPTH:
        for value in list(getattr(wrapper, "__dict__", {}).values()):
            for member in itertools.islice(_members_of(value), _MAX_WRAPPED):
                if not isinstance(member, (Dataset, DataLoader, Sampler)) and not hasattr(type(member), "set_epoch"):
                    break  # a list of rows
                if id(member) not in seen_ids:
                    yield from _components_of(member, seen_ids, depth + 1)
    yield wrapper


def _members_of(value: Any) -> Iterable[object]:
    if type(value) is dict:
        return value.values()
    return value if type(value) in (list, tuple) else [value]
