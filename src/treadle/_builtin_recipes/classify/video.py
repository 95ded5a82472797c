"""`classify` on a video: each frame's class or labels, and its probabilities."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle.vision.video import VideoPredictor

from .dataset import Images
from .listing import LabelledImage
from .outputs import captions_of

if TYPE_CHECKING:
    from .recipe import Classify


class ClassifyVideo(VideoPredictor["Classify"]):
    """A frame's prediction is its probabilities, of shape (classes,)."""

    def __init__(self, recipe: "Classify") -> None:
        super().__init__(recipe)
        self._rule = recipe.decision_rule()

    def dataset(self, frames: Sequence[Path]) -> Images:
        recipe = self.recipe
        samples = [LabelledImage(str(frame), frame, label="") for frame in frames]
        return Images(samples, recipe.facts, recipe.cache, recipe.settings, augment=False)

    def prepare(self, predict: Callable[[Images], Tensor]) -> None:
        """Say how probabilities become labels, if that is not by the highest."""
        if not self._rule.is_argmax:
            self.recipe.say(self._rule.description)
        for caveat in self._rule.caveats:
            self.recipe.say(caveat)

    def sources(self) -> Iterator[object]:
        yield self.recipe.calibration

    def columns(self) -> list[str]:
        return ["label", *(f"p_{name}" for name in self._rule.task.classes)]

    def rows(self, prediction: Tensor) -> list[list[object]]:
        return [[*self._rule.names(prediction[None]), *(round(value, 6) for value in prediction.tolist())]]

    def caption(self, prediction: Tensor) -> str:
        return captions_of(self._rule, prediction[None])[0]
