"""The PK batch sampler: each batch has K images of each of P identities, so that the triplet loss finds pairs."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

import treadle


class IdentityBatches:
    """A batch sampler. Each epoch shuffles every identity's images into chunks, repeating some to fill the last.

    Args:
        identities: Each sample's identity.
        batch_size: The images in a batch. Batches are smaller if there are too few identities to fill them.
        per_identity: The images of each identity in a batch.
    """

    def __init__(self, identities: Sequence[Hashable], batch_size: int, per_identity: int) -> None:
        self._indices_by_identity: dict[Hashable, list[int]] = defaultdict(list)
        for index, identity in enumerate(identities):
            self._indices_by_identity[identity].append(index)
        self._per_identity = per_identity
        self._identities_per_batch = min(batch_size // per_identity, len(self._indices_by_identity))

    def __len__(self) -> int:
        num_chunks = sum(self._num_chunks(indices) for indices in self._indices_by_identity.values())
        return math.ceil(num_chunks / self._identities_per_batch)

    def __iter__(self) -> Iterator[list[int]]:
        rng = treadle.rng()
        indices_by_identity = list(self._indices_by_identity.values())
        remaining = [self._shuffled_chunks(indices, rng) for indices in indices_by_identity]
        for _ in range(len(self)):
            # Identities with more chunks left are likelier, so that all run out together.
            weights = np.array([len(chunks) for chunks in remaining]) ** 2 + 1e-6
            chosen = rng.choice(len(remaining), self._identities_per_batch, replace=False, p=weights / weights.sum())
            batch: list[int] = []
            for identity in chosen:
                chunks = remaining[identity] or self._shuffled_chunks(indices_by_identity[identity], rng)
                batch += chunks.pop()
            yield batch

    def _num_chunks(self, indices: Sequence[int]) -> int:
        return math.ceil(len(indices) / self._per_identity)

    def _shuffled_chunks(self, indices: Sequence[int], rng: np.random.Generator) -> list[list[int]]:
        return np.resize(rng.permutation(indices), (self._num_chunks(indices), self._per_identity)).tolist()
