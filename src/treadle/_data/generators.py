"""Seeding the random generators that a data set, a transform, a collate function or a sampler holds."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from treadle import _seeding
from treadle._data.reach import GENERATORS, Slot, walk

_GLOBAL_GENERATORS = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]


def find_generators(roots: Mapping[str, Any]) -> list[Slot]:
    """The slots that hold a generator, but for the global ones, which are seeded anyway."""
    return [slot for slot in walk(roots) if can_be_seeded(slot.value)]


def can_be_seeded(value: Any) -> bool:
    is_generator = isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
    return is_generator and not any(value is generator for generator in _GLOBAL_GENERATORS)


def held_in(slots: Sequence[Slot]) -> dict[str, Any]:
    """The generators that the slots hold now, each once, by its first path."""
    found: dict[int, tuple[str, Any]] = {}
    for slot in slots:
        try:
            generator = slot.get()
        except (LookupError, AttributeError):
            continue
        if can_be_seeded(generator):
            found.setdefault(id(generator), (slot.name, generator))
    return dict(found.values())


def seed_generator(generator: Any, key: _seeding.Key) -> None:
    seed = _seeding.derive(key)[0]
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, (random.Random, np.random.RandomState)):
        generator.seed(seed & 0xFFFFFFFF)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def with_global_ones(generators: Sequence[Any]) -> list[Any]:
    return [*_GLOBAL_GENERATORS, *generators]


@contextmanager
def preserved(generators: Sequence[Any]) -> Iterator[None]:
    """Leave the generators as they were found, since the rest of the program may draw from them too."""
    states = [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)
