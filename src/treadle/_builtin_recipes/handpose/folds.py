"""`handpose` in a cross-validation: the folds' joints are averaged, and the table has each one's x, y and z."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from treadle.recipes import CrossValidating, Ensemble, Forward

from .dataset import Crop
from .facts import HandposeFacts
from .objective import objective


class HandposeFolds(CrossValidating):
    """The part of `Handpose` that `folds` uses."""

    facts: HandposeFacts

    def ensemble(self, models: Sequence[nn.Module]) -> nn.Module:
        return Ensemble(models)

    def table_forward(self, dataset: object) -> Forward:
        return _true_and_predicted_joints

    def table_columns(self, dataset: object, rows: Tensor) -> dict[str, Sequence[object]]:
        """Return the labelled and the predicted joints, in mm."""
        joints = self.facts["joints"]
        headings = [f"{kind}_{joint}_{axis}" for kind in ("truth", "prediction") for joint in joints for axis in "xyz"]
        return dict(zip(headings, rows.flatten(1).T.tolist(), strict=True))


def _true_and_predicted_joints(model: nn.Module, batch: Crop) -> Tensor:
    return torch.stack([batch.truth, objective(model, batch).output], 1)
