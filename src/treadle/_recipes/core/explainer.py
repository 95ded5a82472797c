"""`Explainer`, through which a recipe shows why its model predicts what it does, and where that is unsure."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
from PIL.Image import Image
from torch import Tensor

from treadle._recipes.core.decisions.rule import DecisionRule, decision_margins
from treadle._recipes.core.mixins import Forward
from treadle._recipes.core.recipe import Recipe
from treadle._recipes.core.wording import brief_list
from treadle._recipes.core.writer import PredictionWriter, R
from treadle.errors import SettingError, did_you_mean

_EPSILON = 1e-7

Predict = Callable[[Sequence[Any], Forward], Any]
"""From some items of a data set and a forward function to their predictions, joined over the batches."""


class Example(NamedTuple):
    """A labelled sample beside its prediction."""

    truth: str
    prediction: str
    pictures: Mapping[str, np.ndarray] = {}
    """By their captions, uint8 of shape (height, width, bands). A single picture needs no caption."""


class ExplainOptions(NamedTuple):
    """The options of `treadle explain`, which are `None` or empty unless the user gave them."""

    class_name: str | None = None
    grid: int | None = None
    subjects: Sequence[str] = ()

    def require_only(self, flags: Sequence[str], purpose: str) -> None:
        """Raise `SettingError` if any other option was given.

        Args:
            flags: the options that have a meaning, such as `--grid`.
            purpose: words that can follow "has no meaning for".
        """
        given = {"--class": self.class_name, "--grid": self.grid, "--subject": self.subjects}
        for flag, value in given.items():
            if value and flag not in flags:
                raise SettingError(f"{flag} has no meaning for {purpose}.")

    def class_index(self, classes: Sequence[str]) -> int | None:
        """Return the index of the class that was asked for, if one was. Raise `SettingError` if it is unknown.

        Args:
            classes: the run's classes.
        """
        if self.class_name is None:
            return None
        if self.class_name not in classes:
            suggestion = did_you_mean(self.class_name, classes)
            raise SettingError(f"--class {self.class_name} is none of {brief_list(classes)}.{suggestion}")
        return classes.index(self.class_name)


class ScoredPart(NamedTuple):
    """Labelled samples, with the model to score on them. A cross-validation has a part for each fold."""

    recipe: Any
    """The model's recipe, with its facts."""
    dataset: Any
    predict: Predict


class Importance(NamedTuple):
    """How much a model depends on each of its variables."""

    rows: Sequence[Sequence[object]]
    """Those of a CSV file, with its header."""
    picture: Image
    summary: str
    """What the command prints."""


class Explainer(Generic[R]):
    """What `treadle explain`, `treadle predict --least-sure` and the report's hardest samples ask of a recipe.

    A recipe names its subclass in the class attribute `Explainer`. The subclass overrides what has a meaning for it.

    Args:
        recipe: the run's recipe, with its settings and facts.
    """

    UNCERTAINTY: ClassVar[str] = ""
    """What the uncertainty is, in words that can follow "The uncertainty is". Without it there is no `--least-sure`."""
    SAMPLE_COLUMN: ClassVar[str] = "sample"
    """The heading of the samples' names in a table."""
    HAS_IMPORTANCE: ClassVar[bool] = False
    """Whether `treadle explain` without inputs measures the importance of the variables."""
    PICTURE_SIDE: ClassVar[int] = 224
    """The longer side, up to 448, at which the report keeps the pictures of an `example`."""

    def __init__(self, recipe: R) -> None:
        self.recipe = recipe

    # The hardest samples

    def example(self, dataset: Any, index: int, predict: Predict) -> Example | None:
        """Return a sample with its truth and its prediction, or `None` to have only its name in the report.

        Args:
            dataset: the training set, which augments, or the validation set.
            index: the sample's index in it.
            predict: runs the model.
        """
        return None

    def legend_colours(self) -> Mapping[str, tuple[int, int, int]]:
        """Return the colour of each class or joint in the examples' pictures."""
        return {}

    # treadle explain

    def explanation_writer(self, out: Path, options: ExplainOptions) -> PredictionWriter:
        """Return what explains the predictions for the command's inputs.

        Args:
            out: the folder to write to.
            options: the command's options.
        """
        name = type(self.recipe).__name__.lower()
        raise SettingError(f"A {name} run has no explanations. They are for classify, reid and timeseries.")

    def importance(self, parts: Sequence[ScoredPart], split: str) -> Importance:
        """Return how much the model depends on each variable. It is asked for only if `HAS_IMPORTANCE` is set.

        Args:
            parts: the samples to measure it on, which are pooled.
            split: the name of their split.
        """
        raise NotImplementedError

    # treadle predict --least-sure

    def uncertainty_forward(self, dataset: Any) -> Forward:
        """Return the function that predicts a batch for `uncertainty`.

        Args:
            dataset: the data set that the recipe's `unlabelled` gave.
        """
        raise NotImplementedError

    def uncertainty(self, prediction: Any) -> tuple[float, str]:
        """Return how unsure the model is of one sample, and its prediction in a few words.

        Args:
            prediction: that sample's part of what `uncertainty_forward` gave.
        """
        raise NotImplementedError

    def without_copies(self, dataset: Any, ranked: Iterable[int]) -> Iterable[int]:
        """Yield the samples that are copies neither of one before them, nor of one that the run has a label for.

        Args:
            dataset: the data set that the recipe's `unlabelled` gave.
            ranked: all its indices, from the least sure on. Only the first few results are asked for.
        """
        return ranked

    def sample_name(self, dataset: Any, index: int) -> str:
        """Return the name by which the user finds a sample.

        Args:
            dataset: the data set that the recipe's `unlabelled` gave.
            index: the sample's index in it.
        """
        return dataset.sample_name(index)


def explainer_of(recipe: Recipe) -> Explainer:
    """Return the recipe's explainer, or one that explains nothing."""
    return getattr(recipe, "Explainer", Explainer)(recipe)


def class_uncertainty(rule: DecisionRule, probabilities: Tensor) -> float:
    """Return how near a sample is to being predicted otherwise: 1 on the rule's boundary, and 0 far from it.

    Args:
        rule: the run's decision rule.
        probabilities: the sample's, (classes,).
    """
    return math.exp(-float(decision_margins(rule, probabilities.double()[None])[0]))


def classes_in_words(rule: DecisionRule, probabilities: Tensor) -> str:
    """Return a sample's predicted class or labels with their probabilities, as in `cat (93%)`.

    Args:
        rule: the run's decision rule.
        probabilities: the sample's, (classes,).
    """
    (labels,) = rule.labels(probabilities[None])
    return "; ".join(_with_probability(name, rule, probabilities) for name in labels) or "no label"


def doubt_in_words(rule: DecisionRule, probabilities: Tensor) -> str:
    """Return a sample's prediction with what is least sure in it, as in `cat (48%) or dog (45%)`.

    Of several labels, the one nearest its threshold comes first, as in `maybe dog (45%); cat (93%)`.

    Args:
        rule: the run's decision rule.
        probabilities: the sample's, (classes,).
    """
    (labels,) = rule.labels(probabilities[None])
    if rule.label_thresholds is None:
        rival = rule.task.classes[_runner_up(rule, probabilities)]
        return " or ".join(_with_probability(name, rule, probabilities) for name in (*labels, rival))
    distances = probabilities.logit(_EPSILON) - probabilities.new_tensor(rule.label_thresholds).logit(_EPSILON)
    nearest = rule.task.classes[int(distances.abs().argmin())]
    names = dict.fromkeys([nearest, *labels])
    return "maybe " + "; ".join(_with_probability(name, rule, probabilities) for name in names)


def _runner_up(rule: DecisionRule, probabilities: Tensor) -> int:
    """Return the class on the other side of the rule's nearest boundary."""
    predicted = int(rule(probabilities[None])[0])
    scores = probabilities * probabilities.new_tensor(rule.weights or 1)
    leads = scores[predicted].log() - scores.log()
    positive = rule.task.positive
    if rule.threshold is not None and positive is not None:
        leads[positive] = probabilities.new_tensor(rule.threshold).logit() - probabilities[positive].logit()
    leads = leads.nan_to_num()
    leads[predicted] = math.inf
    return int(leads.argmin())


def _with_probability(name: str, rule: DecisionRule, probabilities: Tensor) -> str:
    return f"{name} ({probabilities[rule.task.classes.index(name)]:.0%})"
