"""What Treadle knows of a DataLoader's samplers, and how it draws from them."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from treadle import _seeding
from treadle._data import generators
from treadle._data.sampling import sampler_checks

_STOCK = (BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)
_STRETCH_SAMPLES = 2**15
_WHOLE_EPOCH_SAMPLES = 2**19


class Stretch(NamedTuple):
    """Batches of an epoch that are drawn together. Unless the epoch is very long, they are all of its batches."""

    epoch: int
    start: int
    """The number of the first of them in the epoch."""
    batches: Sequence[Sequence[Any]]
    """The indices of each."""
    ends_epoch: bool

    @property
    def stop(self) -> int:
        return self.start + len(self.batches)

    def holds(self, epoch: int, number: int) -> bool:
        return epoch == self.epoch and self.start <= number < self.stop


class EpochDraw:
    """One epoch of a sampler, a stretch at a time. Between stretches the generators are the program's again."""

    def __init__(self, loader: DataLoader, epoch: int, key: _seeding.Key) -> None:
        self.epoch = epoch
        self.position = 0
        """The number of the first batch of the next stretch."""
        self._loader = loader
        self._key = key
        self._held = [value for sampler in chain_of(loader) for value in getattr(sampler, "__dict__", {}).values()]
        self._generators = generators.with_global_ones(list(filter(generators.can_be_seeded, self._held)))
        self._states: list[Any] = []
        self._batches = self._draw() if is_stock(loader) else sampler_checks.checked(self._draw(), loader)
        self._drawn_ahead: list[list[Any]] = []
        self._is_whole: bool | None = None

    def next_stretch(self) -> Stretch:
        with generators.preserved(self._generators):
            for generator, state in zip(self._generators, self._states, strict=False):
                generators.set_state(generator, state)
            batches = self._drawn_ahead
            samples = 0
            ends_epoch = True
            for batch in self._batches:
                if samples >= _STRETCH_SAMPLES and not self._is_drawn_whole(samples / len(batches)):
                    self._drawn_ahead = [batch]  # only by asking for it is it known that the epoch goes on
                    ends_epoch = False
                    break
                batches.append(batch)
                samples += len(batch)
            self._states = [] if ends_epoch else [generators.get_state(generator) for generator in self._generators]
        stretch = Stretch(self.epoch, self.position, batches, ends_epoch)
        self.position = stretch.stop
        return stretch

    def _draw(self) -> Iterator[list[Any]]:
        _seeding.reseed(self._key)
        for number, value in enumerate(self._held):
            if generators.can_be_seeded(value):
                generators.seed_generator(value, (*self._key, number))
        set_epoch(self._loader, self.epoch)
        is_ready_made = self._loader.batch_sampler is None
        for item in chain_of(self._loader)[0]:
            if batch := [item] if is_ready_made else list(item):
                yield batch

    def _is_drawn_whole(self, samples_per_batch: float) -> bool:
        if self._is_whole is None:
            length = declared_length(self._loader)
            is_short = length is not None and length * samples_per_batch <= _WHOLE_EPOCH_SAMPLES
            lists_all_at_once = type(chain_of(self._loader)[-1]) in (SubsetRandomSampler, WeightedRandomSampler)
            self._is_whole = is_short or (lists_all_at_once and is_stock(self._loader))
        return self._is_whole


def chain_of(loader: DataLoader) -> list[Any]:
    """The sampler that gives the batches, and those that it wraps."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(chain[-1], "sampler", None)) is not None:
        chain.append(inner)
    return chain


def is_stock(loader: DataLoader) -> bool:
    """Whether all the samplers are torch's own, which carry nothing from one epoch to the next."""
    return all(type(sampler) in _STOCK for sampler in chain_of(loader))


def declared_length(loader: DataLoader) -> int | None:
    """The batches in an epoch, if the sampler says."""
    try:
        return len(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError, OverflowError):
        return None


def set_epoch(loader: DataLoader, epoch: int) -> None:
    for sampler in chain_of(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def untouched(loader: Any) -> Any:
    """The loader with copies of the user's own samplers, which may count the epochs that are drawn from them."""
    if not isinstance(loader, DataLoader) or is_stock(loader):
        return loader
    try:
        copies = [copy.copy(sampler) for sampler in chain_of(loader)]
        for sampler, inner in zip(copies, [*copies[1:], None], strict=True):
            attributes = getattr(sampler, "__dict__", {})
            attributes |= {name: detached(value) for name, value in attributes.items() if value is not loader.dataset}
            if inner is not None:
                attributes["sampler"] = inner
    except Exception:  # such as a generator, which cannot be copied
        return loader
    twin = copy.copy(loader)
    vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = copies[0]
    return twin


def detached(value: Any, depth: int = 0) -> Any:
    """A copy of what a sampler might shuffle or use up as it draws."""
    if type(value) is list and depth < 2 and value and type(value[0]) in (list, deque, np.ndarray):
        return [detached(item, depth + 1) for item in value]
    if isinstance(value, dict) and depth < 2:
        twin = copy.copy(value)
        twin.update({key: detached(item, depth + 1) for key, item in value.items()})
        return twin
    if isinstance(value, (list, set, deque)) or type(value) is np.ndarray:
        return copy.copy(value)
    return value.clone() if type(value) is torch.Tensor else value
