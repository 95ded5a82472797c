"""Re-ranking by k-reciprocal neighbours (Zhong et al., 2017), with sparse matrices."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

_NUM_NEIGHBOURS = 20
"""The paper's k1."""
_NUM_AVERAGED = 6
"""The paper's k2: each image's encoding is averaged over this many nearest images."""
_ORIGINAL_WEIGHT = 0.3
"""The paper's lambda: the original distance's share in the new one. The rest is the Jaccard distance."""


def reranked_similarities(
    queries: Tensor, gallery: Tensor, similarities: Callable[[Tensor, Tensor], Iterator[np.ndarray]]
) -> Iterator[np.ndarray]:
    """Yield, for each query, 1 minus its re-ranked distance to every gallery image.

    Args:
        queries: (queries, features).
        gallery: (gallery images, features).
        similarities: Yields the original similarities of each of its first embeddings to all of its second.
    """
    is_one_set = queries.shape == gallery.shape and torch.equal(queries, gallery)
    all_embeddings = gallery if is_one_set else torch.cat([queries, gallery])
    num_images = len(all_embeddings)
    gallery_start = num_images - len(gallery)

    def distances_from(embeddings: Tensor) -> Iterator[np.ndarray]:
        """Yield each one's distance to all images, scaled so that the largest is 1."""
        for row in similarities(embeddings, all_embeddings):
            yield (1 - row) / max(1 - row.min(), 1e-12)

    nearest = _nearest_neighbours(distances_from(all_embeddings))

    # An image is encoded as weights over its reciprocal neighbours, which fall with their distance.
    encodings = _expanded_reciprocal_neighbours(nearest)
    for index, distances in enumerate(distances_from(all_embeddings)):
        span = _row_span(encodings, index)
        weights = np.exp(-distances[encodings.indices[span]])
        encodings.data[span] = weights / weights.sum()
    encodings = (_adjacency(nearest, _NUM_AVERAGED) @ encodings / min(_NUM_AVERAGED, num_images)).tocsr()

    encodings_by_column = encodings.tocsc()
    for index, distances in enumerate(distances_from(queries)):
        span = _row_span(encodings, index)
        columns = encodings_by_column[:, encodings.indices[span]]
        query_weights = encodings.data[span].repeat(np.diff(columns.indptr))
        intersection = np.bincount(columns.indices, np.minimum(columns.data, query_weights), num_images)
        jaccard_distances = 1 - intersection / (2 - intersection)  # each encoding sums to 1
        reranked = 1 - (1 - _ORIGINAL_WEIGHT) * jaccard_distances - _ORIGINAL_WEIGHT * distances
        yield reranked[gallery_start:]


def _nearest_neighbours(all_distances: Iterable[np.ndarray]) -> np.ndarray:
    """Return a row for each image: its own index, and then those of its nearest neighbours in order."""
    rows = []
    for index, distances in enumerate(all_distances):
        distances[index] = -1  # itself first, even beside a copy
        nearest = torch.from_numpy(distances).topk(min(_NUM_NEIGHBOURS + 1, len(distances)), largest=False)
        rows.append(nearest.indices.numpy().copy())
    return np.array(rows)


def _adjacency(nearest: np.ndarray, count: int) -> sparse.csr_array:
    """Return a matrix of (images, images), with a 1 for each of an image's `count` nearest, itself included."""
    neighbours = nearest[:, :count]
    num_images, row_length = neighbours.shape
    row_starts = np.arange(num_images + 1) * row_length
    return sparse.csr_array((np.ones(neighbours.size), neighbours.ravel(), row_starts), (num_images, num_images))


def _reciprocal_neighbours(nearest: np.ndarray, k: int) -> sparse.csr_array:
    """Return a matrix with a 1 where two images are each among the other's `k` nearest."""
    adjacency = _adjacency(nearest, k + 1)
    return adjacency * adjacency.T


def _expanded_reciprocal_neighbours(nearest: np.ndarray) -> sparse.csr_array:
    """Return a matrix that is non-zero for each image's reciprocal neighbours, and for those that they bring.

    A neighbour brings its own close neighbours if over two thirds of them are there already.
    """
    neighbours = _reciprocal_neighbours(nearest, _NUM_NEIGHBOURS)
    close_neighbours = _reciprocal_neighbours(nearest, _NUM_NEIGHBOURS // 2)
    overlap = ((neighbours @ close_neighbours) * neighbours).tocsr()
    overlap.data = (overlap.data > 2 / 3 * close_neighbours.sum(1)[overlap.indices]).astype(float)
    overlap.eliminate_zeros()
    return (neighbours + overlap @ close_neighbours).tocsr()


def _row_span(matrix: sparse.csr_array, row: int) -> slice:
    """Return where a row's entries lie in the matrix's `data` and `indices`."""
    return slice(matrix.indptr[row], matrix.indptr[row + 1])
