"""`Classifying`, the part of a recipe that gives it calibrated probabilities and a decision rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle._recipes.core.decisions.calibration import Calibration, to_probabilities
from treadle._recipes.core.decisions.choosing import choose_rule
from treadle._recipes.core.decisions.rule import DecisionRule, rule_metadata
from treadle._recipes.core.decisions.scores import plain_scores
from treadle._recipes.core.decisions.settings import DecisionSettings, threshold_setting
from treadle._recipes.core.decisions.task import ClassTask, with_positive
from treadle._recipes.core.export_spec import ExportSpec
from treadle._recipes.core.mixins import Forward, Predicting, model_input
from treadle.errors import SettingError


class Classifying(ABC, Predicting):
    """A classifier whose probabilities are calibrated on the validation split, and whose rule finds rare classes.

    The final scores, `evaluate`, `predict`, `export` and `treadle.load` then use both. The recipe's settings must
    subclass `DecisionSettings`.
    """

    settings: Any
    scoring: Callable[..., Mapping[str, Any]]
    calibration: Calibration | None = None
    """That of the model in use. The commands set it. During training there is none."""

    # Hooks

    @abstractmethod
    def class_task(self) -> ClassTask | None:
        """Return what is classified, from the facts alone; or `None` if this run predicts no classes."""

    def batch_output(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the output for a batch to predict, in the form in which the metrics get it.

        Args:
            model: the recipe's model.
            batch: a batch of the data set that `unlabelled` gave.
        """
        return model(model_input(batch))

    def logits(self, output: Tensor) -> Tensor:
        """Return the logits, (samples, classes). Define it if the output is something else, such as probabilities.

        Args:
            output: the output, in the form in which the metrics get it.
        """
        return output

    # For a subclass to call

    def probabilities(self, output: Tensor) -> Tensor:
        """Return the calibrated probabilities, (samples, classes).

        Args:
            output: the output, in the form in which the metrics get it.
        """
        logits = self.logits(output).float()
        if self.calibration and self.settings.calibrate:
            return self.calibration.probabilities(logits)
        task = self.class_task()
        return to_probabilities(logits, multilabel=task is not None and task.multilabel)

    def decision_rule(self) -> DecisionRule:
        """Return the rule that predicts classes from `probabilities`. Raise if the settings do not fit the task."""
        task = task_of(self)
        if task is None:
            raise SettingError(f"This run of {type(self).__name__} predicts no classes.")
        return choose_rule(task, self.settings, self.calibration)

    def baseline_scores(self, probabilities: Tensor, targets: Tensor, *, use_rule: bool = True) -> dict[str, float]:
        """Return the scores of another method's probabilities, to stand beside the model's.

        Args:
            probabilities: (samples, classes).
            targets: each sample's class, or for several labels its row of 0 and 1.
            use_rule: false predicts the likeliest class, and not by the run's decision rule.
        """
        rule = self.decision_rule()
        if not use_rule:
            rule = choose_rule(rule.task, DecisionSettings(), None)
        return plain_scores(rule, self.scoring().get("metrics", {}), probabilities, torch.as_tensor(targets))

    def with_decisions(self, spec: ExportSpec) -> ExportSpec:
        """Return the spec with calibrated `probabilities` as its output. `export_spec` calls it last.

        Unless the rule is to take the likeliest class, the `predicted` classes are a second output.

        Args:
            spec: its `forward` gives one output, in the form in which the metrics get it.
        """
        rule = self.decision_rule()
        outputs = {"probabilities": "(batch, classes), in the order of classes."}
        if not rule.is_argmax:
            shape = "(batch, classes), true for each label found" if rule.task.multilabel else "(batch), into classes"
            outputs["predicted"] = " ".join([f"{shape}.", rule.description, *rule.caveats])

        def forward(model: nn.Module, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
            probabilities = self.probabilities(spec.forward(model, *inputs))
            return probabilities if rule.is_argmax else (probabilities, rule(probabilities))

        decision = {**rule_metadata(rule), "calibrated": bool(self.calibration and self.settings.calibrate)}
        metadata = {**spec.metadata, "classes": list(rule.task.classes), "decision": decision}
        return spec._replace(forward=forward, outputs=outputs, metadata=metadata)

    # `Predicting`

    def prediction_forward(self, dataset: Any) -> Forward:
        if self.class_task() is None:
            return self.batch_output
        return lambda model, batch: self.probabilities(self.batch_output(model, batch))


def task_of(recipe: object) -> ClassTask | None:
    """Return what any recipe classifies, with its positive class; or `None`. Raise if its settings do not fit that."""
    if not isinstance(recipe, Classifying):
        return None
    settings = recipe.settings
    if not isinstance(settings, DecisionSettings):
        raise SettingError(f"{type(recipe).__name__} is Classifying, so its Settings must subclass DecisionSettings.")
    task = recipe.class_task()
    if task is None:
        if given := threshold_setting(settings):
            raise SettingError(f"{given} is for classes, and this run predicts none. Leave it out.")
        return None
    # A recipe may give `positive` a meaning of its own, as a list of labels. Its task then names the class.
    return with_positive(task, settings.positive if isinstance(settings.positive, str) else None)


def as_classifier(recipe: object) -> Classifying | None:
    """Return the recipe if this run of it predicts classes, and else `None`."""
    return recipe if isinstance(recipe, Classifying) and task_of(recipe) else None
