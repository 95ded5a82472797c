"""Encoding variables as the model's channels: normalised numbers and one-hot levels, fitted on training subjects."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import ndtri

from treadle.errors import DataError

from .facts import Encodings, TimeseriesFacts, VariableEncoding
from .identifiers import shared_levels
from .records import Records, Variable
from .settings import TimeseriesSettings
from .timeline import are_staggered, std_within_subjects

MAX_STANDARD_SCORE = 8
"""Standardised inputs are clipped to this many standard deviations."""

_NUM_QUANTILES = 65
_MAX_SUBJECTS_FOR_TIME_SCALES = 2000


def fit_encoding(
    records: Records, train: np.ndarray, people: np.ndarray, settings: TimeseriesSettings
) -> TimeseriesFacts:
    """Return the facts `variables` (the encodings), `coverage`, `levels_are_shared` and `clock`.

    Args:
        records: All subjects' records.
        train: The indices of the training subjects.
        people: A number for each subject, which those of one person share.
        settings: The recipe's settings.
    """
    is_train = np.isin(np.arange(len(records.subjects)), train)
    encodings = {}
    coverage = {}
    steps = []
    for key in records.variables:
        variable = records.variables[key].where(is_train[records.variables[key].subjects])
        if not len(variable.values):
            continue
        is_static = variable.is_static(len(records.subjects))
        encoding: VariableEncoding = {"name": variable.name, "is_static": is_static}
        if variable.levels is None:
            encoding["line"] = _fit_normalisation(variable.values.astype(np.float64), settings.normalise)
        elif shared := shared_levels(variable, people):
            encoding["levels"] = sorted((variable.levels[level] for level in shared), key=str.casefold)
        else:
            continue
        encodings[key] = encoding
        coverage[key] = round(len(np.unique(variable.subjects)) / len(train), 4)
        if not is_static:
            is_sampled = np.isin(variable.subjects, train[:_MAX_SUBJECTS_FOR_TIME_SCALES]) & ~np.isnan(variable.times)
            steps.append(np.column_stack([variable.subjects[is_sampled], variable.times[is_sampled]]))
    if not encodings:
        raise DataError("The training subjects have no observations that can be used.")
    return {"variables": encodings, "coverage": coverage, "levels_are_shared": True, "clock": _fit_time_scales(steps)}


def channel_names(encodings: Encodings, *, static: bool) -> list[str]:
    """Return, for each static or each time-varying channel, the key of its variable."""
    names = []
    for key, encoding in encodings.items():
        if encoding["is_static"] == static:
            num_channels = len(encoding["levels"]) if "levels" in encoding else 1
            names += [key] * num_channels
    return names


def encode_channels(records: Records, encodings: Encodings, *, static: bool) -> Iterator[Variable | None]:
    """Yield each channel's encoded observations in the order of `channel_names`, or `None` if the data lacks it."""
    for key, encoding in encodings.items():
        if encoding["is_static"] != static:
            continue
        variable = records.variables.get(key)
        for level in encoding.get("levels", [None]):
            if variable is None:
                yield None
                continue
            if level is None:
                knots, normalised = encoding["line"]
                values = np.interp(variable.values, knots, normalised)
            else:
                code = variable.levels.index(level) if variable.levels and level in variable.levels else -1
                values = variable.values == code
            yield variable._replace(values=values.astype(np.float32), levels=None)


def _fit_normalisation(values: np.ndarray, method: str) -> list[list[float]]:
    """Return a piecewise linear map, as the raw values of its knots and their normalised values."""
    if method == "standard":
        clipped = values.clip(*np.percentile(values, (0.5, 99.5)))
        limits: list[float] = [-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE]
        return [(clipped.mean() + (clipped.std() or 1) * np.array(limits)).tolist(), limits]
    probabilities = np.linspace(0.002, 0.998, _NUM_QUANTILES)
    knots, knot_indices = np.unique(np.quantile(values, probabilities), return_inverse=True)
    mean_probabilities = np.bincount(knot_indices, probabilities) / np.bincount(knot_indices)  # of tied quantiles
    return [knots.tolist(), ndtri(mean_probabilities).tolist()]


def _fit_time_scales(steps: Sequence[np.ndarray]) -> dict[str, float]:
    """Return the times' `mean` and `spread`, and the mean `gap` between steps. `steps` has rows of subject and time."""
    subjects, times = np.unique(np.concatenate([np.empty((0, 2)), *steps]), axis=0).T
    subjects = subjects.astype(int)
    gaps = np.diff(times)[np.diff(subjects) == 0]
    scales = {
        "mean": float(times.mean()) if len(times) else 0.0,
        "spread": float(times.std()) if len(gaps) else 1.0,
        "gap": float(gaps.mean()) if len(gaps) else 1.0,
    }
    if are_staggered(subjects, times):  # ages within a series would vanish beside the calendar's spread
        scales["age"] = std_within_subjects(subjects, times)
    return scales
