"""Permutation importance: how much the loss rises when each subject has one variable of another subject's."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import t as student_t
from torch import Tensor

from treadle.errors import DataError

from .dataset import Series, SubjectDataset
from .encoding import channel_names
from .facts import TimeseriesFacts

ASSESSMENT_TIME = "(time of the assessment)"
"""The name of the one input that is no variable. Without a cut-off, it is the time of a subject's last observation."""

_MAX_SUBJECTS = 2000
_PREDICTIONS_PER_VARIABLE = 1600
_MIN_SHUFFLES = 2
_MAX_SHUFFLES = 10
_MIN_GROUPS = 3
_LEAST_PROBABILITY = 1e-12


class VariableImportance(NamedTuple):
    """What shuffling one variable does."""

    name: str
    loss_increase: float
    low: float
    """With `high`, the 95% interval of `loss_increase`, over groups of related subjects."""
    high: float
    shuffle_std: float
    """The standard deviation of `loss_increase` from one shuffle to the next."""
    score_change: float
    """Of the headline score."""


class _Input(NamedTuple):
    name: str
    is_static: bool
    channels: np.ndarray
    """A mask of its channels, among the static or the time-varying ones."""


class Shuffled(NamedTuple):
    """What shuffling each variable does to one model, by the variable's name."""

    groups: list[str]
    """The group of each subject that was used."""
    loss_increases: dict[str, np.ndarray]
    """Each of shape (shuffles, subjects)."""
    score_changes: dict[str, float]


def shuffle_variables(
    dataset: SubjectDataset,
    facts: TimeseriesFacts,
    predict: Callable[[Sequence[Series]], Tensor],
    score: Callable[[Tensor, np.ndarray], float],
    num_pooled: int,
) -> Shuffled:
    """Predict the subjects as they are, and again with each variable shuffled among them.

    Args:
        dataset: Labelled subjects.
        facts: The model's facts.
        predict: Gives the classes' probabilities, or the values in the labels' units.
        score: The headline score, from predictions and their targets.
        num_pooled: The subjects of all data sets whose results will be pooled. The more, the fewer shuffles.
    """
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(dataset))[: math.ceil(len(dataset) * _MAX_SUBJECTS / num_pooled)]
    series_by_index = {index: dataset[index] for index in chosen.tolist()}
    indices = sorted(series_by_index, key=lambda index: len(series_by_index[index].ages))  # so that batches pad little
    subjects = [series_by_index[index] for index in indices]
    targets = dataset.targets[indices]
    num_shuffles = int(np.clip(_PREDICTIONS_PER_VARIABLE // num_pooled, _MIN_SHUFFLES, _MAX_SHUFFLES))
    shuffles = [_derangement(len(subjects), rng) for _ in range(num_shuffles)]

    predictions = predict(subjects)
    losses = _losses(predictions, targets, facts)
    headline = score(predictions, targets)
    result = Shuffled([dataset.sample_group(index) for index in indices], {}, {})
    for variable in _inputs(facts):
        increases = []
        changes = []
        for donors in shuffles:
            pairs = zip(subjects, donors, strict=True)
            shuffled = predict([_with_variable_of(subject, subjects[donor], variable) for subject, donor in pairs])
            increases.append(_losses(shuffled, targets, facts) - losses)
            changes.append(score(shuffled, targets) - headline)
        result.loss_increases[variable.name] = np.array(increases)
        result.score_changes[variable.name] = float(np.mean(changes))
    return result


def pooled_importance(parts: Sequence[Shuffled]) -> list[VariableImportance]:
    """Return each variable's importance, the greatest first. To a model that lacks a variable, it has none."""
    groups = np.unique([group for part in parts for group in part.groups], return_inverse=True)[1]
    if groups.max() + 1 < _MIN_GROUPS:
        raise DataError(
            f"The importance needs {_MIN_GROUPS} independent subjects or groups, and this split has {groups.max() + 1}."
        )
    sizes = [len(part.groups) for part in parts]
    zeros = [np.zeros_like(next(iter(part.loss_increases.values()))) for part in parts]
    results = []
    for name in dict.fromkeys(name for part in parts for name in part.loss_increases):
        increases = np.hstack([part.loss_increases.get(name, zero) for part, zero in zip(parts, zeros, strict=True)])
        mean, low, high = _mean_with_interval(increases.mean(0), groups)
        shuffle_std = float(increases.mean(1).std(ddof=1))
        score_change = float(np.average([part.score_changes.get(name, 0) for part in parts], weights=sizes))
        results.append(VariableImportance(name, mean, low, high, shuffle_std, score_change))
    return sorted(results, key=lambda result: -result.loss_increase)


def _with_variable_of(subject: Series, donor: Series, variable: _Input) -> Series:
    """Return a subject with all the donor's observations of one variable, each as long before the assessment.

    So it counts too whether, when and how often the variable was observed.
    """
    if variable.is_static:
        return subject._replace(static=torch.where(torch.from_numpy(variable.channels), donor.static, subject.static))
    own = np.where(variable.channels, np.float32("nan"), subject.values.numpy())
    given = donor.values.numpy()[:, variable.channels]
    is_own_step = ~np.isnan(own).all(1)
    is_given_step = ~np.isnan(given).all(1)
    ages = np.concatenate([subject.ages.numpy()[is_own_step], donor.ages.numpy()[is_given_step]])
    times, steps = np.unique(-ages, return_inverse=True)
    own_steps, given_steps = np.split(steps, [is_own_step.sum()])
    values = np.full((len(times), own.shape[1]), np.nan, np.float32)
    values[own_steps] = own[is_own_step]
    values[given_steps[:, None], np.flatnonzero(variable.channels)] = given[is_given_step]
    return subject._replace(ages=torch.from_numpy(-times), values=torch.from_numpy(values))


def _inputs(facts: TimeseriesFacts) -> Iterator[_Input]:
    """Yield each variable with all its channels, and the time of the assessment if that differs between subjects."""
    encodings = facts["variables"]
    static_keys = [*channel_names(encodings, static=True), None]
    changing_keys = channel_names(encodings, static=False)
    for key, encoding in encodings.items():
        keys = static_keys if encoding["is_static"] else changing_keys
        yield _Input(encoding["name"], encoding["is_static"], np.array([other == key for other in keys]))
    if facts["cutoff"] is None and changing_keys:
        yield _Input(ASSESSMENT_TIME, True, np.array([key is None for key in static_keys]))


def _derangement(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation that moves every index."""
    order = rng.permutation(count)
    donors = np.empty_like(order)
    donors[order] = np.roll(order, 1)
    return donors


def _losses(predictions: Tensor, targets: np.ndarray, facts: TimeseriesFacts) -> np.ndarray:
    """Return each subject's cross-entropy, or its mean squared error in the labels' standard deviations."""
    values = predictions.double().numpy()
    if facts["classes"]:
        return -np.log(values[np.arange(len(targets)), targets].clip(min=_LEAST_PROBABILITY))
    is_labelled = ~np.isnan(targets)
    errors = np.where(is_labelled, (values - targets) / facts["target_scales"][1], 0)
    return np.square(errors).sum(1) / is_labelled.sum(1).clip(min=1)


def _mean_with_interval(values: np.ndarray, groups: np.ndarray) -> tuple[float, float, float]:
    """Return the mean and the ends of its 95% interval, by Student's t with a cluster-robust standard error."""
    mean = float(values.mean())
    residuals = np.bincount(groups, values - mean)
    num_groups = len(residuals)
    standard_error = np.sqrt(np.square(residuals).sum() * num_groups / (num_groups - 1)) / len(values)
    half_width = float(student_t.ppf(0.975, num_groups - 1) * standard_error)
    return mean, mean - half_width, mean + half_width
