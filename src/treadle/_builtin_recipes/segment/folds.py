"""`segment` in a cross-validation: the folds' logits are averaged, and the table counts each image's pixels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.recipes import CrossValidating, Ensemble, Forward

from .facts import SegmentFacts


class SegmentFolds(CrossValidating):
    """The part of `Segment` that `folds` uses."""

    facts: SegmentFacts
    scoring: Callable[..., Any]

    def ensemble(self, models: Sequence[nn.Module]) -> nn.Module:
        return Ensemble(models)

    def table_forward(self, dataset: object) -> Forward:
        objective = self.scoring()["objective"]

        def count_pixels(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
            confusion = objective(model, batch).output  # of the batch's one image
            return torch.stack([confusion.sum(1), confusion.sum(0), confusion.diagonal()])[None]

        return count_pixels

    def table_columns(self, dataset: object, rows: Tensor) -> dict[str, Sequence[object]]:
        """Return, for each class, the labelled pixels that have it, that are predicted as it, and both."""
        columns = {}
        for position, kind in enumerate(("truth", "prediction", "correct")):
            for index, name in enumerate(self.facts["classes"]):
                columns[f"{kind}_{name}"] = rows[:, position, index].tolist()
        return dict(columns)
