"""Seeding the random number generators (RNG): all randomness is a function of the run's seed and a position.

Changing `derive_seeds`, `reseed` or `permutation` changes every run, so golden values in the tests pin them.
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
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # (shift, factor)
_CHUNK_SIZE = 2**15  # this many hashes fit the CPU's cache

current_sample: ContextVar[Key | None] = ContextVar("current_sample", default=None)
"""The key of the sample that is being loaded, if any."""
_script_seed: int | None = None
_sample_generator: tuple[Key, np.random.Generator] | None = None


def derive_seeds(key: Key) -> tuple[int, ...]:
    """Return four independent 64-bit seeds. Given one integer, torch and NumPy would draw the same stream."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=32, person=_SCHEME).digest()
    return struct.unpack("<4Q", digest)


def reseed(key: Key, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and `random`, and that of `device`."""
    torch_seed, numpy_seed, python_seed, _ = derive_seeds(key)
    torch.default_generator.manual_seed(torch_seed)  # `torch.manual_seed` is over 100 times slower
    np.random.seed(numpy_seed & 0xFFFFFFFF)
    random.seed(python_seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(torch_seed)
    elif device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(torch_seed)


def seed(value: int = 0) -> None:
    """Seed torch, NumPy and `random`. Call it before making the model or splitting the data.

    Args:
        value: the seed. A `Trainer` that is given no `seed=` takes this one.
    """
    global _script_seed
    _script_seed = int(value)
    key = (_script_seed, "script")
    torch.manual_seed(derive_seeds(key)[0])
    reseed(key)


def script_seed() -> int | None:
    """Return the value of the latest `treadle.seed`, if there was one."""
    return _script_seed


def rng() -> np.random.Generator:
    """Return the random generator of the sample that is being loaded.

    Use it in `__getitem__` in place of a generator that the data set holds. Anywhere else it returns a new generator,
    seeded from NumPy's global one.
    """
    global _sample_generator
    key = current_sample.get()
    if key is None:
        return np.random.default_rng(np.random.randint(2**31, size=4))
    if _sample_generator is None or _sample_generator[0] is not key:
        _sample_generator = key, np.random.default_rng(derive_seeds(key)[3])
    return _sample_generator[1]


@contextmanager
def preserving_rng(device: torch.device | None = None) -> Iterator[None]:
    """Restore the state of the global generators, and that of `device`, when the context ends."""
    backend = torch.get_device_module(device) if device is not None and device.type != "cpu" else None
    device_state = backend.get_rng_state(device) if backend else None
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        if backend:
            backend.set_rng_state(device_state, device)


def permutation(size: int, key: Key) -> np.ndarray:
    """Return a shuffle of `range(size)` that depends on no library's generator, and so on no library's version."""
    # The indices in the order of their SplitMix64 hashes. That is a bijection, so the hashes can be sorted by
    # themselves, which is several times faster than an `argsort`, and then undone.
    values = np.arange(size, dtype=np.uint64)
    offset = np.uint64(derive_seeds(key)[3])
    chunks = [values[start : start + _CHUNK_SIZE] for start in range(0, size, _CHUNK_SIZE)]  # views
    for chunk in chunks:
        chunk *= np.uint64(_SPLITMIX_INCREMENT)
        chunk += offset
        for shift, factor in _SPLITMIX_ROUNDS:
            chunk ^= chunk >> np.uint64(shift)
            chunk *= np.uint64(factor)
    values.sort()
    for chunk in chunks:
        for shift, factor in reversed(_SPLITMIX_ROUNDS):
            chunk *= np.uint64(pow(factor, -1, 2**64))
            chunk ^= (chunk >> np.uint64(shift)) ^ (chunk >> np.uint64(2 * shift))
        chunk -= offset
        chunk *= np.uint64(pow(_SPLITMIX_INCREMENT, -1, 2**64))
    return values.view(np.int64)
