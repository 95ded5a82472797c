"""Retrieval scores. No gallery is sorted whole, and no matrix of all queries against it is kept."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import metrics
from treadle._recipes.reid.listing import GALLERY, QUERY

NAMES = ("map", "rank1", "rank5", "rank10", "minp")

_AT_ONCE = 2**24


def similarities(queries: Tensor, gallery: Tensor) -> Iterator[np.ndarray]:
    """Each query's cosine to every gallery item."""
    scale = 1 / gallery.norm(dim=1).clamp(min=1e-12)
    for chunk in queries.split(max(1, _AT_ONCE // max(len(gallery), 1))):
        yield from (torch.nn.functional.normalize(chunk) @ gallery.T).mul_(scale).numpy()


def closeness(queries: Tensor, gallery: Tensor, *, rerank: bool) -> Iterator[np.ndarray]:
    if not rerank or not len(queries) or not len(gallery):
        return similarities(queries, gallery)
    from treadle._recipes.reid.reranking import reranked

    return reranked(queries, gallery, similarities)


class Retrieval(metrics.Collected):
    def __init__(self, *, rerank: bool) -> None:
        super().__init__(self._scores, higher_is_better=True)
        self._rerank = rerank
        self._ranked: np.ndarray | None = None

    def update(self, output: Any, target: Any) -> None:
        self._ranked = None
        super().update(output, target)

    def merge(self, state: Mapping[str, Any]) -> None:
        self._ranked = None
        super().merge(state)

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], dict[str, np.ndarray]]]:
        """The queries are weighted, and the gallery stays, so the ranking that gave the scores serves again."""
        rows = _by_query(*self.rows(), rerank=self._rerank) if self._ranked is None else self._ranked
        is_query = ~np.isnan(rows[:, 0])

        def scores(weights: np.ndarray) -> dict[str, np.ndarray]:
            of_queries = weights[:, is_query]
            means = of_queries @ rows[is_query] / of_queries.sum(1, keepdims=True)
            return {name: means[:, [column]] for column, name in enumerate(NAMES)}

        return is_query[:, None], scores

    def _scores(self, embeddings: Tensor, tags: Tensor) -> dict[str, float]:
        self._ranked = _by_query(embeddings, tags, rerank=self._rerank)
        return _means(self._ranked, embeddings)


def retrieval_scores(embeddings: Tensor, tags: Tensor, *, rerank: bool = False) -> dict[str, float]:
    """`tags` has each image's identity, camera and role. `queries` counts those that have a match to find."""
    return _means(_by_query(embeddings, tags, rerank=rerank), embeddings)


def _means(rows: np.ndarray, embeddings: Tensor) -> dict[str, float]:
    rows = rows[~np.isnan(rows[:, 0])]
    is_defined = len(rows) and math.isfinite(embeddings.sum())
    means = rows.mean(0).tolist() if is_defined else [math.nan] * len(NAMES)
    return dict(zip(NAMES, means, strict=True)) | {"queries": len(rows)}


def _by_query(embeddings: Tensor, tags: Tensor, *, rerank: bool) -> np.ndarray:
    """Each image's scores, which are NaN unless it is a query with a match to find."""
    (queries, asked), (gallery, held) = (_in_role(embeddings, tags, role) for role in (QUERY, GALLERY))
    places = defaultdict(list)
    for place, identity in enumerate(held[:, 0].tolist()):
        places[identity].append(place)
    rows = np.full((len(tags), len(NAMES)), math.nan)
    numbers = np.flatnonzero(tags[:, 2].numpy() & QUERY)
    by_query = closeness(queries, gallery, rerank=rerank)
    for number, (identity, camera, _), row in zip(numbers, asked.tolist(), by_query, strict=True):
        own = np.array(places[identity], int)
        is_dropped = held[own, 1] == camera
        if not is_dropped.all():
            row[own[is_dropped]] = -np.inf
            ranks = _ranks(row, own[~is_dropped])
            precision = np.arange(1, len(ranks) + 1) / ranks
            rows[number] = precision.mean(), ranks[0] <= 1, ranks[0] <= 5, ranks[0] <= 10, precision[-1]
    return rows


def _in_role(embeddings: Tensor, tags: Tensor, role: int) -> tuple[Tensor, np.ndarray]:
    places = (tags[:, 2] & role).nonzero()[:, 0]
    is_run = len(places) and places[-1] - places[0] == len(places) - 1  # then no copy is needed
    chosen = slice(int(places[0]), int(places[-1]) + 1) if is_run else places
    return embeddings[chosen], tags[chosen].numpy()


def _ranks(row: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """The matches' ranks from 1, in order. Of tied items the earlier in the gallery comes first."""
    values = row[matches]
    rivals = np.sort(row[row >= values.min()])
    above, at_least = (len(rivals) - np.searchsorted(rivals, values, side) for side in ("right", "left"))  # type: ignore[call-overload]
    for tied in np.flatnonzero(at_least - above > 1):
        above[tied] += np.count_nonzero(row[: matches[tied]] == values[tied])
    return np.sort(above) + 1
