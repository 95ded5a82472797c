"""What a user should know of their tables before trusting a score: above all, what may leak the label."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from treadle import metrics
from treadle._recipes.job import few
from treadle._recipes.timeseries.cohort import Cohort
from treadle._recipes.timeseries.records import Records
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._run.terminal import score_table

_AFTERWARDS = re.compile(r"surviv|lengthofstay|^los$|death|died|discharge|outcome|followup|^futime$|censor|expire")
_TOO_GOOD, _TELLING, _FEWEST = 0.97, 0.7, 20


def about(records: Records, train: Cohort, variables: Mapping[str, Any], settings: TimeseriesSettings) -> Iterator[str]:
    ends = [np.nanmin(own.times) for own in records.variables.values() if np.isfinite(own.times).any()]
    ends += [np.nanmax(own.times) for own in records.variables.values() if np.isfinite(own.times).any()]
    if ends:
        yield f"The times that are used run from {min(ends):g} to {max(ends):g}."
    if records.passed_over:
        yield f"Not used, unless inputs names them: {few(records.passed_over)}."
    if unseen := [own.name for key, own in records.variables.items() if key not in variables]:
        when = "" if settings.cutoff is None else " by the cutoff"
        yield f"Not used, since no training subject has them{when}: {few(unseen)}."
    for key, entry in variables.items():
        if (count := len(records.variables[key].levels or ())) > 2 * len(entry.get("levels", ())) > 32:
            yield f"{entry['name']} has {count:,} different texts, of which only the commonest are told apart."
    for leak in _leaks(records, train, variables, has_cutoff=settings.cutoff is not None):
        yield f"Warning, this may leak the label: {leak}"


def variables_table(records: Records, variables: Mapping[str, Any]) -> str:
    rows: dict[str, dict[str, float]] = {}
    ends = ["lowest", "median", "highest"]
    for key, entry in variables.items():
        own = records.variables[key]
        name = own.name + " (static)" * entry["is_static"] + (f" ({len(entry['levels'])} levels)" if own.levels else "")
        rows[name] = {"observations": len(own.values), "subjects": len(np.unique(own.subjects))}
        if not own.levels:
            rows[name] |= zip(ends, np.percentile(own.values, (0, 50, 100)).tolist(), strict=True)
    return score_table(rows, ["observations", "subjects", *ends], "variable")


def _leaks(records: Records, cohort: Cohort, variables: Mapping[str, Any], *, has_cutoff: bool) -> Iterator[str]:
    last = np.full(len(records.subjects), np.nan)
    for own in records.variables.values():
        np.fmax.at(last, own.subjects, own.times)
    for key, entry in variables.items():
        name, means = entry["name"], records.variables[key].means(len(last))
        if entry["is_static"] and _follows(means, last):
            yield f"{name} is never before a subject's last observation, and grows with it: it is known only later."
        elif (strength := _strength(means, cohort)) > _TOO_GOOD:
            yield f"{name} all but gives the label: {'AUROC' if cohort.classes else 'correlation'} {strength:.2f}."
        elif _AFTERWARDS.search(key):
            yield f"{name} sounds like something that is known only later."
    if not has_cutoff and _strength(last, cohort) > (_TELLING if cohort.classes else 0.4):
        yield "The time of a subject's last observation tells much of the label. With a cutoff it would not."


def _follows(values: np.ndarray, last: np.ndarray) -> bool:
    values, last = values[np.isfinite(values + last)], last[np.isfinite(values + last)]
    is_later = len(last) >= _FEWEST and (values >= last).all() and np.ptp(values) > 0 and np.ptp(last) > 0
    return bool(is_later and np.corrcoef(values, last)[0, 1] > 0.7)


def _strength(values: np.ndarray, cohort: Cohort) -> float:
    values, targets = values[cohort.places], cohort.targets
    is_known = np.isfinite(values) & (np.isfinite(targets).all(1) if targets.ndim > 1 else True)
    values, targets = values[is_known], targets[is_known]
    if len(values) < _FEWEST or not np.ptp(values):
        return 0.0
    if not cohort.classes:
        return max((abs(np.corrcoef(values, own)[0, 1]) for own in targets.T if np.ptp(own)), default=0.0)
    sides = [targets == number for number in range(len(cohort.classes))]
    areas = [metrics.AUROC()(values, side.astype(int)) for side in sides if 5 <= side.sum() <= len(side) - 5]
    return max((max(area, 1 - area) for area in areas), default=0.0)
