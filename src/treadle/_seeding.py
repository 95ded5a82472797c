"""Randomness as a function of the run's seed and a position.

Changing `derive`, `reseed` or `permutation` changes every run, so golden values in the tests pin them.
"""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

Key = tuple[int | str, ...]
"""The run's seed, a purpose such as "sample", and a position."""

_SCHEME = b"treadle-1"
_GOLDEN, _MIXES = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_IN_CACHE = 2**15

current_sample: ContextVar[Key | None] = ContextVar("current_sample", default=None)
_script_seed: int | None = None
_sample_generator: tuple[Key, np.random.Generator] | None = None


def derive(key: Key) -> tuple[int, ...]:
    """Four independent 64-bit seeds. Given one integer, torch and NumPy would draw the same stream."""
    return struct.unpack("<4Q", hashlib.blake2b(repr(key).encode(), digest_size=32, person=_SCHEME).digest())


def reseed(key: Key, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and `random`, and that of `device`."""
    for_torch, for_numpy, for_random, _ = derive(key)
    torch.default_generator.manual_seed(for_torch)  # `torch.manual_seed` is over 100 times slower
    np.random.seed(for_numpy & 0xFFFFFFFF)
    random.seed(for_random)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(for_torch)
    elif device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(for_torch)


def seed(value: int = 0) -> None:
    """Seed torch, NumPy and `random`. Call it before making the model or splitting the data.

    A `Trainer` that is given no `seed=` takes this one.
    """
    global _script_seed
    _script_seed = int(value)
    key = (_script_seed, "script")
    torch.manual_seed(derive(key)[0])
    reseed(key)


def script_seed() -> int | None:
    """The value of the latest `treadle.seed`, if there was one."""
    return _script_seed


def rng() -> np.random.Generator:
    """The generator of the sample being loaded, for use in `__getitem__` in place of one that the data set holds.

    Anywhere else it is a new generator, seeded from NumPy's global one.
    """
    global _sample_generator
    key = current_sample.get()
    if key is None:
        return np.random.default_rng(np.random.randint(2**31, size=4))
    if _sample_generator is None or _sample_generator[0] is not key:
        _sample_generator = key, np.random.default_rng(derive(key)[3])
    return _sample_generator[1]


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Leave the global generators as they were found."""
    module = torch.get_device_module(device) if device is not None and device.type != "cpu" else None
    on_device = module.get_rng_state(device) if module else None
    in_torch, in_numpy, in_random = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(in_torch)
        np.random.set_state(in_numpy)
        random.setstate(in_random)
        if module:
            module.set_rng_state(on_device, device)


def permutation(size: int, key: Key) -> np.ndarray:
    """A shuffle of `range(size)` that depends on no library's generator, and so on no library's version."""
    # The indices in the order of their SplitMix64 hashes. That is a bijection, so the hashes can be sorted by
    # themselves, which is several times faster than an `argsort`, and then undone.
    x, start = np.arange(size, dtype=np.uint64), np.uint64(derive(key)[3])
    pieces = [x[first : first + _IN_CACHE] for first in range(0, size, _IN_CACHE)]
    for piece in pieces:
        piece *= np.uint64(_GOLDEN)
        piece += start
        for shift, factor in _MIXES:
            piece ^= piece >> np.uint64(shift)
            piece *= np.uint64(factor)
    x.sort()
    for piece in pieces:
        for shift, factor in reversed(_MIXES):
            piece *= np.uint64(pow(factor, -1, 2**64))
            piece ^= (piece >> np.uint64(shift)) ^ (piece >> np.uint64(2 * shift))
        piece -= start
        piece *= np.uint64(pow(_GOLDEN, -1, 2**64))
    return x.view(np.int64)
