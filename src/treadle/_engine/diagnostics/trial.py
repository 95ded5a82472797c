"""Training that leaves no trace, for the dry run, the learning-rate finder and overfitting one batch."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from treadle import _seeding
from treadle._checkpoint.shards import local_shard
from treadle._data.batch import Batch, MicroBatch
from treadle._engine.callback_list import CallbackList
from treadle._engine.resume.signature import refuse_lazy_layers
from treadle._engine.trainer_state import TrainerState
from treadle._scoring.accumulator import MetricAccumulator, Scores
from treadle._step.batch_losses import BatchLosses
from treadle._step.ema import WeightEMA
from treadle._step.model_calls import restoring_vars
from treadle._step.objective import Objective
from treadle._step.optimizers import Optimizers
from treadle._step.result import ForwardOutput
from treadle._step.updater import UpdateHooks, Updater
from treadle.callbacks import Freeze, Loop
from treadle.errors import SettingError

_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_CONTAINER_TYPES = (list, dict, set, OrderedDict)
"""A module keeps its hooks in an `OrderedDict`, and a callback may register some."""


@contextmanager
def training_undone(state: TrainerState) -> Iterator[None]:
    """Afterwards put back the weights, the optimizers, the EMA, the callbacks, the user's variables and the RNGs."""
    objective = state.strategy.objective
    state.changes.notice_new_groups()
    refuse_lazy_layers(objective.model)
    with (
        _updater_restored(state.updater, objective),
        _weights_restored(objective),
        _seeding.preserving_rng(objective.device),
        _callbacks_restored(state.callbacks),
        state.changes.variables.preserved(),
        restoring_vars(objective.modules(), _CONTAINER_TYPES),
        _classes_and_gradient_hooks_restored(objective),
    ):
        yield


@contextmanager
def bare_training(trainer: Loop, state: TrainerState) -> Iterator[None]:
    """Set up for `trial_step`, without a session, and undo all of it afterwards.

    Of the callbacks, only those that freeze layers take part, as at a run's first step.
    """
    updater = state.updater
    with training_undone(state), state.strategy.objective.as_trial():
        updater.ema = None
        updater.retries_on_oom = False
        updater.optimizers.train()
        try:
            with state.training_mode.during_fit():
                state.strategy.start()
                for callback in state.callbacks.named.values():
                    if isinstance(callback, Freeze):
                        callback.on_start(trainer)
                        callback.on_batch(trainer)
                yield
        finally:
            updater.optimizers.train(False)
            state.strategy.close()


def refuse_iterators(state: TrainerState) -> None:
    """Raise if the objective draws from an iterator, such as a second loader's."""
    if iterators := state.changes.iterators():
        raise SettingError(f"This would use up items of the iterator {iterators[0]}, which cannot be put back.")


def has_samples(state: TrainerState, batch: Batch) -> bool:
    """Return False, on every process alike, for a batch whose collate function has dropped every sample."""
    return not state.updater.accumulator.has_no_samples(batch.micro_batches)


def trial_step(
    state: TrainerState, batch: Batch, step: int, accumulator: MetricAccumulator, *, lr_factor: float
) -> Scores:
    """Update the weights, and return the batch's loss and metrics over all the processes. `accumulator` is empty."""
    local_losses: list[BatchLosses] = []

    def record(micro_batch: MicroBatch, forward_output: ForwardOutput, losses: BatchLosses) -> None:
        accumulator.update_metrics(micro_batch, forward_output)
        local_losses.append(losses.on_host())

    lr_factors = [lr_factor] * len(state.updater.optimizers.all)
    state.updater.update(batch.micro_batches, state.seed.value, step, lr_factors, UpdateHooks(record))
    world = state.strategy.world
    for rank_losses in world.gather(local_losses):
        accumulator.means.add(rank_losses)
    accumulator.merge_over_ranks(world)
    return accumulator.scores()


@contextmanager
def _weights_restored(objective: Objective) -> Iterator[None]:
    """Put back the parameters, their gradients and the buffers. The copies take none of the device's memory."""
    saved = [
        (param, local_shard(param.detach()).to("cpu", copy=True), param.grad, param.requires_grad)
        for param in objective.parameters()
    ]
    restore_buffers = objective.snapshot_buffers()
    try:
        yield
    finally:
        restore_buffers()
        for param, values, grad, requires_grad in saved:
            live_values = local_shard(param.detach())
            if live_values.shape == values.shape:
                live_values.copy_(values)
            else:  # a callback has resized it
                param.data = values.to(param.device)
            param.grad = grad
            param.requires_grad = requires_grad


@contextmanager
def _classes_and_gradient_hooks_restored(objective: Objective) -> Iterator[None]:
    """A callback may register a hook on a parameter, or a parametrization, which gives its layer another class."""
    classes = [(module, type(module)) for module in objective.modules()]
    hook_ids = [
        (param, name, set(getattr(param, name) or ())) for param in objective.parameters() for name in _GRADIENT_HOOKS
    ]
    try:
        yield
    finally:
        for module, cls in classes:
            module.__class__ = cls
        for param, name, ids_before in hook_ids:
            hooks = getattr(param, name) or {}
            for hook_id in hooks.keys() - ids_before:
                del hooks[hook_id]


@contextmanager
def _updater_restored(updater: Updater, objective: Objective) -> Iterator[None]:
    """Put back the optimizers and the loss scaler. Meanwhile another EMA stands in for the run's."""
    saved_scaler = updater.scaler.state_dict()
    with _optimizers_restored(updater.optimizers), restoring_vars([updater], ()):
        if updater.ema:
            updater.ema = WeightEMA(objective, updater.optimizers.parameters, updater.ema.decay)
        try:
            yield
        finally:
            updater.scaler.load_state_dict(saved_scaler)


@contextmanager
def _optimizers_restored(optimizers: Optimizers) -> Iterator[None]:
    """Put back their state, their parameter groups, and each group's settings."""
    saved_optimizers = []
    for optimizer in optimizers.all:
        states = {param: copy.deepcopy(moments) for param, moments in optimizer.state.items()}
        saved_optimizers.append((optimizer, states, list(optimizer.param_groups)))
    saved_groups = []
    for group in optimizers.groups:
        settings = {key: list(value) if key == "params" else copy.deepcopy(value) for key, value in group.items()}
        saved_groups.append((group, settings))
    try:
        yield
    finally:
        for optimizer, states, groups in saved_optimizers:
            optimizer.state.clear()
            optimizer.state.update(states)
            optimizer.param_groups[:] = groups
        for group, settings in saved_groups:
            group.clear()
            group.update(settings)
        optimizers.refresh()


@contextmanager
def _callbacks_restored(callbacks: CallbackList) -> Iterator[None]:
    """Put back what a checkpoint would hold of the callbacks and schedules, and also their private attributes."""
    saved = copy.deepcopy(callbacks.state_dict())
    try:
        with restoring_callback_attributes(callbacks):
            yield
    finally:
        callbacks.load_state_dict(saved)


def restoring_callback_attributes(callbacks: CallbackList) -> AbstractContextManager[None]:
    with_attributes = [callback for callback in callbacks.named.values() if hasattr(callback, "__dict__")]
    return restoring_vars(with_attributes, _CONTAINER_TYPES)
