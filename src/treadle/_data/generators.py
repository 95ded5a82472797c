"""Seeding the random generators that a dataset, a transform, a collate function or a sampler holds."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from treadle import _seeding
from treadle._data.changes.slots import GENERATOR_TYPES, Slot, walk_slots

RandomGenerator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator

_MERSENNE_TWISTER_WORDS = 624
_GLOBAL_GENERATORS = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]


def find_generator_slots(roots: Mapping[str, Any]) -> list[Slot]:
    """Return the slots that hold a generator. The global generators are left out, since they are seeded anyway."""
    return [slot for slot in walk_slots(roots) if can_be_seeded(slot.value)]


def can_be_seeded(value: object) -> bool:
    """Return whether a value is a random generator that takes a seed, and is not a global one."""
    is_generator = isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
    return is_generator and not any(value is generator for generator in _GLOBAL_GENERATORS)


def generators_by_path(slots: Sequence[Slot]) -> dict[str, RandomGenerator]:
    """Return the generators that the slots hold now, each once, under its first path."""
    by_id: dict[int, tuple[str, RandomGenerator]] = {}
    for slot in slots:
        try:
            generator = slot.get()
        except (LookupError, AttributeError):
            continue
        if can_be_seeded(generator):
            by_id.setdefault(id(generator), (slot.name, generator))
    return dict(by_id.values())


def seed_digests(generators: Mapping[str, RandomGenerator]) -> dict[str, str]:
    """Return, by path, a digest of each generator that was given a seed. Any other differs in each process."""
    return {path: _state_digest(generator) for path, generator in generators.items() if _was_seeded(generator)}


def seed_labels(generators: Mapping[str, RandomGenerator], digests: Mapping[str, str]) -> dict[str, _seeding.Key]:
    """Return, by path, what each generator adds to a sample's seed key. `digests` are from `seed_digests`.

    Generators in the same state, such as an image's and its mask's, get the same label and go on drawing alike.
    """
    first_path_by_state: dict[str, str] = {}
    labels: dict[str, _seeding.Key] = {}
    for path, generator in generators.items():
        first_path = first_path_by_state.setdefault(_state_digest(generator), path)
        labels[path] = (first_path, digests[first_path]) if first_path in digests else (first_path,)
    return labels


def seed_generator(generator: RandomGenerator, key: _seeding.Key) -> None:
    seed = _seeding.derive_seeds(key)[0]
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, (random.Random, np.random.RandomState)):
        generator.seed(seed & 0xFFFFFFFF)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def get_state(generator: RandomGenerator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: RandomGenerator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _state_digest(generator: RandomGenerator) -> str:
    state = get_state(generator)
    text = repr(state.tolist() if isinstance(state, torch.Tensor) else _arrays_to_lists(state))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _arrays_to_lists(state: Any) -> Any:
    """Return the state without arrays, whose `repr` is slow and leaves numbers out."""
    if isinstance(state, dict):
        return [_arrays_to_lists(part) for part in state.values()]
    if isinstance(state, tuple):
        return [_arrays_to_lists(part) if isinstance(part, np.ndarray) else part for part in state]
    return state.tolist() if isinstance(state, np.ndarray) else state


def _was_seeded(generator: RandomGenerator) -> bool:
    """Return whether the user gave a seed. A Mersenne Twister that was drawn from cannot tell, and counts as seeded."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed() < 2**32
    if isinstance(generator, np.random.Generator):  # without a seed it takes 128 bits from the system
        entropy = getattr(generator.bit_generator.seed_seq, "entropy", 0)
        return not isinstance(entropy, int) or entropy < 2**64
    if isinstance(generator, np.random.RandomState):  # without a seed it starts like this
        state: Any = generator.get_state(legacy=False)["state"]
        return state.get("pos") != _MERSENNE_TWISTER_WORDS - 1 or state["key"][0] != 2**31
    words = generator.getstate()[1]
    return words[0] != 2**31 or random.Random(_recover_seed(words)).getstate()[1] == words


def _recover_seed(words: Sequence[int]) -> int:
    """Return the seed of a new `random.Random`, if it was below 2**32, by undoing the two rounds of `init_by_array`."""

    def mix(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & 0xFFFFFFFF

    def before_second_round(index: int) -> int:
        return (words[index] + index) & 0xFFFFFFFF ^ mix(words[index - 1], 1566083941)

    initial_words: Any = np.random.RandomState(19650218).get_state()[1]  # type: ignore[index]
    return (before_second_round(4) - (int(initial_words[4]) ^ mix(before_second_round(3), 1664525))) & 0xFFFFFFFF


def with_global_generators(generators: Sequence[RandomGenerator]) -> list[RandomGenerator]:
    return [*_GLOBAL_GENERATORS, *generators]


@contextmanager
def preserved(generators: Sequence[RandomGenerator]) -> Iterator[None]:
    """Restore the generators' states on exit, since the rest of the program may draw from them too."""
    states = [get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)
