"""`reid` in a cross-validation. Two models' embeddings do not compare, so a query is ranked within its own fold."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from treadle.recipes import CrossValidating, Ensemble, Forward

from . import ranking
from .dataset import CAMERA, IDENTITY, ROLE, Sightings
from .settings import ReidSettings
from .sighting import GALLERY, QUERY


class ReidFolds(CrossValidating):
    """The part of `Reid` that `folds` uses."""

    settings: ReidSettings
    prediction_forward: Callable[..., Any]

    def ensemble(self, models: Sequence[nn.Module]) -> nn.Module:
        return Ensemble(models, _side_by_side)

    def pooled_metrics(self, folds: Sequence[Self]) -> dict[str, ranking.Retrieval]:
        return {"": _RetrievalWithinFolds(rerank=self.settings.rerank)}

    def pooled_target(self, target: Tensor, fold: int) -> Tensor:
        """Return the tags with one more column, the fold."""
        return torch.cat([target, torch.full_like(target[:, :1], fold)], 1)

    def table_forward(self, dataset: Sightings) -> Forward:
        return self.prediction_forward(dataset)

    def table_columns(self, dataset: Sightings, rows: Tensor) -> dict[str, Sequence[object]]:
        """Return each image's identity. A query also has its best match, of those that count, and that one's."""
        tags = dataset.tags.numpy()
        queries = np.flatnonzero(tags[:, ROLE] & QUERY)
        gallery = np.flatnonzero(tags[:, ROLE] & GALLERY)
        identities: list[object] = [None] * len(dataset)
        names: list[object] = [None] * len(dataset)
        all_similarities = ranking.gallery_similarities(rows[queries], rows[gallery], rerank=self.settings.rerank)
        for query, similarities in zip(queries, all_similarities, strict=True):
            counts = (tags[gallery][:, [IDENTITY, CAMERA]] != tags[query, [IDENTITY, CAMERA]]).any(1)
            if counts.any():
                match = dataset.samples[gallery[np.where(counts, similarities, -np.inf).argmax()]]
                identities[query] = match.group
                names[query] = match.name
        return {"truth": [sample.group for sample in dataset.samples], "prediction": identities, "match": names}


class _RetrievalWithinFolds(ranking.Retrieval):
    """The mean over all queries, each against the gallery of its fold. The tags' last column is the fold."""

    def score_images(self, embeddings: Tensor, tags: Tensor) -> np.ndarray:
        scores = np.full((len(tags), len(ranking.METRIC_NAMES)), math.nan)
        for fold in tags[:, -1].unique():
            is_in_fold = tags[:, -1] == fold
            scores[is_in_fold.numpy()] = super().score_images(embeddings[is_in_fold], tags[is_in_fold, :-1])
        return scores


def _side_by_side(outputs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Join the models' vectors. The cosine of two joined embeddings is the mean of the models' cosines."""
    pooled = torch.cat([features for features, _ in outputs], 1)
    return pooled, torch.cat([normalize(embeddings.float()) for _, embeddings in outputs], 1)
