"""One update: backward, unscale, the gradient hook, clip, set the rates, step, average."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle import _seeding
from treadle._checkpoint.weights import local
from treadle._data.batch import MicroBatch
from treadle._step import fast_paths
from treadle._step.ema import WeightEMA
from treadle._step.gradient_accumulation import GradientAccumulator
from treadle._step.objective import ForwardOutput
from treadle._step.optimizers import Optimizers
from treadle._step.strategy import Strategy
from treadle.errors import SettingError


class UpdateHooks(NamedTuple):
    record: Callable[[MicroBatch, ForwardOutput], None]
    on_gradients: Callable[[], None]


class RetryWithSmallerMicroBatch(Exception):
    """The device ran out of memory before anything had changed, so the step can be tried again."""


class Updater:
    def __init__(self, strategy: Strategy, optimizers: Optimizers, clip: float | None, ema: float | None) -> None:
        if clip is not None and not clip > 0:
            raise SettingError(f"clip={clip} is the largest norm of the gradient, and must be above 0.")
        objective = strategy.objective
        self.optimizers, self.clip = optimizers, clip
        self.ema = None if ema is None else WeightEMA(objective, optimizers.parameters, ema)
        self.scaler = torch.amp.GradScaler(objective.device.type, enabled=objective.precision == "fp16")
        self._gradients = GradientAccumulator(strategy, optimizers.parameters, self.scaler.scale)
        self.can_retry = False
        self._world, self._objective = strategy.world, objective
        self._one = torch.ones((), device=objective.device)
        if self.scaler.is_enabled():
            optimizers.prepare_for_skipped_steps()

    def update(
        self, parts: list[MicroBatch], seed: int, step: int, factor: float, listeners: UpdateHooks
    ) -> dict[str, Any]:
        """Make update number `step`, with the rates times `factor`. Gives its figures, which may be on the device."""
        if self.ema:
            self.ema.include_trainable()
        # A CUDA graph writes over the gradients of parameters that no optimizer holds, too.
        for parameter in self._objective.parameters() if self._objective.has_graphs else self.optimizers.parameters:
            parameter.grad = None
        step_values: dict[str, Any] = {}
        scaled = []
        for number, group in enumerate(self.optimizers.groups):
            if (rate := group.get("lr")) is not None:
                step_values[f"lr/{number}" if number else "lr"] = used = rate * factor
                if factor != 1:
                    group["lr"] = used
                    scaled.append((group, rate, used))
        try:
            if parts[0].is_empty:  # the collate function dropped every sample, on every process
                return step_values
            self._descend(parts, (seed, "step", step), listeners, step_values)
        finally:  # the optimizer's own rates come back, since torch's schedulers compute each from the last
            for group, rate, used in scaled:
                is_changed = group["lr"] is not used and factor  # by the optimizer itself, or by the user's code
                group["lr"] = group["lr"] / factor if is_changed else rate
        if self.ema and not self._is_doomed(step_values):
            self.ema.update(step, step_values.get("skipped"))
        return step_values

    def _descend(
        self, parts: list[MicroBatch], key: _seeding.Key, listeners: UpdateHooks, step_values: dict[str, Any]
    ) -> None:
        for part, outcome in (
            self._all_or_nothing(parts, key) if self.can_retry else self._gradients.accumulate(parts, key)
        ):
            listeners.record(part, outcome)
        self._reseed_alike(key)
        for optimizer in self.optimizers.all if self.scaler.is_enabled() else ():
            self.scaler.unscale_(optimizer)
        listeners.on_gradients()
        step_values["grad_norm"] = self._clip(self.optimizers.parameters)
        self._step(step_values)

    def _all_or_nothing(self, parts: list[MicroBatch], key: _seeding.Key) -> list[tuple[MicroBatch, ForwardOutput]]:
        put_back = self._objective.copy_buffers()
        try:
            return list(self._gradients.accumulate(parts, key))
        except torch.OutOfMemoryError:
            if parts[0].samples == 1:
                raise
        put_back()
        raise RetryWithSmallerMicroBatch  # outside the handler, whose traceback holds the failed pass's memory

    def _reseed_alike(self, key: _seeding.Key) -> None:
        if self._world.size > 1:  # from here on every process must draw the same numbers
            _seeding.reseed((*key, "update"), self._one.device)

    def _step(self, step_values: dict[str, Any]) -> None:
        if not self.scaler.is_enabled():
            for optimizer in () if self._is_doomed(step_values) else self.optimizers.all:
                fast_paths.step(optimizer)
            return
        step_values["loss_scale"] = self.scaler.scale(self._one)  # `get_scale` would wait for the GPU
        for optimizer in self.optimizers.all:
            self.scaler.step(optimizer)
        self.scaler.update()
        step_values["skipped"] = self.scaler.scale(self._one) < step_values["loss_scale"]

    def _is_doomed(self, step_values: dict[str, Any]) -> bool:
        """On the CPU it costs nothing to look, and so to spare the weights in memory a gradient that is not finite."""
        return self._one.is_cpu and not math.isfinite(step_values.get("grad_norm", 0))

    def _clip(self, parameters: Sequence[Tensor]) -> Any:
        """The gradient's norm before clipping."""
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if not gradients:
            return self._one * 0
        own = [local(gradient) for gradient in gradients] if self._world.size > 1 else gradients
        norms = torch._foreach_norm([each.coalesce().values() if each.is_sparse else each for each in own])
        if self._one.is_cpu and self.clip is None and self._world.size == 1:
            return math.hypot(*map(float, norms))
        norm = torch.linalg.vector_norm(torch.stack(norms))  # a third of `get_total_norm`'s time
        if own[0] is not gradients[0]:  # shards
            norm = self._world.sum(norm.square()).sqrt()
        if self.clip is not None:
            torch._foreach_mul_(own, (self.clip / (norm + 1e-6)).clamp(max=1.0))
        return norm
