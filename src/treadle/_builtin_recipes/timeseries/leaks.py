"""Detecting label leakage: inputs that give the label away, or are known only after it."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from treadle.errors import DataError
from treadle.recipes.outputs import brief_list

from .cohort import Cohort
from .facts import Encodings
from .identifiers import MAX_LEVELS, people_of
from .records import Records, Variable
from .settings import TimeseriesSettings

_OUTCOME_WORDS = re.compile(r"surviv|lengthofstay|^los$|death|died|discharge|outcome|followup|^futime$|censor|expire")

# A variable's score is its AUROC or its correlation with the label.
_REFUSAL_SCORE = 0.995
_WARNING_SCORE = 0.97
_MIN_SUBJECTS = 16
_MIN_CLASS_SIZE = 4
_MAX_CLASSES = 10
_NUM_FOLDS = 5


class Leaks(NamedTuple):
    """The inputs that may leak the label."""

    warnings: list[str]
    """A sentence on each."""
    telling_variables: dict[str, str]
    """By its name, the sentence on each variable that all but gives the label."""
    telling_time: str | None
    """A sentence if the time of the last observation all but gives the label."""

    def findings(self) -> list[str]:
        return [f"Warning, this may leak the label: {warning}" for warning in self.warnings]


def refuse_leaks(leaks: Leaks, records: Records, settings: TimeseriesSettings) -> None:
    """Raise a `DataError` for an input that all but gives the label, unless `inputs` names it."""
    allowed = set(map(records.variable_key, settings.named_inputs()))
    refusals = {
        name: text for name, text in leaks.telling_variables.items() if records.variable_key(name) not in allowed
    }
    if refusals:
        raise _leak_error(refusals, settings)
    if leaks.telling_time and "time" not in allowed:
        raise DataError(
            f"{leaks.telling_time} Give a cutoff=, at which all are assessed. If it is fair, give "
            f"inputs={_inputs_with(settings, ['time'])!r}."
        )


def find_leaks(records: Records, cohort: Cohort, encodings: Encodings) -> Leaks:
    """Return which of the model's inputs may leak the label of these subjects."""
    num_subjects = len(records.subjects)
    last_times = np.full(num_subjects, np.nan)
    for variable in records.variables.values():
        np.fmax.at(last_times, variable.subjects, variable.times)

    folds = _folds_of(records, cohort)
    warnings: list[str] = []
    telling_variables = {}
    for key, encoding in encodings.items():
        name = encoding["name"]
        if key not in records.variables or not len(records.variables[key].values):
            continue
        variable = records.variables[key]
        means = variable.means(num_subjects)
        scores = _scores_by_aspect(variable, cohort, num_subjects, folds)
        # These two can only lead to a warning.
        other_scores = [_score(means, cohort), _score(_last_values(variable, num_subjects), cohort)]
        best_score = max(values.max() for values in [*other_scores, *scores.values()])
        if aspects := [aspect for aspect, values in scores.items() if values.min() >= _REFUSAL_SCORE]:
            text = f"{name} all but gives the label{aspects[0]}: {_metric_name(cohort)} {scores[aspects[0]].min():.2f}."
            warnings.append(text)
            telling_variables[name] = text
        elif encoding["is_static"] and not variable.levels and _looks_like_end_time(means, last_times):
            warnings.append(
                f"{name} is never before a subject's last observation, and grows with it: it is known later."
            )
        elif best_score > _WARNING_SCORE:
            warnings.append(f"{name} tells much of the label by itself: {_metric_name(cohort)} {best_score:.2f}.")
        elif _OUTCOME_WORDS.search(key):
            warnings.append(f"{name} sounds like something that is known only later.")

    telling_time = None
    time_scores = _score(last_times, cohort)
    if records.cutoff is None and time_scores.max() > (0.7 if cohort.classes else 0.4):
        if time_scores.min() >= _REFUSAL_SCORE:
            telling_time = (
                "The time of a subject's last observation all but gives the label: "
                f"{_metric_name(cohort)} {time_scores.min():.2f}."
            )
        warnings.append("The time of a subject's last observation tells much of the label. With a cutoff it would not.")
    return Leaks(warnings, telling_variables, telling_time)


def _leak_error(refusals: Mapping[str, str], settings: TimeseriesSettings) -> DataError:
    """Return the error for these variables, given as a sentence by each one's name."""
    names = list(refusals)
    return DataError(
        f"{' '.join(list(refusals.values())[:5])} Is {brief_list(names)} known only once the label is? "
        f"Then give exclude={','.join([*settings.exclude, *names])!r}, or a cutoff= that hides it. "
        f"If it is a fair input, give inputs={_inputs_with(settings, names)!r}."
    )


def _inputs_with(settings: TimeseriesSettings, names: list[str]) -> str:
    """Return the value of `inputs` that also allows these names."""
    return ",".join([*(settings.inputs or ()), *(f"+{name}" for name in names)])


def _metric_name(cohort: Cohort) -> str:
    return "AUROC" if cohort.classes else "correlation"


def _last_values(variable: Variable, num_subjects: int) -> np.ndarray:
    """Return each subject's last value, or NaN for one without an observation."""
    last_times = np.full(num_subjects, np.nan)
    np.fmax.at(last_times, variable.subjects, variable.times)
    return variable.where(variable.times == last_times[variable.subjects]).means(num_subjects)


def _folds_of(records: Records, cohort: Cohort) -> np.ndarray:
    """Return each subject's fold. A patient's stays share one, or a rare age would tell the label of the others."""
    people = people_of(records, cohort.indices, range(len(cohort.indices)))
    return np.unique(people[cohort.indices], return_inverse=True)[1] % _NUM_FOLDS


def _scores_by_aspect(
    variable: Variable, cohort: Cohort, num_subjects: int, folds: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the `_score` of the variable's presence, values and count, by the words that a message adds for each."""
    counts = np.bincount(variable.subjects, minlength=num_subjects)
    is_observed = counts > 0
    scores = {" by whether it is there": _score(is_observed.astype(float), cohort)}
    if not variable.levels:
        means = variable.means(num_subjects)
        # Subjects without it count too, as the lowest or the highest: a cost may be given only where there was one.
        features = [
            np.nan_to_num(means, nan=np.fmin.reduce(means) - 1),
            np.nan_to_num(means, nan=np.fmax.reduce(means) + 1),
        ]
        if is_observed[cohort.indices].mean() >= 0.5:
            features.append(means)
        scores[""] = np.max([_score(feature, cohort) for feature in features], 0)
    if variable.levels or len(np.unique(variable.values[:10_000])) <= MAX_LEVELS:
        level_scores = [_score(feature, cohort) for feature in _level_features(variable, cohort, counts, folds)]
        scores[""] = np.max([*scores.values(), *level_scores], 0)
    scores[" by how often it is observed"] = _score(counts.astype(float), cohort)
    return scores


def _level_features(variable: Variable, cohort: Cohort, counts: np.ndarray, folds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield features of the subjects: each level's share of their values, and out-of-fold predictions from those.

    `counts` has each subject's number of observations.
    """
    levels, level_counts = np.unique(variable.values, return_counts=True)
    commonest = levels[np.argsort(-level_counts, kind="stable")[:MAX_LEVELS]]
    columns = [np.bincount(variable.subjects, variable.values == level, len(counts)) for level in commonest]
    shares = np.column_stack([*columns, counts == 0]) / counts.clip(min=1)[:, None]
    yield from shares.T

    if cohort.classes:
        one_hot = [cohort.targets == index for index in _common_classes(cohort)]
        targets = np.column_stack(one_hot or [cohort.targets])
    else:
        known = cohort.targets[:, np.isfinite(cohort.targets).any(0)]
        targets = np.where(np.isnan(known), np.nanmean(known, 0), known)
    inputs = shares[cohort.indices]
    predictions = np.full((len(shares), targets.shape[1]), np.nan)
    for fold in range(_NUM_FOLDS):
        is_fitted = folds != fold
        weights = np.linalg.lstsq(inputs[is_fitted], targets[is_fitted] - targets.mean(0), rcond=None)[0]
        predictions[cohort.indices[~is_fitted]] = inputs[~is_fitted] @ weights
    yield from predictions.T


def _common_classes(cohort: Cohort) -> list[int]:
    counts = np.bincount(cohort.targets)
    commonest = np.argsort(-counts, kind="stable")[:_MAX_CLASSES].tolist()
    return [index for index in commonest if counts[index] >= _MIN_CLASS_SIZE]


def _score(feature: np.ndarray, cohort: Cohort) -> np.ndarray:
    """Return a feature's AUROC for each pair of classes, or its highest correlation with a label; 0 for too few."""
    feature = feature[cohort.indices]
    if not cohort.classes:
        return np.array([max(_correlation(feature, targets) for targets in cohort.targets.T)])
    by_class = [feature[(cohort.targets == index) & np.isfinite(feature)] for index in _common_classes(cohort)]
    has_enough = sum(map(len, by_class)) >= _MIN_SUBJECTS
    return np.array([_auroc(*pair) if has_enough else 0.0 for pair in itertools.combinations(by_class, 2)] or [0.0])


def _auroc(first: np.ndarray, second: np.ndarray) -> float:
    """Return how well the values tell two classes apart, in whichever direction."""
    if min(len(first), len(second)) < _MIN_CLASS_SIZE:
        return 0.0
    ranks = rankdata(np.concatenate([first, second]))[: len(first)]
    area = (ranks.mean() - (len(first) + 1) / 2) / len(second)
    return max(area, 1 - area)


def _correlation(values: np.ndarray, targets: np.ndarray) -> float:
    """Return the larger of Pearson's and Spearman's correlation, without its sign."""
    is_known = np.isfinite(values + targets)
    pair = np.array([values[is_known], targets[is_known]])
    if is_known.sum() < _MIN_SUBJECTS or not np.ptp(pair, axis=1).all():
        return 0.0
    return max(abs(np.corrcoef(pair)[0, 1]), abs(np.corrcoef(rankdata(pair, axis=1))[0, 1]))


def _looks_like_end_time(values: np.ndarray, last_times: np.ndarray) -> bool:
    """Return whether the values are never below the time of a subject's last observation, and grow with it."""
    is_known = np.isfinite(values + last_times)
    return bool((values[is_known] >= last_times[is_known]).all()) and _correlation(values, last_times) > 0.7
