"""Callbacks: a few hooks into the loop, whose state is saved with the run."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from treadle.errors import SettingError, nearest

__all__ = ["Callback", "EarlyStop", "Freeze", "KeepWeights", "Loop", "Sparsity", "StopBelow"]


class Loop(Protocol):
    """What a callback may use of the `Trainer`."""

    model: nn.Module

    @property
    def step(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def share(self) -> float: ...
    @property
    def history(self) -> list[dict[str, float]]: ...
    def higher_is_better(self, name: str) -> bool: ...
    def stop(self, reason: str = ...) -> None: ...
    def save(self) -> None: ...
    def keep_weights(self, label: str) -> None: ...
    def drop_weights(self, label: str) -> None: ...
    def load(self, source: str | Path, *, strict: bool = ...) -> None: ...
    def evaluate(self, loader: Any) -> dict[str, Any]: ...
    def predict(self, loader: Any, forward: Any = ...) -> Any: ...
    def print(self, text: str) -> None: ...
    def add_picture(self, name: str, image: Any) -> None: ...


class Callback:
    """Override the hooks that you need.

    Attributes are saved in every checkpoint and restored at a resume, but for those whose names start with an
    underscore. Define `state_dict` and `load_state_dict` to choose otherwise.
    """

    def watches(self) -> Sequence[str]:
        """The history's values that it reads, so that a misspelt one is refused before training."""
        return ()

    def settings(self) -> Mapping[str, Any]:
        """Its settings that shape the result, so that a resume with others is refused."""
        return {}

    def row_values(self, trainer: Loop) -> Mapping[str, Any]:
        """Numbers to add to each row of the history, by name. A tensor of several is logged as a histogram."""
        return {}

    def on_start(self, trainer: Loop) -> None:
        """At every start and resume, once the state is restored."""

    def on_batch(self, trainer: Loop) -> None:
        """Before each step. `trainer.step` and `trainer.epoch` count those that are done."""

    def on_gradients(self, trainer: Loop) -> None:
        """Between backward and the update. The gradients are the whole batch's, unscaled and not yet clipped."""

    def on_step(self, trainer: Loop) -> None:
        """After each update."""

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        """After each new row of the history: at the end of an epoch, and at a validation within one."""

    def on_end(self, trainer: Loop) -> None:
        """When the run has finished or a callback has stopped it."""


class EarlyStop(Callback):
    """Stop once `monitor` has gone `patience` validations without beating its best by more than `min_delta`."""

    def __init__(self, monitor: str = "val/loss", patience: int = 5, *, min_delta: float = 0.0) -> None:
        if patience < 0 or min_delta < 0:
            raise SettingError(f"patience and min_delta cannot be negative, and are {patience} and {min_delta}.")
        self._monitor, self._patience, self._min_delta = monitor, patience, min_delta
        self.best = -math.inf  # negated, where lower is better
        self.waited = 0

    def watches(self) -> Sequence[str]:
        return [self._monitor]

    def settings(self) -> Mapping[str, Any]:
        return {"monitor": self._monitor, "patience": self._patience, "min_delta": self._min_delta}

    def on_start(self, trainer: Loop) -> None:
        trainer.higher_is_better(self._monitor)  # refuses a value whose direction is unknown
        if trainer.step == 0:  # it may have served another run
            self.best, self.waited = -math.inf, 0

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self._monitor not in scores:
            return
        value = scores[self._monitor] * (1 if trainer.higher_is_better(self._monitor) else -1)
        if value > self.best + self._min_delta:  # false for NaN
            self.best, self.waited = value, 0
            self._improved(trainer)
        else:
            self.waited += 1
            if self.waited >= self._patience:
                self._stalled(trainer)

    def _improved(self, trainer: Loop) -> None:
        pass

    def _stalled(self, trainer: Loop) -> None:
        trainer.stop(f"{self._monitor} did not improve {self.waited} times in a row")


class StopBelow(Callback):
    """Give up on a run whose `monitor` is worse than `floor` at `epoch`, or at the first validation after it."""

    def __init__(self, monitor: str, floor: float, *, epoch: int) -> None:
        self._monitor, self._floor, self._epoch = monitor, floor, epoch
        self.judged = False

    def watches(self) -> Sequence[str]:
        return [self._monitor]

    def settings(self) -> Mapping[str, Any]:
        return {"monitor": self._monitor, "floor": self._floor, "epoch": self._epoch}

    def on_start(self, trainer: Loop) -> None:
        trainer.higher_is_better(self._monitor)
        self.judged &= trainer.step > 0

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self.judged or trainer.epoch < self._epoch or self._monitor not in scores:
            return
        self.judged, value = True, scores[self._monitor]
        if not (value >= self._floor if trainer.higher_is_better(self._monitor) else value <= self._floor):
            trainer.stop(f"{self._monitor} was {value:.4g} at epoch {trainer.epoch}, short of {self._floor:g}")


class KeepWeights(Callback):
    """Keep the weights of `every` Nth epoch and of the `last` N, for `trainer.load("epoch-10")`."""

    def __init__(self, *, every: int | None = None, last: int = 0) -> None:
        if (every is not None and every < 1) or last < 0 or not (every or last):
            raise SettingError(f"KeepWeights needs every= or last= to be 1 or more, not {every} and {last}.")
        self._every, self._last = every, last

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if scores["epoch"] != trainer.epoch:  # a row within an epoch
            return
        if self._last or self._is_nth(trainer.epoch):
            trainer.keep_weights(f"epoch-{trainer.epoch}")
        if not self._is_nth(trainer.epoch - self._last):
            trainer.drop_weights(f"epoch-{trainer.epoch - self._last}")

    def _is_nth(self, epoch: int) -> bool:
        return self._every is not None and epoch % self._every == 0


class Freeze(Callback):
    """Hold parts of the model still, for the first `epochs` or `steps`, or for good.

    `parts` are names of modules or parameters, which may have wildcards; with none, the whole model. A frozen
    BatchNorm also keeps its statistics. With `batchnorm_only`, nothing else within the parts is frozen.
    """

    def __init__(
        self, *parts: str, batchnorm_only: bool = False, epochs: int | None = None, steps: int | None = None
    ) -> None:
        if epochs is not None and steps is not None:
            raise SettingError("Freeze takes epochs= or steps=, not both.")
        if not all(isinstance(part, str) for part in parts):
            raise SettingError("Freeze takes the names of parts, as in Freeze('layer1', 'layer2').")
        self._parts, self._batchnorm_only, self._epochs, self._steps = parts, batchnorm_only, epochs, steps
        self._parameters: list[nn.Parameter] = []
        self._norms: list[nn.Module] = []

    def settings(self) -> Mapping[str, Any]:
        until = {"epochs": self._epochs, "steps": self._steps}
        return {"parts": self._parts, "batchnorm_only": self._batchnorm_only, **until}

    def on_start(self, trainer: Loop) -> None:
        modules, parameters = dict(trainer.model.named_modules()), dict(trainer.model.named_parameters())
        for part in self._parts:
            if not any(_is_within(name, part) for name in [*modules, *parameters]):
                raise SettingError(f"Freeze: the model has no part called {part!r}.{nearest(part, modules)}")
        chosen = {name for name in [*modules, *parameters] if any(_is_within(name, p) for p in self._parts or "*")}
        self._norms = [module for name, module in modules.items() if name in chosen and isinstance(module, _BatchNorm)]
        within = [p for norm in self._norms for p in norm.parameters()]
        if not self._batchnorm_only:
            within = [parameter for name, parameter in parameters.items() if name in chosen]
        self._parameters = [parameter for parameter in within if parameter.requires_grad]

    def on_step(self, trainer: Loop) -> None:
        limit, done = self._span(trainer)
        if done == limit:  # another Freeze that overlaps this one takes hold again before the next step
            for parameter in self._parameters:
                parameter.requires_grad = True
            for norm in self._norms:
                norm.training = True

    def on_batch(self, trainer: Loop) -> None:
        # Derived from the position at every step, since neither flag is part of a model's saved state.
        limit, done = self._span(trainer)
        if done < limit:
            for parameter in self._parameters:
                parameter.requires_grad = False
            for norm in self._norms:
                norm.training = False

    def _span(self, trainer: Loop) -> tuple[float, int]:
        if self._steps is not None:
            return self._steps, trainer.step
        return math.inf if self._epochs is None else self._epochs, trainer.epoch


class Sparsity(Callback):
    """Push BatchNorm's scales towards zero, as a loss of `strength` times the sum of their sizes would.

    The strength drops to a tenth at each of the `milestones`, which are shares of the run. Frozen scales are left
    alone. Each row of the history gets the mean size, and the sizes under which 10%, 20%... 90% of the scales lie.
    """

    def __init__(self, strength: float = 1e-4, *, milestones: Sequence[float] = (0.5,)) -> None:
        if not 0 <= strength < math.inf or not all(0 < share < 1 for share in milestones):
            raise SettingError(
                f"Sparsity needs a strength from 0 and milestones between 0 and 1, not {strength} and {milestones}."
            )
        self._strength, self._milestones = strength, tuple(milestones)
        self._norms: dict[str, nn.Module] = {}

    def settings(self) -> Mapping[str, Any]:
        return {"strength": self._strength, "milestones": self._milestones}

    def on_start(self, trainer: Loop) -> None:
        self._norms = {name: m for name, m in trainer.model.named_modules() if isinstance(m, _BatchNorm) and m.affine}
        if not self._norms:
            raise SettingError("Sparsity works on the scales of BatchNorm layers, and the model has none.")

    def on_gradients(self, trainer: Loop) -> None:
        strength = self._strength * 0.1 ** sum(trainer.share >= share for share in self._milestones)
        for scale in dict.fromkeys(norm.get_parameter("weight") for norm in self._norms.values()):
            if scale.grad is not None and scale.requires_grad:
                scale.grad.add_(scale.detach().sign(), alpha=strength)

    def row_values(self, trainer: Loop) -> Mapping[str, Any]:
        scales: dict[str, Any] = {name: norm.get_parameter("weight").detach() for name, norm in self._norms.items()}
        sizes = {
            f"gamma/layer/{name}": (own.full_tensor() if hasattr(own, "full_tensor") else own).abs().cpu().double()
            for name, own in scales.items()
        }
        every = torch.cat(list(sizes.values()))
        cuts = {f"gamma/cut/{share}%": every.quantile(share / 100).item() for share in range(10, 100, 10)}
        return {"gamma/mean": every.mean().item(), **cuts, "gamma": every, **sizes}


def _is_within(name: str, part: str) -> bool:
    return fnmatchcase(name, part) or fnmatchcase(name, f"{part}.*")
