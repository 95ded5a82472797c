"""An exponential moving average (EMA) of the weights.

Trained parameters and normalisation statistics are averaged. Spectral norm's singular vectors are computed anew for the
averaged weights. Everything else, such as a mask, a counter, a queue or a frozen layer, is taken as it is now.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from treadle._checkpoint.weights import local, plain_name, shaped_like, weights_of
from treadle._step.objective import Objective
from treadle.errors import SettingError

_STATISTICS = ("running_mean", "running_var")
_POWER_ITERATIONS = 20


class WeightEMA:
    """Step n of N counts `decay ** (N - n)`, and the counts add up to 1, so the untrained weights play no part."""

    def __init__(self, objective: Objective, optimized: list[Tensor], decay: float) -> None:
        if not 0 < decay < 1:
            raise SettingError(f"ema={decay} is a decay, and must lie between 0 and 1, as 0.999 does.")
        self.decay = decay
        self._objective = objective
        self._optimized = optimized
        self._means: dict[str, Tensor] = {}
        """By each tensor's name in the objective."""
        self._included: dict[int, torch.Size] = {}
        """The shape of each trained parameter, by its id."""

    def restart(self) -> None:
        self._means, self._included = {}, {}

    def include_trainable(self) -> None:
        """Before each update. A parameter that thaws has been constant so far, so its average starts at its value."""
        if any(self._included.get(id(each)) != each.shape and each.requires_grad for each in self._optimized):
            self._pairs()

    @torch.no_grad()
    def update(self, step: int, skipped: Tensor | None) -> None:
        pairs = self._pairs()
        means = [local(mean) for mean, _ in pairs]
        tensors = [local(tensor).to(mean.dtype) for mean, tensor in pairs]
        weight = (1 - self.decay) / (1 - self.decay**step)
        if skipped is not None:
            unless_skipped = ~skipped * weight
            for mean, tensor in zip(means, tensors, strict=True):
                mean.lerp_(tensor, unless_skipped)
        elif pairs:
            torch._foreach_lerp_(means, tensors, weight)

    def replacements(self) -> dict[int, Tensor]:
        """What stands in the averaged model in place of a live tensor, by that tensor's id."""
        live = self._live()
        means = {
            id(live[name]): mean
            for name, mean in self._means.items()
            if name in live and live[name].shape == mean.shape
        }
        return means | dict(_singular_vectors(self._objective, means))

    def weights(self) -> dict[str, Any]:
        """The model's `state_dict`, with the averages in it."""
        means = self.replacements()
        live = weights_of(self._objective.model, keep_vars=True)
        return {name: means.get(id(value), value) for name, value in live.items()}

    def state_dict(self) -> dict[str, Tensor | None]:
        """Which tensors are averaged. It holds the means of those that `weights` leaves out."""
        in_weights = {f"model.{name}" for name in weights_of(self._objective.model)}
        shapes = {name: tensor.shape for name, tensor in self._live().items()}
        means = {plain_name(name): mean for name, mean in self._means.items() if shapes.get(name) == mean.shape}
        return {name: None if name in in_weights else means[name] for name in sorted(means)}

    def load(self, state: Mapping[str, Tensor | None], weights: Mapping[str, Any]) -> None:
        self.restart()
        for name, tensor in self._live().items():
            if (plain := plain_name(name)) in state and _can_average(tensor):
                saved = weights[plain.removeprefix("model.")] if state[plain] is None else state[plain]
                self._means[name] = _start_of(tensor).copy_(shaped_like(tensor, saved))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average for a while. Then its own weights come back, and all of its buffers."""
        means = self.replacements()
        replaced = [tensor for tensor in self._live().values() if id(tensor) in means]
        parameters = set(self._objective.parameters())
        before = [(tensor, tensor.detach().clone()) for tensor in replaced if tensor in parameters]
        put_back_buffers = self._objective.copy_buffers()
        try:
            for tensor in replaced:
                tensor.detach().copy_(means[id(tensor)])
            yield
        finally:
            for tensor, values in before:
                tensor.detach().copy_(values)
            put_back_buffers()

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each mean with its live tensor. A tensor that is new, or has a new shape, starts a mean here."""
        trained = {id(each): each.shape for each in self._optimized if each.requires_grad or each.grad is not None}
        means, pairs = {}, []
        for name, tensor in self._live().items():
            mean = self._means.get(name)
            if mean is not None or id(tensor) in trained or (name.endswith(_STATISTICS) and _can_average(tensor)):
                means[name] = _start_of(tensor) if mean is None or mean.shape != tensor.shape else mean
                pairs.append((means[name], tensor))
        self._means, self._included = means, trained
        return pairs

    def _live(self) -> dict[str, Tensor]:
        return dict(chain(self._objective.named_parameters(), self._objective.named_buffers()))


def _can_average(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _start_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _singular_vectors(model: nn.Module, means: Mapping[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
    """An average of unit vectors is none, and the live ones belong to other weights."""
    for weight, dim, live_u, live_v in _spectral_norms(model):
        mean = means.get(id(weight))
        if mean is None or hasattr(mean, "to_local"):
            continue
        matrix, v = mean.movedim(dim, 0).flatten(1), live_v.to(mean.dtype)
        with torch.autocast(mean.device.type, enabled=False):
            for _ in range(_POWER_ITERATIONS):
                u = normalize(matrix @ v, dim=0)
                v = normalize(matrix.H @ u, dim=0)
        yield id(live_u), u.to(live_u.dtype)
        yield id(live_v), v.to(live_v.dtype)


def _spectral_norms(model: nn.Module) -> Iterator[tuple[Any, int, Any, Any]]:
    """The weight, its output dimension and the two vectors, for both of torch's forms of spectral norm."""
    for module in model.modules():
        for child in module.children():
            if isinstance(child, _SpectralNorm) and hasattr(child, "_u") and hasattr(module, "original"):
                yield module.original, child.dim, child._u, child._v
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield weight, hook.dim, u, v
