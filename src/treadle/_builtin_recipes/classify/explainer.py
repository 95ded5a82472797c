"""Why `classify` predicts what it does: heat maps, how unsure it is, and its hardest samples."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from treadle.recipes import DecisionRule, Forward
from treadle.recipes.explaining import (
    Example,
    ExplainOptions,
    Predict,
    class_uncertainty,
    classes_in_words,
    doubt_in_words,
)
from treadle.vision import HeatMapWriter, ImageExplainer

from .dataset import Images, centre_crop_area

if TYPE_CHECKING:
    from .recipe import Classify

_LEAST_PROBABILITY = torch.finfo(torch.float32).tiny


class ClassifyExplainer(ImageExplainer["Classify"]):
    """Explains a class's probability."""

    UNCERTAINTY = "1 on the boundary of the run's decision rule, and falls to 0 with the distance in log odds"

    @cached_property
    def _rule(self) -> DecisionRule:
        return self.recipe.decision_rule()

    def example(self, dataset: Images, index: int, predict: Predict) -> Example:
        item = dataset[index]
        (probabilities,) = predict([item], self.recipe.prediction_forward(dataset))
        truth = dataset.samples[index].label or "no label"
        return Example(truth, classes_in_words(self._rule, probabilities), {"": item[0].numpy()})

    def explanation_writer(self, out: Path, options: ExplainOptions) -> "ClassHeatMapWriter":
        options.require_only(["--class", "--grid"], "classify")
        return ClassHeatMapWriter(self.recipe, out, options.grid, options.class_index(self.recipe.facts["classes"]))

    def uncertainty_forward(self, dataset: Images) -> Forward:
        return self.recipe.prediction_forward(dataset)

    def uncertainty(self, prediction: Tensor) -> tuple[float, str]:
        return class_uncertainty(self._rule, prediction), doubt_in_words(self._rule, prediction)


class ClassHeatMapWriter(HeatMapWriter["Classify"]):
    """Explains a class's log odds, which unlike its probability still change where the model is sure.

    Args:
        recipe: The run's recipe.
        out: The folder to write to.
        grid: About how many cells go along an image's side.
        class_index: The class to explain, or `None` for each image's predicted class, or its likeliest label.
    """

    COLUMNS = ("class", "probability", "probability_when_blank")
    FAINT_TOTAL = 2

    def __init__(self, recipe: "Classify", out: Path, grid: int | None, class_index: int | None) -> None:
        super().__init__(recipe, out, grid)
        self._class_index = class_index

    @cached_property
    def _rule(self) -> DecisionRule:
        return self.recipe.decision_rule()

    def sources(self) -> Iterator[object]:
        yield self._class_index
        yield from super().sources()

    def scores(self, predictions: Tensor, original: Tensor) -> Tensor:
        others = 1 - predictions
        if self._rule.task.multilabel:
            others.clamp_(min=torch.finfo(others.dtype).eps)
        else:  # 1 less a probability near 1 has no digits left, and the sum of the others has
            likeliest = predictions.argmax(1, keepdim=True)
            others.scatter_(1, likeliest, predictions.scatter(1, likeliest, 0).sum(1, keepdim=True))
        return predictions.clamp(min=_LEAST_PROBABILITY).log() - others.clamp(min=_LEAST_PROBABILITY).log()

    def explained_score(self, original: Tensor) -> int:
        if self._class_index is not None:
            return self._class_index
        return int(original.argmax() if self._rule.task.multilabel else self._rule(original[None])[0])

    def describe(self, original: Tensor, blank: Tensor) -> Sequence[object]:
        explained = self.explained_score(original)
        name = self.recipe.facts["classes"][explained]
        return name, round(float(original[explained]), 6), round(float(blank[explained]), 6)

    def caption(self, cells: Sequence[str]) -> str:
        name, probability, _ = cells
        return f"{float(probability or math.nan):.0%} {name}"

    def seen_region(self, picture: np.ndarray) -> tuple[float, float, float, float]:
        settings = self.recipe.settings
        if settings.framing == "whole":
            return 0, 0, 1, 1
        height, width = picture.shape[:2]
        side = min(height, width) * math.sqrt(centre_crop_area(settings))
        left = (1 - side / width) / 2
        top = (1 - side / height) / 2
        return left, top, 1 - left, 1 - top
