"""Which samples make up each batch of an epoch."""

import copy
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from treadle import _codec, _seeding
from treadle.errors import DataError, SettingError

_STATELESS = (BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)


class Order:
    """A plain shuffle is computed. Any other sampler is drawn once per epoch, with every generator in reach seeded.

    A sampler of the user's may carry state from epoch to epoch, so a resume draws its earlier epochs again. That
    loads no sample.
    """

    def __init__(self, loader: DataLoader, seed: int, *, training: bool) -> None:
        self._loader = loader
        self._sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._chain = list(_chain(self._sampler))
        self._seed, self._training = seed, training
        self._drawn: dict[int, Sequence[Any]] = {}
        self._next = 0
        self._check()
        stock = type(loader.batch_sampler) is BatchSampler
        self.batch_size = getattr(self._sampler, "batch_size", None) if stock else None
        inner = self._chain[1] if stock else self._sampler
        self._shuffles = type(inner) is RandomSampler and not inner.replacement and len(inner) == len(inner.data_source)
        self._is_plain = self._shuffles or type(inner) is SequentialSampler
        self._is_stateless = all(type(sampler) in _STATELESS for sampler in self._chain)

    def epoch(self, epoch: int) -> Sequence[Sequence[Any]]:
        """The indices of each batch."""
        if epoch not in self._drawn:
            for earlier in () if self._is_stateless else range(self._next, epoch):
                self._draw(earlier)
            self._drawn[epoch] = self._draw(epoch)
            self._next = epoch + 1
        return self._drawn[epoch]

    def place_of(self, count: int) -> tuple[int, int]:
        """The epoch and the number of the batch that comes after so many."""
        if self._is_stateless:
            return divmod(count, len(self.epoch(0)))
        epoch = 0
        while count >= len(self.epoch(epoch)):
            count, epoch = count - len(self.epoch(epoch)), epoch + 1
            self.forget_before(epoch)
        return epoch, count

    def forget_before(self, epoch: int) -> None:
        self._drawn = {number: batches for number, batches in self._drawn.items() if number >= epoch}

    def describe(self) -> str:
        if self._is_plain:
            name = "shuffled" if self._shuffles else "in order"
            if generator := self._generator_seed():
                name += f" by a generator seeded {generator[0]}"
            return name + (", drop_last" if getattr(self._sampler, "drop_last", False) else "")
        first = [[i.tolist() if hasattr(i, "tolist") else i for i in batch] for batch in self.epoch(0)]
        return f"first epoch {_codec.digest(repr(first))}"

    def _draw(self, epoch: int) -> Sequence[Any]:
        key: _seeding.Key = (self._seed, "order", epoch, *self._generator_seed())
        if self._is_plain:
            size = len(self._chain[-1])
            indices = _seeding.permutation(size, key) if self._shuffles and self._training else np.arange(size)
            batches: Sequence[Any] = _Runs(indices, self.batch_size or 1, getattr(self._sampler, "drop_last", False))
        else:
            batches = self._sample(epoch, key)
        if not len(batches):
            hint = " With drop_last=True it needs one whole batch." if self._loader.drop_last else ""
            raise DataError(f"The DataLoader gives no batches.{hint}")
        return batches

    def _sample(self, epoch: int, key: _seeding.Key) -> list[list[Any]]:
        held = [value for sampler in self._chain for value in getattr(sampler, "__dict__", {}).values()]
        states = [(value, value.get_state()) for value in held if isinstance(value, torch.Generator)]
        with _seeding.preserved():
            _seeding.reseed(key)
            for number, value in enumerate(held):
                _seed_if_generator(value, (*key, number))
            for sampler in self._chain:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            ready_made = self._loader.batch_sampler is None
            batches = self._listed([item] if ready_made else list(item) for item in self._sampler)
        for generator, state in states:  # their own seeds are part of the key
            generator.set_state(state)
        return [batch for batch in batches if batch]

    def _listed(self, batches: Iterator[list[Any]]) -> list[list[Any]]:
        try:
            len(self._sampler)
            room = math.inf
        except TypeError:
            room = max(1_000_000, 10 * getattr(self._loader.dataset, "__len__", int)())
        listed = []
        for batch in batches:
            listed.append(batch)
            if (room := room - len(batch) - 1) < 0:
                raise SettingError("The sampler seems endless. Have it end after one epoch, and use fit(steps=...).")
        return listed

    def _generator_seed(self) -> tuple[int, ...]:
        generators = [getattr(sampler, "generator", None) for sampler in self._chain]
        return tuple(each.initial_seed() for each in generators if isinstance(each, torch.Generator))

    def _check(self) -> None:
        if any(isinstance(sampler, DistributedSampler) for sampler in self._chain):
            raise SettingError(
                "Treadle deals each batch to the processes itself, so a DistributedSampler would drop samples. Change\n"
                "    DataLoader(data, batch_size_per_process, sampler=DistributedSampler(data))\n"
                "to  DataLoader(data, batch_size_of_the_whole_job, shuffle=True)"
            )
        if self._training:
            return
        refuse_drop_last(getattr(self._sampler, "drop_last", False))
        if any(getattr(sampler, "replacement", False) is True for sampler in self._chain):
            raise SettingError(
                "A sampler that draws with replacement would count some samples twice in an evaluation or a "
                "prediction, and others never. Use a DataLoader without it."
            )


def untouched(loader: Any) -> Any:
    """The loader with copies of the user's own samplers, which may count the epochs that are drawn from them."""
    if not isinstance(loader, DataLoader):
        return loader
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    chain = list(_chain(getattr(loader, name)))
    if all(type(sampler) in _STATELESS for sampler in chain):
        return loader
    try:
        copies = [copy.copy(sampler) for sampler in chain]
        for own, inner in zip(copies, [*copies[1:], None], strict=True):
            held = getattr(own, "__dict__", {})
            held |= {key: value.copy() for key, value in held.items() if isinstance(value, (list, dict, np.ndarray))}
            held |= {} if inner is None else {"sampler": inner}
    except Exception:  # such as a generator, which cannot be copied
        return loader
    twin = copy.copy(loader)
    vars(twin)[name] = copies[0]
    return twin


def refuse_drop_last(drops: bool) -> None:
    if drops:
        raise SettingError("drop_last=True would leave samples out of an evaluation or a prediction. Remove it.")


class _Runs(Sequence[list[int]]):
    """An array of indices cut into batches, each made only when it is asked for."""

    def __init__(self, indices: np.ndarray, width: int, drop_last: bool) -> None:
        self._indices, self._width = indices, width
        self._starts = range(0, len(indices) - (width - 1 if drop_last else 0), width)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: Any) -> Any:
        start = self._starts[number]
        return self._indices[start : start + self._width].tolist()


def _chain(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _seed_if_generator(value: Any, key: _seeding.Key) -> None:
    seed = _seeding.derive(key)[0]
    if isinstance(value, torch.Generator):
        value.manual_seed(seed)
    elif isinstance(value, (random.Random, np.random.RandomState)):
        value.seed(seed & 0xFFFFFFFF)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = type(value.bit_generator)(seed).state
