"""One update of the weights: the optimizer step, and everything around it.

`Updater.update` does these, in order:

1. Zero the gradients, and multiply the learning rates by the schedule's factor.
2. Run each micro-batch forward and backward (`gradient_accumulation.py`, or `invariant.py`).
3. In fp16, unscale the gradients.
4. Call the callbacks' `on_gradients`.
5. Clip the gradients (`gradient_clipping.py`).
6. Step the optimizers, in fp16 with loss scaling (`mixed_precision.py`).
7. Restore the learning rates, and update the EMA (`ema.py`).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle import _seeding
from treadle._data.batch import MicroBatch
from treadle._distributed.world import World
from treadle._step import fast_paths, mixed_precision
from treadle._step.batch_losses import BatchLosses, batch_losses
from treadle._step.ema import WeightEMA
from treadle._step.gradient_accumulation import GradientAccumulator
from treadle._step.gradient_clipping import clip_gradients
from treadle._step.invariant import InvariantAccumulator
from treadle._step.optimizers import Optimizers, ParamGroup
from treadle._step.result import ForwardOutput
from treadle._step.strategy import Strategy
from treadle.errors import SettingError

StepValues = dict[str, Any]
"""What an update logs: `lr`, `grad_norm`, `skipped`, and in fp16 `loss_scale`. Numbers, or scalars on the device."""


class UpdateHooks(NamedTuple):
    """What an update calls on its way."""

    record: Callable[[MicroBatch, ForwardOutput, BatchLosses], None]
    """Receives each micro-batch with its losses and outputs, for the metrics. A skipped step gives none."""
    observe: Callable[[MicroBatch, ForwardOutput, BatchLosses], None] = lambda *_: None
    """Receives the same before `on_gradients`, also in a step that is then skipped."""
    on_gradients: Callable[[], None] = lambda: None
    """Called when the gradients are complete and unscaled, before clipping."""
    records_outputs: bool = True
    """Whether `record` reads the model's outputs."""


class NonFiniteStep(NamedTuple):
    """Why a step was skipped."""

    problem: str
    """In words, such as `the loss is nan`."""
    suspects: list[int]
    """The positions in the batch of the samples whose own data or loss is not finite."""


class RetryWithSmallerMicroBatch(Exception):
    """The device ran out of memory before anything had changed, so the step can be tried again."""


class Updater:
    """Updates the weights from one batch.

    Args:
        strategy: Runs the objective on one process or several.
        optimizers: The optimizers to step.
        clip: The largest gradient norm, or None for no gradient clipping.
        ema: The EMA's decay, or None for no EMA.
    """

    has_loss_before_step = True
    """Whether the batch's loss is known when `on_gradients` is called."""
    max_skips = 0
    """The Trainer's `skip_nonfinite`. Only `SkippingUpdater` skips steps."""
    num_skipped = 0
    """The run's skips so far. Once they are used up, a step that is not finite ends the run as it does by default."""
    last_skip: NonFiniteStep | None = None
    """Why the last step was skipped, if it was. The caller takes it, and sets it back to None."""

    def __init__(self, strategy: Strategy, optimizers: Optimizers, clip: float | None, ema: float | None) -> None:
        if clip is not None and not clip > 0:
            raise SettingError(f"clip={clip} is the largest norm of the gradient, and must be above 0.")
        objective = strategy.objective
        self.optimizers = optimizers
        self.clip = clip
        self.ema = None if ema is None else WeightEMA(objective, optimizers.parameters, ema)
        self.scaler = mixed_precision.make_grad_scaler(objective.precision, objective.device)
        self.held_parameters: Callable[[], list[Tensor]] = list
        """Returns the parameters that callbacks will have frozen by the next update."""
        self.retries_on_oom = False
        """Whether running out of memory raises `RetryWithSmallerMicroBatch`."""
        accumulator_class = InvariantAccumulator if strategy.is_invariant else GradientAccumulator
        self.accumulator = accumulator_class(strategy, optimizers.parameters, self.scaler.scale)
        self._objective = objective
        self._world = strategy.world
        self._is_invariant = strategy.is_invariant
        self._gradient_world = World() if strategy.is_invariant else strategy.world
        """The processes among which the gradient's norm is worked out. It must not depend on their number."""
        self._one = torch.ones((), device=objective.device)
        """A scalar 1 on the device. Scaling it reads fp16's loss scale without waiting for the GPU."""
        self._is_on_cpu = self._one.is_cpu
        if self.scaler.is_enabled():
            optimizers.prepare_for_skipped_steps()

    def update(
        self, micro_batches: list[MicroBatch], seed: int, step: int, lr_factors: Sequence[float], hooks: UpdateHooks
    ) -> StepValues:
        """Make one update, and return the values to log for it.

        Args:
            micro_batches: This process's share of the batch.
            seed: The run's seed.
            step: The number of this update, from 1.
            lr_factors: The schedules' factor on each optimizer's learning rates.
            hooks: What to call on the way.
        """
        if self.ema:
            self.ema.include_trainable()
        self._zero_gradients()
        step_values: StepValues = {}
        scaled_groups = _scale_learning_rates(self.optimizers.all, lr_factors, step_values)
        try:
            if self.accumulator.has_no_samples(micro_batches):
                return step_values
            self._backward_and_step(micro_batches, (seed, "step", step), hooks, step_values)
        finally:
            _restore_learning_rates(scaled_groups)
        if self.ema and self._has_updated_weights(step_values):
            self.ema.update(self._count_updates(step), step_values.get("skipped"))
        return step_values

    def _zero_gradients(self) -> None:
        # A CUDA graph also overwrites the gradients of parameters that no optimizer holds.
        params = self._objective.parameters() if self._objective.uses_cuda_graphs else self.optimizers.parameters
        for param in params:
            param.grad = None

    def _backward_and_step(
        self, micro_batches: list[MicroBatch], seed_key: _seeding.Key, hooks: UpdateHooks, step_values: StepValues
    ) -> None:
        """Compute the gradients, clip them, and step the optimizers. The subclasses replace this part."""
        for micro_batch, forward_output in self._forward_passes(micro_batches, seed_key):
            losses = batch_losses(micro_batch, forward_output, is_sum=self._objective.is_sum)
            hooks.observe(micro_batch, forward_output, losses)
            hooks.record(micro_batch, forward_output, losses)
        self._finish_gradients(seed_key, hooks, step_values)
        self._step_optimizers(step_values)

    def _forward_passes(
        self, micro_batches: list[MicroBatch], seed_key: _seeding.Key
    ) -> Iterable[tuple[MicroBatch, ForwardOutput]]:
        """Run each micro-batch forward and backward, and give it with its forward output."""
        if self.retries_on_oom:
            return self._accumulate_or_roll_back(micro_batches, seed_key)
        return self.accumulator.accumulate(micro_batches, seed_key)

    def _finish_gradients(self, seed_key: _seeding.Key, hooks: UpdateHooks, step_values: StepValues) -> None:
        """Unscale the gradients, show them to the callbacks, and clip them."""
        self._reseed_all_ranks_alike(seed_key)
        if self.scaler.is_enabled():
            for optimizer in self.optimizers.all:
                self.scaler.unscale_(optimizer)
        hooks.on_gradients()
        step_values["grad_norm"] = clip_gradients(
            self.optimizers.parameters, self.clip, self._gradient_world, self._objective.device
        )

    def _accumulate_or_roll_back(
        self, micro_batches: list[MicroBatch], seed_key: _seeding.Key
    ) -> list[tuple[MicroBatch, ForwardOutput]]:
        """Run all the micro-batches before any is recorded. If memory runs out, restore the buffers for a retry."""
        restore_buffers = self._objective.snapshot_buffers()
        try:
            return list(self.accumulator.accumulate(micro_batches, seed_key))
        except torch.OutOfMemoryError:
            if micro_batches[0].samples == 1:
                raise
        restore_buffers()
        raise RetryWithSmallerMicroBatch  # outside the handler, whose traceback holds the failed pass's memory

    def _reseed_all_ranks_alike(self, seed_key: _seeding.Key) -> None:
        """After the forward passes, every process must draw the same random numbers."""
        if self._world.size > 1 or self._is_invariant:
            _seeding.reseed((*seed_key, "update"), self._one.device)

    def _step_optimizers(self, step_values: StepValues) -> None:
        if self.scaler.is_enabled():
            loss_scale, skipped = mixed_precision.step_with_loss_scaling(self.scaler, self.optimizers.all, self._one)
            step_values["loss_scale"] = loss_scale
            step_values["skipped"] = skipped
        elif not self._found_non_finite_gradient(step_values):
            for optimizer in self.optimizers.all:
                fast_paths.optimizer_step(optimizer)

    def _count_updates(self, step: int) -> int:
        """Return how many updates the EMA has taken in, with that of `step`."""
        return step

    def _has_updated_weights(self, step_values: StepValues) -> bool:
        return not self._found_non_finite_gradient(step_values)

    def _found_non_finite_gradient(self, step_values: StepValues) -> bool:
        """Return whether the gradient is known to be NaN or infinite, in which case the weights are not updated.

        Only on the CPU is it checked, since there that costs nothing. On a GPU it would mean a wait.
        """
        return self._is_on_cpu and not math.isfinite(step_values.get("grad_norm", 0))


class _ScaledGroup(NamedTuple):
    """A parameter group whose learning rate is scaled for the duration of one update."""

    group: ParamGroup
    base_lr: Tensor | float
    scaled_lr: Tensor | float
    lr_factor: float


def _scale_learning_rates(
    optimizers: Sequence[Optimizer], lr_factors: Sequence[float], step_values: StepValues
) -> list[_ScaledGroup]:
    """Multiply each group's learning rate by its optimizer's factor, and log it. Return the groups changed."""
    scaled_groups = []
    index = -1  # of the group, among those of all the optimizers
    for optimizer, lr_factor in zip(optimizers, lr_factors, strict=True):
        for group in optimizer.param_groups:
            index += 1
            base_lr = group.get("lr")
            if base_lr is None:
                continue
            scaled_lr = base_lr * lr_factor
            step_values[f"lr/{index}" if index else "lr"] = scaled_lr
            if lr_factor != 1:
                group["lr"] = scaled_lr
                scaled_groups.append(_ScaledGroup(group, base_lr, scaled_lr, lr_factor))
    return scaled_groups


def _restore_learning_rates(scaled_groups: list[_ScaledGroup]) -> None:
    """Give the groups their unscaled learning rates back, since torch's schedulers compute each from the last."""
    for group, base_lr, scaled_lr, lr_factor in scaled_groups:
        was_changed = group["lr"] is not scaled_lr  # by the optimizer itself, or by the user's code
        if was_changed and lr_factor:
            group["lr"] = group["lr"] / lr_factor
        else:
            group["lr"] = base_lr
