"""From variables to the model's channels, by what the training subjects alone show."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from treadle._recipes.timeseries.identifiers import shared_levels
from treadle._recipes.timeseries.records import Records, Variable
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.timeline import are_staggered, spread_within
from treadle.errors import DataError

_KNOTS = 65


def learn_encoding(
    records: Records, train: np.ndarray, people: np.ndarray, settings: TimeseriesSettings
) -> dict[str, Any]:
    """The facts: each variable's levels, or the line from its values to the model's; and the scales of time.

    `people` has a number for each subject, which those of one person share.
    """
    is_train = np.isin(np.arange(len(records.subjects)), train)
    variables, coverage = {}, {}
    steps = []
    for key, whole in records.variables.items():
        own = whole.where(is_train[whole.subjects])
        if not len(own.values):
            continue
        is_static = own.is_static(len(is_train))
        entry: dict[str, Any] = {"name": own.name, "is_static": is_static}
        if own.levels is None:
            entry["line"] = _line(own.values.astype(np.float64), settings.normalise)
        elif shared := shared_levels(own, people):
            entry["levels"] = sorted((own.levels[level] for level in shared), key=str.casefold)
        else:
            continue
        variables[key] = entry
        coverage[key] = round(len(np.unique(own.subjects)) / len(train), 4)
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
