"""How unsure `detect` is of an image, and its hardest samples."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from treadle.recipes import Forward
from treadle.recipes.explaining import Example, Predict
from treadle.vision import ImageExplainer
from treadle.vision.drawing import Colour

from . import pictures
from .dataset import Crops, Wholes
from .tensors import CLASS, CONFIDENCE, KIND, OBJECT

if TYPE_CHECKING:
    from .recipe import Detect  # noqa: F401

_NUM_NAMED_CLASSES = 3
_EPSILON = 1e-4


class DetectExplainer(ImageExplainer["Detect"]):
    """A box says where its object is, so there are no heat maps."""

    UNCERTAINTY = "about the number of detections whose confidence is near the threshold"
    PICTURE_SIDE = pictures.OUTCOMES_SIDE

    def example(self, dataset: Crops | Wholes, index: int, predict: Predict) -> Example:
        item = dataset[index]
        (detections,) = predict([item], self.recipe.prediction_forward(dataset))
        threshold = self.recipe.confidence_threshold()
        outcomes = pictures.draw_outcomes(item, detections, self.recipe.facts, threshold)
        truth = self._count_classes(item.truth[item.truth[:, KIND] == OBJECT])
        caption = "" if outcomes.is_whole else "a part of the image"
        return Example(truth, outcomes.summary, {caption: outcomes.picture})

    def legend_colours(self) -> Mapping[str, Colour]:
        return pictures.OUTCOME_COLOURS

    def uncertainty_forward(self, dataset: Wholes) -> Forward:
        return self.recipe.prediction_forward(dataset)

    def uncertainty(self, prediction: Tensor) -> tuple[float, str]:
        """A detection counts as 1 at the threshold, and less as a bell curve of its distance in log odds."""
        threshold = self.recipe.confidence_threshold()
        confidences = prediction[:, CONFIDENCE]
        distances = confidences.logit(_EPSILON) - confidences.new_tensor(threshold).logit(_EPSILON)
        return float((-distances.square()).exp().sum()), self._count_classes(prediction[confidences >= threshold])

    def _count_classes(self, boxes: Tensor) -> str:
        """Return the commonest classes with their numbers, as in `12 fish, 1 shark`."""
        counts = Counter(self.recipe.facts["classes"][index] for index in boxes[:, CLASS].long().tolist())
        named = counts.most_common(_NUM_NAMED_CLASSES)
        parts = [f"{count:,} {name}" for name, count in named]
        if num_others := len(boxes) - sum(count for _, count in named):
            parts.append(f"{num_others:,} more")
        return ", ".join(parts) or "no objects"
