"""Inspecting and copying a DataLoader's samplers, and drawing an epoch of indices from them."""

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
from treadle._data.batch import SampleIndex
from treadle._data.sampling.sampler_checks import checked_batches

_STOCK_SAMPLERS = (BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)
_CHUNK_SAMPLES = 2**15
_WHOLE_EPOCH_SAMPLES = 2**19
"""An epoch that is known to have no more samples than this is drawn as one chunk."""


class IndexChunk(NamedTuple):
    """The indices of consecutive batches that are drawn together. Unless an epoch is very long, it is one chunk."""

    epoch: int
    start: int
    """The number of its first batch."""
    batches: Sequence[Sequence[SampleIndex]]
    """The indices of each batch."""
    ends_epoch: bool

    @property
    def stop(self) -> int:
        """The number of the batch that follows its last."""
        return self.start + len(self.batches)

    def holds(self, epoch: int, batch_number: int) -> bool:
        return epoch == self.epoch and self.start <= batch_number < self.stop


class EpochDraw:
    """Draws one epoch from a sampler, a chunk at a time. Between chunks the generators are the program's again."""

    def __init__(self, loader: DataLoader, epoch: int, key: _seeding.Key) -> None:
        self.epoch = epoch
        self.next_batch_number = 0
        self._loader = loader
        self._key = key
        self._sampler_attributes = [
            value for sampler in sampler_chain(loader) for value in getattr(sampler, "__dict__", {}).values()
        ]
        sampler_generators = list(filter(generators.can_be_seeded, self._sampler_attributes))
        self._generators = generators.with_global_generators(sampler_generators)
        self._generator_states: list[object] = []
        self._batches = self._draw() if has_stock_samplers(loader) else checked_batches(self._draw(), loader)
        self._drawn_ahead: list[list[SampleIndex]] = []
        self._is_one_chunk: bool | None = None

    def next_chunk(self) -> IndexChunk:
        with generators.preserved(self._generators):
            for generator, state in zip(self._generators, self._generator_states, strict=False):
                generators.set_state(generator, state)
            batches = self._drawn_ahead
            num_samples = 0
            ends_epoch = True
            for batch in self._batches:
                if num_samples >= _CHUNK_SAMPLES and not self._fits_one_chunk(num_samples / len(batches)):
                    self._drawn_ahead = [batch]  # only by asking for it is it known that the epoch goes on
                    ends_epoch = False
                    break
                batches.append(batch)
                num_samples += len(batch)
            self._generator_states = [] if ends_epoch else list(map(generators.get_state, self._generators))
        chunk = IndexChunk(self.epoch, self.next_batch_number, batches, ends_epoch)
        self.next_batch_number = chunk.stop
        return chunk

    def _draw(self) -> Iterator[list[SampleIndex]]:
        """Seed the generators, and yield the indices of each batch that is not empty."""
        _seeding.reseed(self._key)
        for position, value in enumerate(self._sampler_attributes):
            if generators.can_be_seeded(value):
                generators.seed_generator(value, (*self._key, position))
        set_epoch(self._loader, self.epoch)
        items_are_batches = self._loader.batch_sampler is None
        for item in sampler_chain(self._loader)[0]:
            batch = [item] if items_are_batches else list(item)
            if batch:
                yield batch

    def _fits_one_chunk(self, samples_per_batch: float) -> bool:
        if self._is_one_chunk is None:
            length = declared_length(self._loader)
            is_short = length is not None and length * samples_per_batch <= _WHOLE_EPOCH_SAMPLES
            lists_all_at_once = type(sampler_chain(self._loader)[-1]) in (SubsetRandomSampler, WeightedRandomSampler)
            self._is_one_chunk = is_short or (lists_all_at_once and has_stock_samplers(self._loader))
        return self._is_one_chunk


def sampler_chain(loader: DataLoader) -> list[Any]:
    """Return the sampler that gives the batches, and then those that it wraps."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(chain[-1], "sampler", None)) is not None:
        chain.append(inner)
    return chain


def has_stock_samplers(loader: DataLoader) -> bool:
    """Return whether all the samplers are torch's own, which carry nothing from one epoch to the next."""
    return all(type(sampler) in _STOCK_SAMPLERS for sampler in sampler_chain(loader))


def declared_length(loader: DataLoader) -> int | None:
    """Return the number of batches in an epoch, if the sampler's `__len__` gives it."""
    try:
        return len(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError, OverflowError):
        return None


def set_epoch(loader: DataLoader, epoch: int) -> None:
    """Call `set_epoch` on each sampler that has it."""
    for sampler in sampler_chain(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def with_copied_samplers(loader: Any) -> Any:
    """Return the loader with copies of the user's own samplers, which may count the epochs drawn from them.

    If there are no such samplers, or they cannot be copied, it is the loader itself.
    """
    if not isinstance(loader, DataLoader) or has_stock_samplers(loader):
        return loader
    try:
        copies = [copy.copy(sampler) for sampler in sampler_chain(loader)]
        for sampler, inner in zip(copies, [*copies[1:], None], strict=True):
            attributes = getattr(sampler, "__dict__", {})
            attributes |= {
                name: copy_mutable(value) for name, value in attributes.items() if value is not loader.dataset
            }
            if inner is not None:
                attributes["sampler"] = inner
    except Exception:  # such as a generator, which cannot be copied
        return loader
    loader_copy = copy.copy(loader)
    vars(loader_copy)["sampler" if loader.batch_sampler is None else "batch_sampler"] = copies[0]
    return loader_copy


def copy_mutable(value: Any, depth: int = 0) -> Any:
    """Return a copy of a container or an array, which a sampler might shuffle or use up. Other values stay as is."""
    if type(value) is list and depth < 2 and value and type(value[0]) in (list, deque, np.ndarray):
        return [copy_mutable(item, depth + 1) for item in value]
    if isinstance(value, dict) and depth < 2:
        dict_copy = copy.copy(value)
        dict_copy.update({key: copy_mutable(item, depth + 1) for key, item in value.items()})
        return dict_copy
    if isinstance(value, (list, set, deque)) or type(value) is np.ndarray:
        return copy.copy(value)
    return value.clone() if type(value) is torch.Tensor else value
