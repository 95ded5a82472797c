"""How unsure `keypoints` is of a figure, and its hardest samples."""

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from treadle.recipes import Forward
from treadle.recipes.explaining import Example, Predict
from treadle.vision import ImageExplainer

from . import pictures
from .dataset import Crops

if TYPE_CHECKING:
    from .recipe import Keypoints  # noqa: F401


class KeypointsExplainer(ImageExplainer["Keypoints"]):
    """A joint's confidence is the peak of its heatmap."""

    UNCERTAINTY = "1 less the mean confidence of the joints"

    def example(self, dataset: Crops, index: int, predict: Predict) -> Example:
        facts = self.recipe.facts
        crop = dataset[index]
        predicted = predict([crop], self.recipe.prediction_forward(dataset))[0].numpy()
        errors = np.linalg.norm(predicted[:, :2] - crop.truth.points.numpy(), axis=1)  # NaN for an unlabelled joint
        num_labelled = int(crop.truth.points.isfinite().all(1).sum())
        prediction = "no joint to compare"
        if np.isfinite(errors).any():
            worst = facts["joints"][np.nanargmax(errors)]
            prediction = f"{np.nanmean(errors):.1f} px off; {worst} by {np.nanmax(errors):.1f}"
        drawn = {
            "labelled": pictures.draw_labels(crop, facts),
            "predicted": pictures.draw_prediction(crop, predicted, facts),
        }
        return Example(f"{num_labelled} of {len(errors)} joints labelled", prediction, drawn)

    def uncertainty_forward(self, dataset: Crops) -> Forward:
        return self.recipe.prediction_forward(dataset)

    def uncertainty(self, prediction: Tensor) -> tuple[float, str]:
        confidences = prediction[:, 2].clamp(0, 1)
        weakest = self.recipe.facts["joints"][int(confidences.argmin())]
        return 1 - float(confidences.mean()), f"weakest: {weakest} ({confidences.min():.2f})"
