"""Seeding the random generators that a data set, a transform, a collate function or a sampler holds."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from treadle import _seeding
from treadle._data.changes.reach import GENERATORS, Slot, walk

_TWISTER_WORDS = 624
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


def seeds_of(held: Mapping[str, Any]) -> dict[str, str]:
    """By path, a digest of each generator that was given a seed. The state of any other differs in each process."""
    return {name: _digest(generator) for name, generator in held.items() if _was_seeded(generator)}


def labels_of(held: Mapping[str, Any], seeds: Mapping[str, str]) -> dict[str, _seeding.Key]:
    """By path, what each adds to a sample's key. Twins, such as an image's and its mask's, go on drawing alike."""
    first_by_state: dict[str, str] = {}
    firsts = {name: first_by_state.setdefault(_digest(generator), name) for name, generator in held.items()}
    return {name: (first, seeds[first]) if first in seeds else (first,) for name, first in firsts.items()}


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


def _digest(generator: Any) -> str:
    state = get_state(generator)
    text = repr(state.tolist() if isinstance(state, torch.Tensor) else _listed(state))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _listed(state: Any) -> Any:
    """Without arrays, whose `repr` is slow and leaves numbers out."""
    if isinstance(state, dict):
        return [_listed(part) for part in state.values()]
    if isinstance(state, tuple):
        return [_listed(part) if isinstance(part, np.ndarray) else part for part in state]
    return state.tolist() if isinstance(state, np.ndarray) else state


def _was_seeded(generator: Any) -> bool:
    """A Mersenne Twister that has been drawn from no longer tells, and counts as seeded."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed() < 2**32
    if isinstance(generator, np.random.Generator):  # without a seed it takes 128 bits from the system
        entropy = getattr(generator.bit_generator.seed_seq, "entropy", 0)
        return not isinstance(entropy, int) or entropy < 2**64
    if isinstance(generator, np.random.RandomState):  # without a seed it starts like this
        state: Any = generator.get_state(legacy=False)["state"]
        return state.get("pos") != _TWISTER_WORDS - 1 or state["key"][0] != 2**31
    words = generator.getstate()[1]
    return words[0] != 2**31 or random.Random(_short_seed(words)).getstate()[1] == words


def _short_seed(words: Sequence[int]) -> int:
    """The seed of a new `random.Random`, if it was below 2**32. This undoes the two rounds of `init_by_array`."""

    def mixed(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & 0xFFFFFFFF

    third, fourth = ((words[at] + at) & 0xFFFFFFFF ^ mixed(words[at - 1], 1566083941) for at in (3, 4))
    start: Any = np.random.RandomState(19650218).get_state()[1]  # type: ignore[index]
    return (fourth - (int(start[4]) ^ mixed(third, 1664525))) & 0xFFFFFFFF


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
