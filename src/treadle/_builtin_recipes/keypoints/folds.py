"""`keypoints` in a cross-validation: the folds' maps are averaged, and the table has each joint's x and y."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle.metrics import Metric
from treadle.recipes import CrossValidating, Ensemble, Forward

from .dataset import Crop
from .facts import KeypointsFacts
from .figure import Figure


class KeypointsFolds(CrossValidating):
    """The part of `Keypoints` that `folds` uses."""

    facts: KeypointsFacts
    scoring: Callable[..., Any]
    _bystanders: dict[int, Sequence[Figure]]

    def ensemble(self, models: Sequence[nn.Module]) -> nn.Module:
        return Ensemble(models)

    def pooled_metrics(self, folds: Sequence[Self]) -> Mapping[str, Metric]:
        """Return metrics that know the crowds and unlabelled people in every fold's images."""
        for fold in folds:
            self._bystanders.update(fold._bystanders)
        return self.scoring()["metrics"]

    def table_forward(self, dataset: object) -> Forward:
        objective = self.scoring()["objective"]

        def true_and_predicted_points(model: nn.Module, batch: Crop) -> Tensor:
            return torch.stack([batch.truth.points, objective(model, batch).output[..., :2]], 1)

        return true_and_predicted_points

    def table_columns(self, dataset: object, rows: Tensor) -> dict[str, Sequence[object]]:
        """Return the labelled and the predicted points, in the image's pixels."""
        joints = self.facts["joints"]
        headings = [f"{kind}_{joint}_{axis}" for kind in ("truth", "prediction") for joint in joints for axis in "xy"]
        return dict(zip(headings, rows.flatten(1).T.tolist(), strict=True))
