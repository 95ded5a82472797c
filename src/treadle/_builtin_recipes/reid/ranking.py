"""Retrieval metrics: mean average precision (mAP), rank-k accuracy (CMC) and mean inverse negative penalty (mINP).

No gallery is sorted whole, and no matrix of all queries against it is kept.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import metrics

from .dataset import CAMERA, IDENTITY, ROLE
from .sighting import GALLERY, QUERY

METRIC_NAMES = ("map", "rank1", "rank5", "rank10", "minp")

_SIMILARITIES_AT_ONCE = 2**24


def cosine_similarities(queries: Tensor, gallery: Tensor) -> Iterator[np.ndarray]:
    """Yield each query's cosine similarity to every gallery image."""
    inverse_norms = 1 / gallery.norm(dim=1).clamp(min=1e-12)
    chunk_size = max(1, _SIMILARITIES_AT_ONCE // max(len(gallery), 1))
    for chunk in queries.split(chunk_size):
        yield from (torch.nn.functional.normalize(chunk) @ gallery.T).mul_(inverse_norms).numpy()


def gallery_similarities(queries: Tensor, gallery: Tensor, *, rerank: bool) -> Iterator[np.ndarray]:
    """Yield each query's similarity to every gallery image: the cosine, or that after k-reciprocal re-ranking."""
    if not rerank or not len(queries) or not len(gallery):
        return cosine_similarities(queries, gallery)
    from .reranking import reranked_similarities

    return reranked_similarities(queries, gallery, cosine_similarities)


class Retrieval(metrics.Collected):
    """`retrieval_scores` as a metric, whose outputs are embeddings and whose targets are tags.

    Args:
        rerank: Whether to score after k-reciprocal re-ranking.
    """

    def __init__(self, *, rerank: bool) -> None:
        super().__init__(self._scores, higher_is_better=True)
        self._rerank = rerank
        self._ranked: np.ndarray | None = None
        """The last result of `_per_image_scores`, until more rows arrive."""

    def update(self, output: Tensor, target: Tensor) -> None:
        self._ranked = None
        super().update(output, target)

    def merge(self, state: Mapping[str, Any]) -> None:
        self._ranked = None
        super().merge(state)

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], dict[str, np.ndarray]]]:
        """Return which images count, and a function from their bootstrap weights to the scores.

        The queries are weighted, and the gallery stays, so the ranking that gave the scores serves again.
        """
        per_image = self._ranked
        if per_image is None:
            per_image = self.score_images(*self.rows())
        is_query = ~np.isnan(per_image[:, 0])

        def weighted_scores(weights: np.ndarray) -> dict[str, np.ndarray]:
            query_weights = weights[:, is_query]  # (resamples, queries)
            means = query_weights @ per_image[is_query] / query_weights.sum(1, keepdims=True)
            return {name: means[:, [column]] for column, name in enumerate(METRIC_NAMES)}

        return is_query[:, None], weighted_scores

    def score_images(self, embeddings: Tensor, tags: Tensor) -> np.ndarray:
        """Return an array of (images, metrics). A row is NaN unless its image is a query with a match to find."""
        return _per_image_scores(embeddings, tags, rerank=self._rerank)

    def _scores(self, embeddings: Tensor, tags: Tensor) -> dict[str, float]:
        self._ranked = self.score_images(embeddings, tags)
        return _mean_scores(self._ranked, embeddings)


def retrieval_scores(embeddings: Tensor, tags: Tensor, *, rerank: bool = False) -> dict[str, float]:
    """Return the scores of `METRIC_NAMES`, and under `queries` how many queries have a match to find.

    Args:
        embeddings: (images, features).
        tags: (images, 3): each image's identity, camera and role.
        rerank: Whether to score after k-reciprocal re-ranking.
    """
    return _mean_scores(_per_image_scores(embeddings, tags, rerank=rerank), embeddings)


def count_matchable_queries(tags: Tensor) -> float:
    """Return how many queries have a match to find: a gallery image of their identity, on another camera."""
    return retrieval_scores(torch.ones(len(tags), 1), tags)["queries"]


def _mean_scores(per_image: np.ndarray, embeddings: Tensor) -> dict[str, float]:
    per_query = per_image[~np.isnan(per_image[:, 0])]
    is_defined = len(per_query) > 0 and math.isfinite(embeddings.sum())
    means = per_query.mean(0).tolist() if is_defined else [math.nan] * len(METRIC_NAMES)
    return dict(zip(METRIC_NAMES, means, strict=True)) | {"queries": len(per_query)}


def _per_image_scores(embeddings: Tensor, tags: Tensor, *, rerank: bool) -> np.ndarray:
    """Return an array of (images, metrics). A row is NaN unless its image is a query with a match to find."""
    queries, query_tags = _select_role(embeddings, tags, QUERY)
    gallery, gallery_tags = _select_role(embeddings, tags, GALLERY)
    gallery_by_identity = defaultdict(list)
    for index, identity in enumerate(gallery_tags[:, IDENTITY].tolist()):
        gallery_by_identity[identity].append(index)

    scores = np.full((len(tags), len(METRIC_NAMES)), math.nan)
    query_indices = np.flatnonzero(tags[:, ROLE].numpy() & QUERY).tolist()
    rows = gallery_similarities(queries, gallery, rerank=rerank)
    for index, (identity, camera, _), similarities in zip(query_indices, query_tags.tolist(), rows, strict=True):
        positives = np.array(gallery_by_identity[identity], int)
        is_same_camera = gallery_tags[positives, CAMERA] == camera
        if is_same_camera.all():
            continue
        similarities[positives[is_same_camera]] = -np.inf  # these count neither as right nor as wrong
        ranks = _ranks(similarities, positives[~is_same_camera])
        precisions = np.arange(1, len(ranks) + 1) / ranks
        scores[index] = precisions.mean(), ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, precisions[-1]
    return scores


def _select_role(embeddings: Tensor, tags: Tensor, role: int) -> tuple[Tensor, np.ndarray]:
    """Return the embeddings and the tags of the queries, or of the gallery."""
    indices = (tags[:, ROLE] & role).nonzero()[:, 0]
    is_contiguous = len(indices) > 0 and indices[-1] - indices[0] == len(indices) - 1  # then no copy is needed
    selection = slice(int(indices[0]), int(indices[-1]) + 1) if is_contiguous else indices
    return embeddings[selection], tags[selection].numpy()


def _ranks(similarities: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Return the positives' ranks from 1, in rising order. Of tied images the earlier in the gallery comes first."""
    values = similarities[positives]
    candidates = np.sort(similarities[similarities >= values.min()])  # no other image can outrank a positive
    num_above = len(candidates) - np.searchsorted(candidates, values, "right")
    num_at_least = len(candidates) - np.searchsorted(candidates, values, "left")
    for tied in np.flatnonzero(num_at_least - num_above > 1):
        num_above[tied] += np.count_nonzero(similarities[: positives[tied]] == values[tied])
    return np.sort(num_above) + 1
