"""From variables to the model's channels, by what the training subjects alone show."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from treadle._recipes.labels import label_key
from treadle._recipes.timeseries.identifiers import (
    has_personal_heading,
    is_identifying_text,
    is_record_number,
    shared_levels,
)
from treadle._recipes.timeseries.layout import PERSON
from treadle._recipes.timeseries.records import Records, Variable, key_of
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.timeline import are_staggered, spread_within
from treadle._tables import column_key
from treadle.errors import DataError, SettingError

_KNOTS = 65


def learn_encoding(records: Records, train: np.ndarray, settings: TimeseriesSettings) -> dict[str, Any]:
    """The facts: each variable's levels, or the line from its values to the model's; and the scales of time.

    Variables that turn out to identify subjects are moved to `records.identifiers`.
    """
    is_train = np.isin(np.arange(len(records.subjects)), train)
    people = _people(records)
    variables, coverage = {}, {}
    steps = []
    for key, whole in list(records.variables.items()):
        own = whole.where(is_train[whole.subjects])
        if not len(own.values):
            continue
        if _identifies(own, people, settings):
            records.identifiers.append(records.variables.pop(key).name)
            continue
        low, high = np.full(len(is_train), np.inf, np.float32), np.full(len(is_train), -np.inf, np.float32)
        np.minimum.at(low, own.subjects, own.values)
        np.maximum.at(high, own.subjects, own.values)
        # One that never changes is static, unless it is the same for all: then it tells by when it is observed.
        is_static = bool(np.isnan(own.times).all() or (not (high > low).any() and np.ptp(own.values) > 0))
        entry: dict[str, Any] = {"name": own.name, "is_static": is_static}
        if own.levels is None:
            entry["line"] = _line(own.values.astype(np.float64), settings.normalise)
        else:
            entry["levels"] = sorted((own.levels[level] for level in shared_levels(own, people)), key=str.casefold)
        variables[key] = entry
        coverage[key] = round(float(np.isfinite(low).sum() / len(train)), 4)
        if not is_static:
            is_sampled = np.isin(own.subjects, train[:2000]) & ~np.isnan(own.times)
            steps.append(np.column_stack([own.subjects[is_sampled], own.times[is_sampled]]))
    if not variables:
        raise DataError("The training subjects have no observations that can be used.")
    subjects, times = np.unique(np.concatenate([np.empty((0, 2)), *steps]), axis=0).T
    gaps = np.diff(times)[np.diff(subjects) == 0]
    clock = [times.mean() if len(times) else 0, times.std() if len(gaps) else 1, gaps.mean() if len(gaps) else 1]
    scales = dict(zip(("mean", "spread", "gap"), map(float, clock), strict=True))
    if are_staggered(subjects.astype(int), times):  # ages within a series would vanish beside the calendar's spread
        scales["age"] = spread_within(subjects.astype(int), times)
    return {"variables": variables, "coverage": coverage, "clock": scales}


def _people(records: Records) -> np.ndarray:
    """A number for each subject, which those of one person share."""
    is_personal = column_key(records.group or "") in PERSON
    groups = records.notes.get(column_key(records.group or "")) if is_personal else None
    names = [label_key(group) if group else f" {place}" for place, group in enumerate(groups or ())]
    return np.unique(names or records.subjects, return_inverse=True)[1]


def _identifies(variable: Variable, people: np.ndarray, settings: TimeseriesSettings) -> bool:
    """The user may vouch for numbers, and for levels that many share, but not for names."""
    is_named = key_of(variable.name) in map(key_of, [*settings.named_inputs(), *settings.categorical])
    if variable.levels is None:
        return not is_named and is_record_number(variable)
    if not is_named:
        return is_identifying_text(variable, people)
    if not shared_levels(variable, people) or (has_personal_heading(variable.name) and len(variable.levels) > 2):
        raise SettingError(
            f"{variable.name} tells who a subject is, so it cannot be an input: the model would hold its texts. "
            "Take it out of inputs and categorical."
        )
    return False


def channel_names(variables: Mapping[str, Any], *, static: bool) -> list[str]:
    """For each channel, the key of its variable."""
    return [key for key, own in variables.items() if own["is_static"] == static for _ in own.get("levels", [0])]


def channels(records: Records, variables: Mapping[str, Any], *, static: bool) -> Iterator[Variable | None]:
    """In order, with `None` for one that this data lacks. A level's channel is 1 where it is seen, and else 0."""
    for key, entry in variables.items():
        own = records.variables.get(key)
        for level in entry.get("levels", [None]) if entry["is_static"] == static else ():
            if own is None:
                yield None
            elif level is None:
                yield Variable(own.name, own.subjects, own.times, _along(own.values, entry["line"]), None)
            else:
                number = own.levels.index(level) if own.levels and level in own.levels else -1
                yield Variable(own.name, own.subjects, own.times, (own.values == number).astype(np.float32), None)


def _line(values: np.ndarray, kind: str) -> list[list[float]]:
    if kind == "standard":
        inner = values.clip(*np.percentile(values, (0.5, 99.5)))
        return [(inner.mean() + (inner.std() or 1) * np.array([-8, 8])).tolist(), [-8, 8]]
    shares = np.linspace(0.002, 0.998, _KNOTS)
    knots, places = np.unique(np.quantile(values, shares), return_inverse=True)
    return [knots.tolist(), ndtri(np.bincount(places, shares) / np.bincount(places)).tolist()]


def _along(values: np.ndarray, line: list[list[float]]) -> np.ndarray:
    return np.interp(values, line[0], line[1]).astype(np.float32)
