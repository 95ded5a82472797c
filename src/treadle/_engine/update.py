"""One update: backward, unscale, the gradient hook, clip, set the rates, step, average."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from treadle import _seeding
from treadle._data.batch import MicroBatch
from treadle._engine.average import Average
from treadle._engine.gradients import Gradients
from treadle._engine.objective import Outcome
from treadle._engine.optimizers import Optimizers
from treadle._engine.parallel import Parallel
from treadle.errors import SettingError


class Updater:
    def __init__(self, parallel: Parallel, optimizers: Optimizers, clip: float | None, ema: float | None) -> None:
        if clip is not None and not clip > 0:
            raise SettingError(f"clip={clip} is the largest norm of the gradient, and must be above 0.")
        objective = parallel.objective
        self.optimizers, self.clip = optimizers, clip
        self.average = None if ema is None else Average(objective.model, ema)
        self.scaler = torch.amp.GradScaler(objective.device.type, enabled=objective.precision == "fp16")
        self._gradients = Gradients(parallel, optimizers.parameters, self.scaler.scale)
        self._world = parallel.world
        self._one = torch.ones((), device=objective.device)
        if self.scaler.is_enabled():
            optimizers.prepare_for_skipped_steps()

    def update(
        self,
        parts: list[MicroBatch],
        seed: int,
        step: int,
        factor: float,
        record: Callable[[MicroBatch, Outcome], None],
        on_gradients: Callable[[], None],
    ) -> dict[str, Any]:
        """Make update number `step`, with the rates times `factor`. Gives its figures, which may be on the device."""
        for parameter in self.optimizers.parameters:
            parameter.grad = None
        for part, outcome in self._gradients.accumulate(parts, (seed, "step", step)):
            record(part, outcome)
        if self._world.size > 1:  # from here on every process must draw the same numbers
            _seeding.reseed((seed, "update", step), self._one.device)
        for optimizer in self.optimizers.all:
            self.scaler.unscale_(optimizer)
        on_gradients()
        figures: dict[str, Any] = {"grad_norm": self._clip(self.optimizers.parameters)}
        with self._rates(factor, figures):
            skipped = self._step(figures)
        if self.average and not self._is_doomed(figures):
            self.average.update(step, skipped)
        return figures

    def _step(self, figures: dict[str, Any]) -> Tensor | None:
        if not self.scaler.is_enabled():
            for optimizer in () if self._is_doomed(figures) else self.optimizers.all:
                optimizer.step()
            return None
        figures["loss_scale"] = self.scaler.scale(self._one)  # `get_scale` would wait for the GPU
        for optimizer in self.optimizers.all:
            self.scaler.step(optimizer)
        self.scaler.update()
        figures["skipped"] = self.scaler.scale(self._one) < figures["loss_scale"]
        return figures["skipped"]

    def _is_doomed(self, figures: dict[str, Any]) -> bool:
        """On the CPU it costs nothing to look, and so to spare the weights in memory a gradient that is not finite."""
        return self._one.is_cpu and not math.isfinite(figures["grad_norm"])

    def _clip(self, parameters: Sequence[Tensor]) -> Tensor:
        """The gradient's norm before clipping."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:
            return self._one * 0
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))  # a third of `get_total_norm`'s time
        if self.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(list(parameters), self.clip, norm)
        return norm

    @contextmanager
    def _rates(self, factor: float, figures: dict[str, Any]) -> Iterator[None]:
        """The optimizer's own rates come back afterwards, since torch's schedulers compute each from the last."""
        groups = self.optimizers.groups
        own = [group.get("lr") for group in groups]
        for number, (group, rate) in enumerate(zip(groups, own, strict=True)):
            if rate is not None:
                group["lr"] = figures[f"lr/{number}" if number else "lr"] = rate * factor
        try:
            yield
        finally:
            for group, rate in zip(groups, own, strict=True):
                if rate is not None:
                    group["lr"] = rate
