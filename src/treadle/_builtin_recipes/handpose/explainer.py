"""The hardest samples of `handpose`."""

from typing import TYPE_CHECKING

import numpy as np

from treadle.recipes.explaining import Example, Predict
from treadle.vision import ImageExplainer

from . import pictures
from .dataset import Crops
from .objective import IN_CROP, UVD, UVD_AND_XYZ, predict_joints

if TYPE_CHECKING:
    from .recipe import Handpose  # noqa: F401


_XYZ = slice(UVD.stop, UVD_AND_XYZ.stop)


class HandposeExplainer(ImageExplainer["Handpose"]):
    """The model gives positions without confidences, so there is no uncertainty."""

    def example(self, dataset: Crops, index: int, predict: Predict) -> Example:
        names = self.recipe.facts["joints"]
        crop = dataset[index]
        predicted = predict([crop], predict_joints)[0].numpy()
        errors = np.linalg.norm(predicted[:, _XYZ] - crop.truth.numpy(), axis=1)  # NaN for an unlabelled joint
        num_labelled = int(crop.truth.isfinite().all(1).sum())
        prediction = "no joint to compare"
        if np.isfinite(errors).any():
            worst = names[int(np.nanargmax(errors))]
            prediction = f"{np.nanmean(errors):.1f} mm off; {worst} by {np.nanmax(errors):.1f}"
        drawn = {
            "labelled": pictures.draw_hand(crop.depth.numpy(), crop.joints.numpy(), names),
            "predicted": pictures.draw_hand(crop.depth.numpy(), predicted[:, IN_CROP], names),
        }
        return Example(f"{num_labelled} of {len(errors)} joints labelled", prediction, drawn)
