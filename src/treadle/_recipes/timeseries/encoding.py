"""From variables to the model's channels, by what the training subjects alone show."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from treadle._recipes.timeseries.records import Records, Variable
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle.errors import DataError

_KNOTS, _MOST_LEVELS = 65, 32


def learn_encoding(records: Records, train: np.ndarray, settings: TimeseriesSettings) -> dict[str, Any]:
    """The facts: each variable's levels, or the line from its values to the model's; and the scales of time."""
    is_train, variables, steps = np.isin(np.arange(len(records.subjects)), train), {}, []
    for key, whole in records.variables.items():
        own = whole.where(is_train[whole.subjects])
        if not len(own.values):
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
            counts = Counter(own.values.astype(int).tolist())
            commonest = sorted(counts, key=lambda level: (-counts[level], own.levels and own.levels[level]))
            entry["levels"] = sorted(own.levels[level] for level in commonest[:_MOST_LEVELS])
        variables[key] = entry
        if not is_static:
            is_sampled = np.isin(own.subjects, train[:2000]) & ~np.isnan(own.times)
            steps.append(np.column_stack([own.subjects[is_sampled], own.times[is_sampled]]))
    if not variables:
        raise DataError("The training subjects have no observations that can be used.")
    subjects, times = np.unique(np.concatenate([np.empty((0, 2)), *steps]), axis=0).T
    gaps = np.diff(times)[np.diff(subjects) == 0]
    clock = [times.mean() if len(times) else 0, times.std() if len(gaps) else 1, gaps.mean() if len(gaps) else 1]
    return {"variables": variables, "clock": dict(zip(("mean", "spread", "gap"), map(float, clock), strict=True))}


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
