"""An exponential moving average (EMA) of the weights.

Trained parameters and normalisation statistics are averaged. Spectral norm's singular vectors are computed anew for the
EMA weights. Everything else, such as a mask, a counter, a queue or a frozen layer, is taken from the live model.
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

from treadle._checkpoint.shards import local_shard
from treadle._checkpoint.weights import plain_name, plain_state_dict, sharded_like
from treadle._step.objective import Objective
from treadle.errors import SettingError

_RUNNING_STATISTICS = ("running_mean", "running_var")
_POWER_ITERATIONS = 20


class WeightEMA:
    """A bias-corrected EMA, so the initial weights have no effect.

    After N steps, the weights of step n count in proportion to `decay ** (N - n)`.

    Args:
        objective: Holds the live parameters and buffers.
        optimized_params: The parameters that the optimizers hold. The list may grow during the run.
        decay: How much of the EMA each step keeps, between 0 and 1.
    """

    def __init__(self, objective: Objective, optimized_params: list[Tensor], decay: float) -> None:
        if not 0 < decay < 1:
            raise SettingError(f"ema={decay} is a decay, and must lie between 0 and 1, as 0.999 does.")
        self.decay = decay
        self._objective = objective
        self._optimized_params = optimized_params
        self._averages: dict[str, Tensor] = {}
        """The EMA of each averaged tensor, by that tensor's name in the objective."""
        self._trained_shapes: dict[int, torch.Size] = {}
        """The shape of each trained parameter, by its id."""

    def restart(self) -> None:
        """Forget all the averages."""
        self._averages = {}
        self._trained_shapes = {}

    def include_trainable(self) -> None:
        """Start an average for each parameter that has become trainable. Call it before each update.

        A parameter that is unfrozen has been constant so far, so its average starts at its value.
        """
        for param in self._optimized_params:
            if self._trained_shapes.get(id(param)) != param.shape and param.requires_grad:
                self._match_averages_to_model()
                return

    @torch.no_grad()
    def update(self, step: int, skipped: Tensor | None) -> None:
        """Move the averages towards the live weights.

        Args:
            step: The number of the update that was just made, from 1.
            skipped: In fp16, whether that update overflowed. It is on the device, and is used without reading it.
        """
        pairs = self._match_averages_to_model()
        averages = [local_shard(average) for average, _ in pairs]
        live_tensors = [local_shard(live).to(average.dtype) for average, live in pairs]
        lerp_weight = (1 - self.decay) / (1 - self.decay**step)  # the divisor is the bias correction
        if skipped is not None:
            lerp_weight_or_zero = ~skipped * lerp_weight
            for average, live in zip(averages, live_tensors, strict=True):
                average.lerp_(live, lerp_weight_or_zero)
        elif pairs:
            torch._foreach_lerp_(averages, live_tensors, lerp_weight)

    def tensors_by_live_id(self) -> dict[int, Tensor]:
        """Return the EMA model's tensors, each by the id of the live tensor that it replaces."""
        live_tensors = self._live_tensors()
        averages_by_id = {}
        for name, average in self._averages.items():
            if name in live_tensors and live_tensors[name].shape == average.shape:
                averages_by_id[id(live_tensors[name])] = average
        return averages_by_id | dict(_singular_vectors(self._objective, averages_by_id))

    def weights(self) -> dict[str, Any]:
        """Return the EMA model's `state_dict`."""
        replacements = self.tensors_by_live_id()
        live_weights = plain_state_dict(self._objective.model, keep_vars=True)
        return {name: replacements.get(id(value), value) for name, value in live_weights.items()}

    def state_dict(self) -> dict[str, Tensor | None]:
        """Return the averages by name, with None in place of each that `weights` holds already."""
        names_in_weights = {f"model.{name}" for name in plain_state_dict(self._objective.model)}
        live_shapes = {name: live.shape for name, live in self._live_tensors().items()}
        averages = {}
        for name, average in self._averages.items():
            if live_shapes.get(name) == average.shape:
                averages[plain_name(name)] = average
        return {name: None if name in names_in_weights else averages[name] for name in sorted(averages)}

    def load(self, state: Mapping[str, Tensor | None], weights: Mapping[str, Any]) -> None:
        """Restore the averages from what `state_dict` and `weights` returned."""
        self.restart()
        for name, live in self._live_tensors().items():
            saved_name = plain_name(name)
            if saved_name not in state or not _can_average(live):
                continue
            saved = state[saved_name]
            if saved is None:
                saved = weights[saved_name.removeprefix("model.")]
            self._averages[name] = _new_average(live).copy_(sharded_like(live, saved))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Swap the EMA weights into the model. Afterwards restore its own weights, and all of its buffers."""
        replacements = self.tensors_by_live_id()
        replaced = [live for live in self._live_tensors().values() if id(live) in replacements]
        params = set(self._objective.parameters())
        saved_params = [(live, live.detach().clone()) for live in replaced if live in params]
        restore_buffers = self._objective.snapshot_buffers()
        try:
            for live in replaced:
                live.detach().copy_(replacements[id(live)])
            yield
        finally:
            for param, saved in saved_params:
                param.detach().copy_(saved)
            restore_buffers()

    def _match_averages_to_model(self) -> list[tuple[Tensor, Tensor]]:
        """Return the (average, live tensor) pairs. A tensor that is new, or has a new shape, starts an average here."""
        trained_shapes = {
            id(param): param.shape for param in self._optimized_params if param.requires_grad or param.grad is not None
        }
        averages = {}
        pairs = []
        for name, live in self._live_tensors().items():
            average = self._averages.get(name)
            if average is None and id(live) not in trained_shapes and not is_running_statistic(name, live):
                continue
            if average is None or average.shape != live.shape:
                average = _new_average(live)
            averages[name] = average
            pairs.append((average, live))
        self._averages = averages
        self._trained_shapes = trained_shapes
        return pairs

    def _live_tensors(self) -> dict[str, Tensor]:
        return dict(chain(self._objective.named_parameters(), self._objective.named_buffers()))


def _can_average(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_running_statistic(name: str, tensor: Tensor) -> bool:
    return name.endswith(_RUNNING_STATISTICS) and _can_average(tensor)


def _new_average(tensor: Tensor) -> Tensor:
    """Return a copy in float32 or a wider type."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _singular_vectors(model: nn.Module, averages_by_id: Mapping[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield spectral norm's vectors u and v for the EMA weights, each with the id of the live vector.

    An average of unit vectors is no unit vector, and the live ones belong to other weights.
    """
    for weight, dim, live_u, live_v in _spectral_norms(model):
        average = averages_by_id.get(id(weight))
        if average is None or hasattr(average, "to_local"):  # not averaged, or sharded
            continue
        matrix = average.movedim(dim, 0).flatten(1)
        v = live_v.to(average.dtype)
        with torch.autocast(average.device.type, enabled=False):
            for _ in range(_POWER_ITERATIONS):
                u = normalize(matrix @ v, dim=0)
                v = normalize(matrix.H @ u, dim=0)
        yield id(live_u), u.to(live_u.dtype)
        yield id(live_v), v.to(live_v.dtype)


def _spectral_norms(model: nn.Module) -> Iterator[tuple[Any, int, Any, Any]]:
    """Yield (weight, its output dimension, u, v) for torch's spectral norm, as a parametrization or as a hook."""
    for module in model.modules():
        for child in module.children():
            if isinstance(child, _SpectralNorm) and hasattr(child, "_u") and hasattr(module, "original"):
                yield module.original, child.dim, child._u, child._v
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight = getattr(module, f"{hook.name}_orig")
                yield weight, hook.dim, getattr(module, f"{hook.name}_u"), getattr(module, f"{hook.name}_v")
