"""Manual optimization: the user's `update=` function, which runs its own backward passes and optimizer steps."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._distributed.world import ForwardShard
from treadle._step.batch_losses import batch_losses
from treadle._step.gradient_clipping import clip_gradients
from treadle._step.optimizers import Optimizers
from treadle._step.strategy import Strategy
from treadle._step.updater import StepValues, UpdateHooks, Updater
from treadle.errors import SettingError


class CustomUpdater(Updater):
    """Calls `update_function(model, batch, optimizer)` in place of Treadle's backward pass and optimizer step.

    Treadle's part runs in a hook at the start of each `optimizer.step()`: it averages the gradients over the
    processes, calls `on_gradients`, and clips.
    """

    has_loss_before_step = False

    def __init__(
        self,
        update_function: Callable[..., Any],
        strategy: Strategy,
        optimizers: Optimizers,
        clip: float | None,
        ema: float | None,
    ) -> None:
        super().__init__(strategy, optimizers, clip, ema)
        self._update_function = update_function
        self._strategy = strategy

    def _backward_and_step(
        self, micro_batches: list[MicroBatch], seed_key: _seeding.Key, hooks: UpdateHooks, step_values: StepValues
    ) -> None:
        (micro_batch,) = micro_batches  # `update=` cannot be combined with gradient accumulation
        objective = self._objective
        batch_fraction = micro_batch.samples / sum(self._world.gather(micro_batch.samples))

        def before_step(optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            if self._world.size > 1 and any(map(callable, [*args, *kwargs.values()])):
                raise SettingError("An optimizer that takes a closure runs on one process only.")
            params = [param for group in optimizer.param_groups for param in group["params"]]
            self._average_gradients_over_processes(params, batch_fraction)
            hooks.on_gradients()
            grad_norm = torch.as_tensor(clip_gradients(params, self.clip, self._world, objective.device))
            # Of several optimizer steps in one update, the largest norm is logged.
            step_values["grad_norm"] = torch.maximum(grad_norm, step_values.get("grad_norm", grad_norm))
            if self._found_non_finite_gradient(step_values):
                optimizer.zero_grad()

        self._strategy.broadcast_buffers()
        _seeding.reseed((*seed_key, micro_batch.offset), objective.device)
        with ExitStack() as stack:
            for optimizer in self.optimizers.all:
                stack.enter_context(optimizer.register_step_pre_hook(before_step))
            stack.enter_context(objective.autocast(cache=False))  # a cached cast would outlive a step of its weight
            stack.enter_context(ForwardShard(self._world, micro_batch.samples, has_micro_batches=False))
            batch = _nest.to_device(micro_batch.data, objective.device)
            result = self._update_function(objective.callable_model, batch, self.optimizers.as_passed)
        self._reseed_all_ranks_alike(seed_key)
        if micro_batch.samples:
            with torch.no_grad():
                forward_output = objective.to_forward_output(result, micro_batch.samples)
                losses = batch_losses(micro_batch, forward_output, is_sum=objective.is_sum)
                hooks.observe(micro_batch, forward_output, losses)
                hooks.record(micro_batch, forward_output, losses)

    def _average_gradients_over_processes(self, params: list[Tensor], batch_fraction: float) -> None:
        """All-reduce the gradients, each process weighted by its fraction of the batch's samples."""
        if self._world.size == 1:
            return
        has_gradient_anywhere = self._world.maximum(*(param.grad is not None for param in params))
        gradients = []
        for param, has_gradient in zip(params, has_gradient_anywhere, strict=True):
            if not has_gradient:
                continue
            if param.grad is not None and batch_fraction:
                param.grad = param.grad * batch_fraction
            else:
                param.grad = torch.zeros_like(param)
            gradients.append(param.grad)
        self._world.all_reduce_in_place(gradients)
