"""The learning-rate finder: the range test of Smith (2017).

It raises the learning rate at every step, sees where the loss turns, and then undoes all of that training.
"""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from treadle._data.feeds import Feed
from treadle._engine.diagnostics.trial import bare_training, has_samples, trial_step
from treadle._engine.trainer_state import TrainerState
from treadle._scoring.accumulator import MetricAccumulator
from treadle.callbacks import Loop
from treadle.errors import NonFiniteError, SettingError, warn

_SMOOTHING = 0.8
_NOISY_STEPS = 5
"""The first smoothed losses rest on too few batches to be compared."""
_MIN_STEPS = 2 * _NOISY_STEPS


@dataclass(frozen=True)
class LRFinderResult:
    """What `Trainer.find_rate` returns."""

    rate: float
    """The suggested learning rate: a tenth of the one at which the loss was lowest."""
    rates: list[float]
    """The learning rate of each step."""
    losses: list[float]
    """The smoothed loss of each step."""


def find_learning_rate(
    trainer: Loop, state: TrainerState, feed: Feed, *, low: float, high: float, steps: int
) -> LRFinderResult:
    """Train for up to `steps` steps at learning rates from `low` to `high`, and leave everything as it was."""
    base_lr = state.updater.optimizers.groups[0].get("lr")
    if not base_lr:
        raise SettingError(
            f"The range test scales the optimizer's learning rate, which must be above 0, not {base_lr}."
        )
    if not (0 < low < high < math.inf and steps >= _MIN_STEPS):
        raise SettingError(
            f"The range test needs 0 < low < high and {_MIN_STEPS} steps or more, and was given low={low}, "
            f"high={high}, steps={steps}."
        )
    objective = state.strategy.objective
    learning_rates = np.geomspace(low, high, steps).tolist()
    losses: list[float] = []
    moving_average = 0.0
    with bare_training(trainer, state), feed.leaving_no_trace(), closing(feed.training_batches(0, 0)) as batches:
        usable_batches = (batch for batch in batches if has_samples(state, batch))
        for step, (learning_rate, batch) in enumerate(zip(learning_rates, usable_batches, strict=False), 1):
            accumulator = MetricAccumulator({}, objective.device, is_sum=objective.is_sum)
            loss = trial_step(state, batch, step, accumulator, lr_factor=learning_rate / float(base_lr))["loss"]
            if not math.isfinite(loss):
                break
            moving_average = _SMOOTHING * moving_average + (1 - _SMOOTHING) * loss
            losses.append(moving_average / (1 - _SMOOTHING**step))  # corrects the bias towards the initial 0
            if step > _MIN_STEPS and _has_doubled(losses):
                break
    if len(losses) <= _NOISY_STEPS:
        raise NonFiniteError(
            f"The loss was not finite at step {len(losses) + 1}, at a learning rate of only {learning_rate:.2g}."
        )
    return _suggest(learning_rates[: len(losses)], losses)


def _has_doubled(losses: list[float]) -> bool:
    first = losses[_NOISY_STEPS]
    return losses[-1] > first + abs(first)


def _suggest(learning_rates: list[float], losses: list[float]) -> LRFinderResult:
    first = losses[_NOISY_STEPS]
    best_index = _NOISY_STEPS + int(np.argmin(losses[_NOISY_STEPS:]))
    if losses[best_index] > first - 0.05 * abs(first):
        warn("The loss hardly fell at any learning rate, so the suggestion means little. More steps may help.")
    suggestion = float(f"{learning_rates[best_index] / 10:.2g}")
    return LRFinderResult(suggestion, learning_rates, losses)
