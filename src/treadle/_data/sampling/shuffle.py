"""The batches of `shuffle=True` and `shuffle=False`, each computed when it is asked for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from treadle import _seeding

LARGEST_LISTED = 2**27
"""A shuffle of more samples is never held in memory: a list of them would take over a gigabyte."""

_ROUNDS = 6


class PlainBatches(Sequence[list[int]]):
    """`range(size)`, shuffled if there is a key, and cut into batches."""

    def __init__(self, size: int, key: _seeding.Key | None, width: int, drop_last: bool) -> None:
        self.size = size
        self._width = width
        self._starts = range(0, size - (width - 1 if drop_last else 0), width)
        self._listed = _seeding.permutation(size, key) if key and size <= LARGEST_LISTED else None
        self._index_at: Callable[[np.ndarray], np.ndarray] | None = None
        if key and self._listed is None:
            round_keys = [np.uint64(_seeding.derive((*key, number))[0]) for number in range(_ROUNDS)]
            self._index_at = partial(shuffled_indices, size=size, round_keys=round_keys)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: Any) -> Any:
        start = self._starts[number]
        if self._listed is not None:
            return self._listed[start : start + self._width].tolist()
        stop = min(start + self._width, self.size)
        if self._index_at:
            return self._index_at(np.arange(start, stop, dtype=np.uint64)).tolist()
        return list(range(start, stop))


def shuffled_indices(places: np.ndarray, size: int, round_keys: Sequence[np.uint64]) -> np.ndarray:
    """The indices at some places of a shuffle of `range(size)`.

    A Feistel network shuffles the numbers of an even count of bits. Applying it again to those that land past the end,
    until they do not, gives a shuffle of the smaller range.
    """
    half_bits = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    indices = places.copy()
    unsettled = np.arange(len(indices))
    while len(unsettled):
        left = indices[unsettled] >> half_bits
        right = indices[unsettled] & mask
        for round_key in round_keys:
            mixed = (right + round_key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        indices[unsettled] = (left << half_bits) | right
        unsettled = unsettled[indices[unsettled] >= size]
    return indices
