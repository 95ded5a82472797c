"""The range test of Smith (2017): raise the rate at every step, and see where the loss turns."""

import copy
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import _seeding
from treadle._data.feeds import Feed
from treadle._data.streams.stream import rewinding
from treadle._engine.resume.signature import describe_tensors
from treadle._engine.trainer_state import TrainerState
from treadle._scoring.accumulator import BatchLosses, MetricAccumulator, RunningMeans
from treadle._step.model_calls import keeping_attributes
from treadle._step.updater import UpdateHooks
from treadle.callbacks import Freeze
from treadle.errors import NonFiniteError, SettingError, warn

_SMOOTHING, _SETTLING = 0.8, 5


@dataclass(frozen=True)
class RateTest:
    rate: float
    """The suggestion: a tenth of the rate at which the loss was lowest."""
    rates: list[float]
    losses: list[float]
    """Smoothed."""


def range_test(
    trainer: Any, state: TrainerState, feed: Feed, seed: int, low: float, high: float, steps: int
) -> RateTest:
    own = state.updater.optimizers.groups[0].get("lr")
    if not own:
        raise SettingError(f"The range test scales the optimizer's rate, which must be above 0, not {own}.")
    if not (0 < low < high < math.inf and steps >= 2 * _SETTLING):
        raise SettingError(
            f"The range test needs 0 < low < high and {2 * _SETTLING} steps or more, and was given low={low}, "
            f"high={high}, steps={steps}."
        )
    state.changes.notice_new_groups()
    describe_tensors(state.strategy.objective.model)  # refuses lazy layers
    rates, losses, smooth = np.geomspace(low, high, steps).tolist(), list[float](), 0.0
    freezes = [callback for callback in state.callbacks.named.values() if isinstance(callback, Freeze)]
    with _undone(state), rewinding(feed), closing(feed.epochs(0, 0)) as batches:
        for freeze in freezes:
            freeze.on_start(trainer)
            freeze.on_batch(trainer)
        usable = (batch for batch in batches if not batch.parts[0].is_empty)
        for step, (rate, batch) in enumerate(zip(rates, usable, strict=False), 1):
            loss = _loss_of_step(state, batch.parts, seed, step, rate / float(own))
            if not math.isfinite(loss):
                break
            smooth = _SMOOTHING * smooth + (1 - _SMOOTHING) * loss
            losses.append(smooth / (1 - _SMOOTHING**step))
            if step > 2 * _SETTLING and losses[-1] > losses[_SETTLING] + abs(losses[_SETTLING]):
                break
    if len(losses) <= _SETTLING:
        raise NonFiniteError(f"The loss was not finite at step {len(losses) + 1}, at a rate of only {rate:.2g}.")
    lowest = _SETTLING + int(np.argmin(losses[_SETTLING:]))
    if losses[lowest] > losses[_SETTLING] - 0.05 * abs(losses[_SETTLING]):
        warn("The loss hardly fell at any rate, so the suggestion means little. More steps may help.")
    return RateTest(float(f"{rates[lowest] / 10:.2g}"), rates[: len(losses)], losses)


def _loss_of_step(state: TrainerState, parts: Any, seed: int, step: int, factor: float) -> float:
    objective, entries = state.strategy.objective, list[BatchLosses]()
    accumulator = MetricAccumulator({}, objective.device, is_sum=objective.is_sum)
    listeners = UpdateHooks(
        lambda part, outcome: entries.append(accumulator.take(part, outcome).on_host()), lambda: None
    )
    state.updater.update(parts, seed, step, factor, listeners)
    return RunningMeans(entry for own in state.strategy.world.gather(entries) for entry in own).values()["loss"]


@contextmanager
def _undone(state: TrainerState) -> Iterator[None]:
    """Put back the weights, the modules' attributes, the optimizers and the generators."""
    objective, updater = state.strategy.objective, state.updater
    tensors = [(own, own.detach().clone()) for own in objective.parameters()]
    put_back_buffers = objective.copy_buffers()
    gradients = [(parameter, parameter.grad) for parameter in objective.parameters()]
    moments = [
        {parameter: copy.deepcopy(own) for parameter, own in each.state.items()} for each in updater.optimizers.all
    ]
    groups = [
        {key: copy.deepcopy(v) for key, v in group.items() if key != "params"} for group in updater.optimizers.groups
    ]
    scaler, ema, can_retry = updater.scaler.state_dict(), updater.ema, updater.can_retry
    updater.ema, updater.can_retry = None, False
    try:
        with _seeding.preserved(objective.device), state.changes.variables.preserved(), keeping_attributes(objective):
            updater.optimizers.train()
            with state.mode.entered():
                state.strategy.start()
                try:
                    yield
                finally:
                    updater.optimizers.train(False)
    finally:
        state.strategy.close()
        put_back_buffers()
        for own, before in tensors:
            own.detach().copy_(before)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for optimizer, saved in zip(updater.optimizers.all, moments, strict=True):
            optimizer.state.clear()
            optimizer.state.update(saved)
        for group, settings in zip(updater.optimizers.groups, groups, strict=True):
            group.update(settings)
        updater.scaler.load_state_dict(scaler)
        updater.ema, updater.can_retry = ema, can_retry
