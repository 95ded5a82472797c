"""Loading one batch, with the same result in any process and at any time."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from treadle import _seeding
from treadle._data import generators
from treadle._data.batch import Batch, BatchSharding, MicroBatch, collated
from treadle._data.changes.reach import Slot, is_dataset, walk
from treadle.errors import TreadleError


class Request(NamedTuple):
    """All that a worker needs to know. It cannot ask: the loop is some batches behind it."""

    epoch: int
    number: int
    ends_epoch: bool
    indices: Sequence[Any]
    split: BatchSharding


class Fetcher:
    """A data set whose keys are requests and whose items are batches.

    `epoch` is the last that the data set was given by `set_epoch`, or `None` if it must not be given any.
    `seeds` are those of the data set's own generators, as the run first found them.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        key: _seeding.Key,
        *,
        ready_made: bool,
        epoch: int | None,
        seeds: Mapping[str, str],
    ) -> None:
        self.dataset, self._collate, self._key, self._ready_made = dataset, collate, key, ready_made
        self.base, self._subsets = dataset, []
        while type(self.base) is Subset:  # its `__getitems__` would hide the single samples that we seed
            self._subsets.append(self.base)
            self.base = self.base.dataset
        # Asked of the type: a wrapper that forwards attributes must not be bypassed.
        self._loads_many = getattr(type(self.base), "__getitems__", None) not in (None, Subset.__getitems__)
        self.is_tensors = type(self.base) is TensorDataset and collate is default_collate
        self._epoch = epoch
        self._seeds = seeds
        self._draws = False
        # These are found in the process that loads, after `worker_init_fn`.
        self._generator_slots: list[Slot] | None = None
        self._generators: dict[str, Any] = {}
        self._labels: dict[str, _seeding.Key] = {}
        self._batches_loaded = 0

    def __getitem__(self, request: Request) -> Batch | TreadleError:
        """A refusal is returned, since a worker would bury a raised one in a traceback."""
        try:
            return Batch(request.number, request.ends_epoch, request.indices, self._seeded_parts(request))
        except TreadleError as error:
            return error
        finally:
            _seeding.current_sample.set(None)

    def resolve(self, indices: Sequence[Any]) -> Sequence[Any]:
        """Indices into the data set, as indices into the one under its `Subset`s."""
        for subset in self._subsets:
            indices = list(map(subset.indices.__getitem__, indices))
        return indices

    def set_epoch(self, datasets: Sequence[Any], epoch: int) -> None:
        self._find_generators()
        with generators.preserved(self._held_generators()):
            self._enter((*self._key, epoch, "set_epoch"))
            try:
                for dataset in datasets:
                    dataset.set_epoch(epoch)
            finally:
                _seeding.current_sample.set(None)
        self._generator_slots = None  # it may have made new ones
        self._batches_loaded = 0

    def _follow_epoch(self, last: int, epoch: int) -> None:
        """For a worker that outlasts an epoch, and so has a copy of the data set that was not told."""
        for each in range(min(last + 1, epoch), epoch + 1):
            self.set_epoch(epoch_takers(walk({"dataset": self.dataset})), each)
        self._epoch = epoch

    def _held_generators(self) -> list[Any]:
        self._generators = generators.held_in(self._generator_slots or ())
        return list(self._generators.values())

    def _seeded_parts(self, request: Request, *, is_first_try: bool = True) -> list[MicroBatch]:
        if self.is_tensors:
            return self._parts(request)
        if self._epoch is not None and self._epoch != request.epoch:
            self._follow_epoch(self._epoch, request.epoch)
        if self._generator_slots is None:
            self._find_generators()
        if self._generator_slots:
            with generators.preserved(self._held_generators()):
                parts = self._parts(request)
        else:
            parts = self._parts(request)
        # A generator may be made when it is first needed. Searching takes long, so it is done ever more rarely.
        self._batches_loaded += is_first_try
        if is_first_try and self._batches_loaded.bit_count() == 1 and self._find_generators():
            return self._seeded_parts(request, is_first_try=False)
        return parts

    def _find_generators(self) -> bool:
        """Says whether there is a new one, be it in a new place or in that of another."""
        known = {id(generator) for generator in self._generators.values()}
        self._generator_slots = generators.find_generators({"dataset": self.dataset, "collate_fn": self._collate})
        self._draws |= bool(self._generator_slots)
        is_new = any(id(slot.value) not in known for slot in self._generator_slots)
        self._generators = generators.held_in(self._generator_slots)
        if is_new:
            self._labels = generators.labels_of(self._generators, self._seeds)
        return is_new

    def _enter(self, key: _seeding.Key) -> None:
        _enter(key)
        for name, generator in self._generators.items():
            generators.seed_generator(generator, (*key, *self._labels.get(name, (name,))))

    def _parts(self, request: Request) -> list[MicroBatch]:
        key = (*self._key, request.epoch, request.number)
        if self._ready_made:
            self._enter((*key, 0))
            return request.split.sliced(self._collate(self.dataset[request.indices[0]]))
        indices = self.resolve(request.indices)
        return request.split.loaded(len(indices), lambda rows: self._load(indices[rows], key, rows.start))

    def _load(self, indices: Sequence[Any], key: _seeding.Key, offset: int) -> MicroBatch:
        if self.is_tensors:
            rows = torch.from_numpy(np.array(indices, dtype=np.int64))
            is_plain = min(indices) >= 0  # `index_select` takes half the time, and no negative index
            data = [(own.index_select(0, rows) if is_plain else own[rows]).contiguous() for own in self.base.tensors]
            return MicroBatch(data, offset, len(indices))
        if self._loads_many:
            self._enter((*key, offset))
            return collated(self._collate, self.base.__getitems__(list(indices)), offset, len(indices))
        samples = self._samples(indices, key, offset)
        if self._collate is not default_collate:
            self._enter((*key, offset, "collate"))
        elif _are_tuples_of_tensors(samples):
            return MicroBatch([torch.stack(field) for field in zip(*samples, strict=True)], offset, len(indices))
        return collated(self._collate, samples, offset, len(indices))

    def _samples(self, indices: Sequence[Any], key: _seeding.Key, offset: int) -> list[Any]:
        """Seeding costs more than loading a small sample, so it starts once the data set is seen to draw."""
        expected = None if self._draws else _plant_canary()
        samples = []
        for place, index in enumerate(indices, offset):  # by place: a sample drawn twice is augmented in two ways
            if self._draws:
                self._enter((*key, place))
            else:
                _seeding.current_sample.set((*key, place))
            samples.append(self.base[index])
        if expected is None or _next_draws() == expected:
            return samples
        self._draws = True
        return self._samples(indices, key, offset)


def epoch_takers(slots: Iterable[Slot]) -> list[Any]:
    """The data sets that have a `set_epoch`. The outermost is last, so that what it tells the inner ones stands."""
    held = (slot.value for slot in slots if slot.is_held and slot.has_parts and slot.path[0] == "dataset")
    takers = {id(value): value for value in held if is_dataset(value) and _has_set_epoch(value)}
    return list(takers.values())[::-1]


def _has_set_epoch(dataset: Any) -> bool:
    try:
        return callable(dataset.set_epoch)
    except Exception:  # a `__getattr__` may raise anything
        return False


def _are_tuples_of_tensors(samples: list[Any]) -> bool:
    """Then `default_collate` comes to a stack of each field. In a worker it also picks shared memory."""
    first = samples[0]
    is_plain = type(first) is tuple and all(type(own) is torch.Tensor and own.layout == torch.strided for own in first)
    return is_plain and get_worker_info() is None and len(set(map(len, samples))) == 1


def _enter(key: _seeding.Key) -> None:
    _seeding.reseed(key)
    _seeding.current_sample.set(key)


def _plant_canary() -> tuple[float, ...]:
    """Put the global generators in a known state, and give their next draws. Reading their states is slower."""
    expected = _canary_draws()
    _seeding.reseed((0, "canary"))
    return expected


@cache
def _canary_draws() -> tuple[float, ...]:
    _seeding.reseed((0, "canary"))
    return _next_draws()


def _next_draws() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64, device="cpu").item(), np.random.random(), random.random()
