"""The learning-rate finder: the range test of Smith (2017).

It raises the learning rate at every step, sees where the loss turns, and then undoes all of that training.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from treadle import _seeding
from treadle._data.batch import Batch, MicroBatch
from treadle._data.feeds import Feed
from treadle._engine.resume.signature import refuse_lazy_layers
from treadle._engine.trainer_state import TrainerState
from treadle._scoring.accumulator import BatchLosses, MetricAccumulator, RunningMeans
from treadle._step.model_calls import restoring_attributes
from treadle._step.objective import ForwardOutput, Objective
from treadle._step.updater import UpdateHooks, Updater
from treadle.callbacks import Freeze, Loop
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
    trainer: Loop, state: TrainerState, feed: Feed, seed: int, *, low: float, high: float, steps: int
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
    state.changes.notice_new_groups()
    refuse_lazy_layers(state.strategy.objective.model)
    learning_rates = np.geomspace(low, high, steps).tolist()
    losses: list[float] = []
    moving_average = 0.0
    with _training_undone(state), feed.rewinding(), closing(feed.training_batches(0, 0)) as batches:
        _freeze_as_at_first_step(trainer, state)
        usable_batches = (batch for batch in batches if not batch.micro_batches[0].is_empty)
        for step, (learning_rate, batch) in enumerate(zip(learning_rates, usable_batches, strict=False), 1):
            loss = _train_step(state, batch, seed, step, lr_factor=learning_rate / float(base_lr))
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


def _freeze_as_at_first_step(trainer: Loop, state: TrainerState) -> None:
    """Of the callbacks, only those that freeze layers take part."""
    for callback in state.callbacks.named.values():
        if isinstance(callback, Freeze):
            callback.on_start(trainer)
            callback.on_batch(trainer)


def _train_step(state: TrainerState, batch: Batch, seed: int, step: int, *, lr_factor: float) -> float:
    """Update the weights, and return the batch's mean loss over all the processes."""
    objective = state.strategy.objective
    accumulator = MetricAccumulator({}, objective.device, is_sum=objective.is_sum)
    local_losses: list[BatchLosses] = []

    def record(micro_batch: MicroBatch, output: ForwardOutput) -> None:
        local_losses.append(accumulator.add_micro_batch(micro_batch, output).on_host())

    state.updater.update(batch.micro_batches, seed, step, lr_factor, UpdateHooks(record, lambda: None))
    losses_by_rank = state.strategy.world.gather(local_losses)
    return RunningMeans(losses for rank_losses in losses_by_rank for losses in rank_losses).values()["loss"]


@contextmanager
def _training_undone(state: TrainerState) -> Iterator[None]:
    """Set up for training. Afterwards put back the weights, the modules' attributes, the optimizers and the RNGs."""
    objective = state.strategy.objective
    optimizers = state.updater.optimizers
    with _updater_restored(state.updater), _weights_restored(objective):
        try:
            with (
                _seeding.preserving_rng(objective.device),
                state.changes.variables.preserved(),
                restoring_attributes(objective),
            ):
                optimizers.train()
                with state.training_mode.during_fit():
                    state.strategy.start()
                    try:
                        yield
                    finally:
                        optimizers.train(False)
        finally:
            state.strategy.close()


@contextmanager
def _weights_restored(objective: Objective) -> Iterator[None]:
    """Put back the parameters, their gradients and the buffers."""
    saved = [(param, param.detach().clone(), param.grad) for param in objective.parameters()]
    restore_buffers = objective.snapshot_buffers()
    try:
        yield
    finally:
        restore_buffers()
        for param, values, grad in saved:
            param.detach().copy_(values)
            param.grad = grad


@contextmanager
def _updater_restored(updater: Updater) -> Iterator[None]:
    """Turn the EMA and `halve_on_oom` off meanwhile, and put back the optimizers and the loss scaler."""
    optimizers = updater.optimizers
    saved_states = []
    for optimizer in optimizers.all:
        saved_states.append({param: copy.deepcopy(moments) for param, moments in optimizer.state.items()})
    saved_groups = []
    for group in optimizers.groups:
        saved_groups.append({key: copy.deepcopy(value) for key, value in group.items() if key != "params"})
    saved_scaler = updater.scaler.state_dict()
    ema = updater.ema
    can_retry = updater.retries_on_oom
    updater.ema = None
    updater.retries_on_oom = False
    try:
        yield
    finally:
        for optimizer, saved_state in zip(optimizers.all, saved_states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(saved_state)
        for group, saved_group in zip(optimizers.groups, saved_groups, strict=True):
            group.update(saved_group)
        updater.scaler.load_state_dict(saved_scaler)
        updater.ema = ema
        updater.retries_on_oom = can_retry
