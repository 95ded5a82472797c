"""An update that the user writes, with their own backward passes and optimizer steps."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._distributed.world import Sharing
from treadle._step.optimizers import Optimizers
from treadle._step.strategy import Strategy
from treadle._step.updater import UpdateHooks, Updater
from treadle.errors import SettingError


class CustomUpdater(Updater):
    """Treadle's part happens inside each `optimizer.step()`: average over processes, the gradient hook, clip."""

    def __init__(
        self,
        function: Callable[..., Any],
        strategy: Strategy,
        optimizers: Optimizers,
        clip: float | None,
        ema: float | None,
    ) -> None:
        super().__init__(strategy, optimizers, clip, ema)
        self._function, self._strategy = function, strategy

    def _descend(
        self, parts: list[MicroBatch], key: _seeding.Key, listeners: UpdateHooks, step_values: dict[str, Any]
    ) -> None:
        (part,), objective = parts, self._strategy.objective
        share = part.samples / sum(self._world.gather(part.samples))

        def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self._world.size > 1 and any(map(callable, [*args, *kwargs.values()])):
                raise SettingError("An optimizer that takes a closure runs on one process only.")
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self._average_over_processes(parameters, share)
            listeners.on_gradients()
            norm = torch.as_tensor(self._clip(parameters))
            step_values["grad_norm"] = torch.maximum(norm, step_values.get("grad_norm", norm))
            if self._is_doomed(step_values):
                optimizer.zero_grad()

        self._strategy.share_buffers()
        _seeding.reseed((*key, part.offset), objective.device)
        with ExitStack() as stack:
            for optimizer in self.optimizers.all:
                stack.enter_context(optimizer.register_step_pre_hook(before_step))
            stack.enter_context(objective.autocast(cache=False))  # a cached cast would outlive a step of its weight
            stack.enter_context(Sharing(self._world, part.samples, is_cut=False))
            batch = _nest.to_device(part.data, objective.device)
            result = self._function(objective.callable_model, batch, self.optimizers.given)
        self._reseed_alike(key)
        with torch.no_grad():
            if part.samples:
                listeners.record(part, objective.outcome(result, part.samples))

    def _average_over_processes(self, parameters: list[Tensor], share: float) -> None:
        if self._world.size == 1:
            return
        are_used = self._world.maximum(*(parameter.grad is not None for parameter in parameters))
        used = [parameter for parameter, is_used in zip(parameters, are_used, strict=True) if is_used]
        for parameter in used:
            parameter.grad = (
                parameter.grad * share if parameter.grad is not None and share else torch.zeros_like(parameter)
            )
        self._world.add_up([parameter.grad for parameter in used if parameter.grad is not None])
