"""The batches of `shuffle=True` and `shuffle=False`, each computed when it is asked for."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from treadle import _seeding

MAX_SHUFFLE_IN_MEMORY = 2**27
"""A shuffle of more samples is never held in memory: a list of them would take over a gigabyte."""

_FEISTEL_ROUNDS = 6


class ComputedBatches(Sequence[list[int]]):
    """The batches of an epoch: `range(dataset_size)`, shuffled if there is a key, and cut up."""

    def __init__(self, dataset_size: int, key: _seeding.Key | None, batch_size: int, drop_last: bool) -> None:
        self.dataset_size = dataset_size
        self._batch_size = batch_size
        self._starts = range(0, dataset_size - (batch_size - 1 if drop_last else 0), batch_size)
        self._permutation = (
            _seeding.permutation(dataset_size, key) if key and dataset_size <= MAX_SHUFFLE_IN_MEMORY else None
        )
        self._indices_at: Callable[[np.ndarray], np.ndarray] | None = None
        if key and self._permutation is None:
            round_keys = [
                np.uint64(_seeding.derive_seeds((*key, round_number))[0]) for round_number in range(_FEISTEL_ROUNDS)
            ]
            self._indices_at = partial(shuffled_indices, dataset_size=dataset_size, round_keys=round_keys)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, batch_number: int) -> list[int]:  # type: ignore[override]
        start = self._starts[batch_number]
        if self._permutation is not None:
            return self._permutation[start : start + self._batch_size].tolist()
        stop = min(start + self._batch_size, self.dataset_size)
        if self._indices_at:
            return self._indices_at(np.arange(start, stop, dtype=np.uint64)).tolist()
        return list(range(start, stop))


def shuffled_indices(positions: np.ndarray, dataset_size: int, round_keys: Sequence[np.uint64]) -> np.ndarray:
    """Return the indices at some positions of a shuffle of `range(dataset_size)`.

    A Feistel network shuffles the numbers of an even count of bits. Applying it again to those that land past the end,
    until they do not, gives a shuffle of the smaller range.
    """
    half_bits = np.uint64(((dataset_size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    indices = positions.copy()
    pending = np.arange(len(indices))
    while len(pending):
        high_half = indices[pending] >> half_bits
        low_half = indices[pending] & mask
        for round_key in round_keys:
            mixed = (low_half + round_key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            high_half, low_half = low_half, high_half ^ ((mixed >> np.uint64(32)) & mask)
        indices[pending] = (high_half << half_bits) | low_half
        pending = pending[indices[pending] >= dataset_size]
    return indices
