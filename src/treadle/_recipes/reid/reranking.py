"""Re-ranking by k-reciprocal neighbours (Zhong et al., 2017), with sparse matrices."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

_NEIGHBOURS, _AVERAGED, _ORIGINAL_SHARE = 20, 6, 0.3


def reranked(
    queries: Tensor, gallery: Tensor, similarities: Callable[[Tensor, Tensor], Iterator[np.ndarray]]
) -> Iterator[np.ndarray]:
    """For each query, 1 minus its new distance to every gallery item."""
    is_one_set = queries.shape == gallery.shape and torch.equal(queries, gallery)
    items = gallery if is_one_set else torch.cat([queries, gallery])
    count, first = len(items), len(items) - len(gallery)

    def distances(some: Tensor) -> Iterator[np.ndarray]:
        return ((1 - row) / max(1 - row.min(), 1e-12) for row in similarities(some, items))

    def closest(place: int, row: np.ndarray) -> np.ndarray:
        row[place] = -1  # itself first, even beside a copy
        return torch.from_numpy(row).topk(min(_NEIGHBOURS + 1, count), largest=False).indices.numpy().copy()

    def links(width: int) -> sparse.csr_array:
        own = nearest[:, :width]
        return sparse.csr_array((np.ones(own.size), own.ravel(), np.arange(count + 1) * own.shape[1]), (count, count))

    nearest = np.array([closest(place, row) for place, row in enumerate(distances(items))])
    wide, narrow = (own * own.T for own in (links(_NEIGHBOURS + 1), links(_NEIGHBOURS // 2 + 1)))
    overlap = (
        (wide @ narrow) * wide
    ).tocsr()  # a neighbour brings its own if over two thirds of them are there already
    overlap.data = (overlap.data > 2 / 3 * narrow.sum(1)[overlap.indices]).astype(float)
    overlap.eliminate_zeros()
    codes = (wide + overlap @ narrow).tocsr()
    for place, row in enumerate(distances(items)):
        span = slice(*codes.indptr[place : place + 2])
        weights = np.exp(-row[codes.indices[span]])
        codes.data[span] = weights / weights.sum()
    codes = (links(_AVERAGED) @ codes / min(_AVERAGED, count)).tocsr()
    by_column = codes.tocsc()
    for place, row in enumerate(distances(queries)):
        span = slice(*codes.indptr[place : place + 2])
        others = by_column[:, codes.indices[span]]
        shared = np.bincount(
            others.indices, np.minimum(others.data, codes.data[span].repeat(np.diff(others.indptr))), count
        )
        yield (1 - (1 - _ORIGINAL_SHARE) * (1 - shared / (2 - shared)) - _ORIGINAL_SHARE * row)[first:]
