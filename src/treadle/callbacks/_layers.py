"""Callbacks that act on the model's layers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import SettingError, nearest, whole_number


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
        self._parts, self._batchnorm_only = parts, batchnorm_only
        self._epochs = None if epochs is None else whole_number("Freeze's epochs", epochs, 0)
        self._steps = None if steps is None else whole_number("Freeze's steps", steps, 0)
        self._parameters: list[nn.Parameter] = []
        self._norms: list[nn.Module] = []
        self._frozen: dict[nn.Parameter, None] = {}
        self._stilled: dict[nn.Module, None] = {}
        """Only what this callback has switched off is switched on again."""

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
        self._parameters = within
        self._frozen, self._stilled = {}, {}

    def on_step(self, trainer: Loop) -> None:
        limit, done = self._span(trainer)
        if done == limit:  # another Freeze that overlaps this one takes hold before the next step
            self.on_exit(trainer)

    def on_batch(self, trainer: Loop) -> None:
        limit, done = self._span(trainer)
        if done >= limit:
            return
        for parameter in self._parameters:
            if parameter.requires_grad:
                self._frozen[parameter] = None
                parameter.requires_grad = False
        for norm in self._norms:
            if norm.training:
                self._stilled[norm] = None
                norm.training = False

    def on_exit(self, trainer: Loop) -> None:
        self._thaw()
        self._frozen, self._stilled = {}, {}

    @contextmanager
    def _released(self) -> Iterator[None]:
        """Around a save. This freezing follows from the position, so a resume with another `Freeze` must not get it."""
        frozen = [parameter for parameter in self._frozen if not parameter.requires_grad]
        stilled = [norm for norm in self._stilled if not norm.training]
        self._thaw()
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad = False
            for norm in stilled:
                norm.training = False

    def _thaw(self) -> None:
        for parameter in self._frozen:
            parameter.requires_grad = True
        for norm in self._stilled:
            norm.training = True

    def _span(self, trainer: Loop) -> tuple[float, int]:
        if self._steps is not None:
            return self._steps, trainer.step
        return math.inf if self._epochs is None else self._epochs, trainer.epoch


class Sparsity(Callback):
    """Push BatchNorm's scales towards zero, as a loss of `strength` times the sum of their sizes would.

    The strength drops to a tenth at each of the `shares` of the run. Frozen scales are left
    alone. Each row of the history gets the mean size, and the sizes under which 10%, 20%... 90% of the scales lie.
    """

    def __init__(self, strength: float = 1e-4, *, shares: Sequence[float] = (0.5,)) -> None:
        if not 0 <= strength < math.inf or not all(0 < share < 1 for share in shares):
            raise SettingError(
                f"Sparsity needs a strength from 0 and shares between 0 and 1, not {strength} and {shares}."
            )
        self._strength, self._shares = strength, tuple(shares)
        self._norms: dict[str, nn.Module] = {}

    def settings(self) -> Mapping[str, Any]:
        return {"strength": self._strength, "milestones": self._shares}

    def on_start(self, trainer: Loop) -> None:
        self._norms = {name: m for name, m in trainer.model.named_modules() if isinstance(m, _BatchNorm) and m.affine}
        if not self._norms:
            raise SettingError("Sparsity works on the scales of BatchNorm layers, and the model has none.")

    def on_gradients(self, trainer: Loop) -> None:
        strength = self._strength * 0.1 ** sum(trainer.share >= share for share in self._shares)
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
