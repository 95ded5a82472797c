"""Choosing the decision rule from the settings and the validation split, and saying what can be promised of it."""

import math
from typing import NamedTuple

from treadle._recipes.core.decisions.calibration import Calibration
from treadle._recipes.core.decisions.roc import RocCurve
from treadle._recipes.core.decisions.rule import DecisionRule
from treadle._recipes.core.decisions.settings import DecisionSettings, has_target, threshold_setting
from treadle._recipes.core.decisions.task import ClassTask, are_rare
from treadle._recipes.core.wording import brief_list
from treadle.errors import SettingError

_RISK = 0.05
_EVEN_ODDS = 0.5
_MAX_LABELS_IN_CAVEATS = 5


class _Choice(NamedTuple):
    """One class's threshold for a wanted recall or precision."""

    threshold: float | None
    """`None` if the validation split lacks the class."""
    result: str = ""
    """A sentence on what it does on the validation split."""
    caveat: str = ""


def choose_rule(task: ClassTask, settings: DecisionSettings, calibration: Calibration | None) -> DecisionRule:
    """Return the rule. Without a calibration, as during training, only the setting `threshold` counts."""
    if task.multilabel:
        return _rule_for_labels(task, settings, calibration)
    given = threshold_setting(settings)
    if given and task.positive is None:
        raise SettingError(
            f"{given} is about one class, and there are {len(task.classes)}: {brief_list(task.classes)}. "
            "Name it with positive=NAME."
        )
    weights, caveats = _weights_for_rare_classes(task, settings, calibration)
    if task.positive is None:
        return DecisionRule(task, _describe_weights(weights), weights, caveats=caveats)

    name = task.classes[task.positive]
    threshold = settings.threshold
    reason = ""
    if calibration and has_target(settings):
        threshold, result, caveat = _choose_threshold(name, calibration.curves[task.positive], settings)
        reason = f", chosen on the val split for {given}. {result}"
        caveats = [*caveats, caveat] if caveat else caveats
    if threshold is None and weights and len(task.classes) == 2:
        threshold = weights[1 - task.positive] / sum(weights)
        reason = ", its share of the data, so that the rare class is found too"
    if threshold is None:
        description = f"The positive class is {name}. {_describe_weights(weights)}"
        return DecisionRule(task, description, weights, caveats=caveats)
    description = f"The positive class is {name}. It is predicted from a probability of {threshold:.4g} on{reason}."
    return DecisionRule(task, description, weights if len(task.classes) > 2 else None, threshold, caveats=caveats)


def _balances(settings: DecisionSettings) -> bool:
    """Dividing by a class's share is right only for calibrated probabilities. Label smoothing alone would upset it."""
    return settings.calibrate and settings.decision == "balanced"


def _weights_for_rare_classes(
    task: ClassTask, settings: DecisionSettings, calibration: Calibration | None
) -> tuple[list[float] | None, list[str]]:
    """Return the weights that maximise the mean of the classes' recalls, if any class is rare; and any caveat."""
    if not (calibration and _balances(settings)):
        return None, []
    shares = calibration.shares
    if not any(are_rare(shares)):
        return None, []
    weights = [max(shares) / max(share, 1e-9) for share in shares]
    unseen = []
    for index, is_rare in enumerate(are_rare(shares)):
        is_calibrated = shares[index] > 0 and 0 < calibration.curves[index].num_positives < calibration.num_samples
        if is_rare and not is_calibrated:
            weights[index] = 1.0
            unseen.append(task.classes[index])
    return weights if len(unseen) < sum(are_rare(shares)) else None, _unseen_caveats(unseen)


def _unseen_caveats(names: list[str]) -> list[str]:
    if not names:
        return []
    return [
        f"The val split has too little to calibrate the rare class(es) {brief_list(names)}, so they are predicted only "
        "where they are likeliest, and may be missed."
    ]


def _describe_weights(weights: list[float] | None) -> str:
    if weights is None:
        return "The likeliest class is predicted."
    return (
        "Each probability is multiplied by how much rarer its class is than the commonest, so that rare classes are "
        "found too. The class with the highest product is predicted."
    )


def _rule_for_labels(task: ClassTask, settings: DecisionSettings, calibration: Calibration | None) -> DecisionRule:
    thresholds = [settings.threshold or _EVEN_ODDS] * len(task.classes)
    description = f"Each label is predicted from a probability of {thresholds[0]:.4g} on."
    if calibration is None or settings.threshold:
        return DecisionRule(task, description, label_thresholds=thresholds)

    caveats = []
    if has_target(settings):
        description = f"Each label has a threshold, chosen on the val split for {threshold_setting(settings)}."
        for index, (name, curve) in enumerate(zip(task.classes, calibration.curves, strict=True)):
            choice = _choose_threshold(name, curve, settings)
            if choice.threshold is not None:
                thresholds[index] = choice.threshold
            if choice.caveat:
                caveats.append(choice.caveat)
        if more := caveats[_MAX_LABELS_IN_CAVEATS:]:
            caveats[_MAX_LABELS_IN_CAVEATS:] = [f"Nor can it be promised for {len(more)} more label(s)."]
    elif _balances(settings):
        unseen = []
        for index, (share, curve) in enumerate(zip(calibration.shares, calibration.curves, strict=True)):
            _, is_rare = are_rare([1 - share, share])
            if is_rare and curve.points:
                thresholds[index] = curve.threshold_for_f1()
            elif is_rare:
                unseen.append(task.classes[index])
        caveats = _unseen_caveats(unseen)
        if min(thresholds) < _EVEN_ODDS:
            description += " A rare one has a lower threshold, chosen on the val split for its F1."
    return DecisionRule(task, description, label_thresholds=thresholds, caveats=caveats)


def _choose_threshold(name: str, curve: RocCurve, settings: DecisionSettings) -> _Choice:
    given = threshold_setting(settings)
    if not curve.points:
        return _Choice(None, caveat=f"{given} has no effect on {name}: the val split has no sample of it.")
    target = settings.target_recall or settings.target_precision
    assert target is not None
    point = curve.for_recall(target) if settings.target_recall else curve.for_precision(target)
    num_found = point.true_positives + point.false_positives
    result = (
        f"There it finds {point.true_positives:,} of {curve.num_positives:,}, "
        f"with {point.false_positives:,} false positive(s)"
    )

    problem = ""
    needed = _samples_to_promise(target)
    if target == 1:
        problem = "no number of samples can show that there will never be an error"
    elif settings.target_recall and curve.num_positives < needed:
        problem = (
            f"the val split has {curve.num_positives:,} positive(s), and it takes {needed:,}. Hold out more, with "
            "val_share="
        )
    elif settings.target_precision and point.true_positives / num_found < target:
        problem = f"the best threshold has a precision of {point.true_positives / num_found:.2f} on the val split"
    elif settings.target_precision and num_found < needed:
        problem = f"the threshold rests on {num_found:,} find(s) in the val split, and it takes {needed:,}"
    return _Choice(point.threshold, result, problem and f"{given} cannot be promised for {name}: {problem}.")


def _samples_to_promise(share: float) -> float:
    """Return the fewest samples that, if all are right, show that share with 95% confidence."""
    return math.ceil(math.log(_RISK) / math.log(share)) if share < 1 else math.inf
