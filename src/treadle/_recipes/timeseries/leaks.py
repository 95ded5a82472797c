"""Inputs that give the label away, or are known only after it."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.stats import rankdata

from treadle._recipes.core.job import few
from treadle._recipes.timeseries.cohort import Cohort
from treadle._recipes.timeseries.identifiers import MOST_LEVELS
from treadle._recipes.timeseries.records import Records, Variable
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle.errors import DataError

_AFTERWARDS = re.compile(r"surviv|lengthofstay|^los$|death|died|discharge|outcome|followup|^futime$|censor|expire")
_REFUSED, _TOO_GOOD = 0.995, 0.97
_FEWEST, _FEWEST_OF_A_CLASS, _MOST_CLASSES, _FOLDS = 16, 4, 10, 5


def find_leaks(
    records: Records, train: Cohort, variables: Mapping[str, Any], settings: TimeseriesSettings
) -> list[str]:
    """What may leak the label. What all but gives it is refused, unless `inputs` names it."""
    named = {records.variable_key(name) for name in settings.named_inputs()}
    measure = "AUROC" if train.classes else "correlation"
    last = np.full(len(records.subjects), np.nan)
    for variable in records.variables.values():
        np.fmax.at(last, variable.subjects, variable.times)
    found: list[str] = []
    refused: dict[str, str] = {}
    for key, entry in variables.items():
        name, variable = entry["name"], records.variables[key]
        means = variable.means(len(last))
        strengths = _strengths(variable, train, len(last))
        weaker = [_strength(means, train), _strength(_last_values(variable, len(last)), train)]
        if gives := [how for how, values in strengths.items() if values.min() >= _REFUSED]:
            text = f"{name} all but gives the label{gives[0]}: {measure} {strengths[gives[0]].min():.2f}."
            found.append(text)
            if key not in named:
                refused[name] = text
        elif entry["is_static"] and not variable.levels and _follows(means, last):
            found.append(f"{name} is never before a subject's last observation, and grows with it: it is known later.")
        elif (best := max(values.max() for values in [*weaker, *strengths.values()])) > _TOO_GOOD:
            found.append(f"{name} tells much of the label by itself: {measure} {best:.2f}.")
        elif _AFTERWARDS.search(key):
            found.append(f"{name} sounds like something that is known only later.")
    if refused:
        raise DataError(
            f"{' '.join(list(refused.values())[:5])} Is {few(list(refused))} known only once the label is? "
            f"Then give exclude={','.join([*settings.exclude, *refused])!r}, or a cutoff= that hides it. "
            f"If it is a fair input, give inputs={_with(settings, list(refused))!r}."
        )
    by_length = _strength(last, train)
    if records.cutoff is None and by_length.max() > (0.7 if train.classes else 0.4):
        if by_length.min() >= _REFUSED and "time" not in named:
            raise DataError(
                f"The time of a subject's last observation all but gives the label: {measure} {by_length.min():.2f}. "
                f"Give a cutoff=, at which all are assessed. If it is fair, give inputs={_with(settings, ['time'])!r}."
            )
        found.append("The time of a subject's last observation tells much of the label. With a cutoff it would not.")
    return found


def _last_values(variable: Variable, count: int) -> np.ndarray:
    """For each of `count` subjects; NaN for one without an observation."""
    latest = np.full(count, np.nan)
    np.fmax.at(latest, variable.subjects, variable.times)
    return variable.where(variable.times == latest[variable.subjects]).means(count)


def _with(settings: TimeseriesSettings, names: list[str]) -> str:
    return ",".join([*(settings.inputs or ()), *(f"+{name}" for name in names)])


def _strengths(variable: Variable, cohort: Cohort, count: int) -> dict[str, np.ndarray]:
    """How well it tells each pair of classes apart, or each label, in every way that it may do so."""
    observations = np.bincount(variable.subjects, minlength=count)
    is_seen = observations > 0
    strengths = {" by whether it is there": _strength(is_seen.astype(float), cohort)}
    if not variable.levels:
        means = variable.means(count)
        # Subjects without it count too, as the lowest or the highest: a cost may be given only where there was one.
        ends = np.fmin.reduce(means) - 1, np.fmax.reduce(means) + 1
        views = [np.nan_to_num(means, nan=end) for end in ends]
        views += [means] if is_seen[cohort.places].mean() >= 0.5 else []
        strengths[""] = _best([_strength(view, cohort) for view in views])
    if variable.levels or len(np.unique(variable.values[:10_000])) <= MOST_LEVELS:
        by_levels = [_strength(view, cohort) for view in _level_views(variable, cohort, observations)]
        strengths[""] = _best([*strengths.values(), *by_levels])
    strengths[" by how often it is observed"] = _strength(observations.astype(float), cohort)
    return strengths


def _level_views(variable: Variable, cohort: Cohort, observations: np.ndarray) -> Iterator[np.ndarray]:
    """Numbers for each subject: each level's share of its values, and the label that other subjects' levels suggest."""
    levels, counts = np.unique(variable.values, return_counts=True)
    commonest = levels[np.argsort(-counts, kind="stable")[:MOST_LEVELS]]
    columns = [np.bincount(variable.subjects, variable.values == level, len(observations)) for level in commonest]
    shares = np.column_stack([*columns, observations == 0]) / observations.clip(min=1)[:, None]
    yield from shares.T
    if cohort.classes:
        targets = np.column_stack([cohort.targets == number for number in _common_classes(cohort)] or [cohort.targets])
    else:
        targets = np.where(np.isnan(cohort.targets), np.nanmean(cohort.targets, 0), cohort.targets)
    known, folds = shares[cohort.places], np.arange(len(targets)) % _FOLDS
    guesses = np.full((len(shares), targets.shape[1]), np.nan)
    for fold in range(_FOLDS):
        is_other = folds != fold
        weights = np.linalg.lstsq(known[is_other], targets[is_other] - targets.mean(0), rcond=None)[0]
        guesses[cohort.places[~is_other]] = known[~is_other] @ weights
    yield from guesses.T


def _best(strengths: list[np.ndarray]) -> np.ndarray:
    return np.max(strengths, 0)


def _common_classes(cohort: Cohort) -> list[int]:
    counts = np.bincount(cohort.targets)
    return [n for n in np.argsort(-counts, kind="stable")[:_MOST_CLASSES].tolist() if counts[n] >= _FEWEST_OF_A_CLASS]


def _strength(values: np.ndarray, cohort: Cohort) -> np.ndarray:
    """The AUROC for each pair of classes, or the highest correlation with a label. It is 0 among too few subjects."""
    values = values[cohort.places]
    if not cohort.classes:
        return np.array([max(_correlation(values, targets) for targets in cohort.targets.T)])
    sides = [values[(cohort.targets == number) & np.isfinite(values)] for number in _common_classes(cohort)]
    is_enough = sum(map(len, sides)) >= _FEWEST
    return np.array([_area(*pair) * is_enough for pair in itertools.combinations(sides, 2)] or [0.0])


def _area(first: np.ndarray, second: np.ndarray) -> float:
    if min(len(first), len(second)) < _FEWEST_OF_A_CLASS:
        return 0.0
    ranks = rankdata(np.concatenate([first, second]))[: len(first)]
    area = (ranks.mean() - (len(first) + 1) / 2) / len(second)
    return max(area, 1 - area)


def _correlation(values: np.ndarray, targets: np.ndarray) -> float:
    """Of the values, or of their ranks."""
    is_known = np.isfinite(values + targets)
    pair = np.array([values[is_known], targets[is_known]])
    if is_known.sum() < _FEWEST or not np.ptp(pair, axis=1).all():
        return 0.0
    return max(abs(np.corrcoef(each)[0, 1]) for each in (pair, rankdata(pair, axis=1)))


def _follows(values: np.ndarray, last: np.ndarray) -> bool:
    is_known = np.isfinite(values + last)
    return bool((values[is_known] >= last[is_known]).all()) and _correlation(values, last) > 0.7
