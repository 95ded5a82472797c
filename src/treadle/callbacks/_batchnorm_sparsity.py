"""An L1 penalty on BatchNorm's scales, which prepares a model for channel pruning (network slimming)."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from treadle.callbacks._hooks import Callback, Loop
from treadle.errors import SettingError


class Sparsity(Callback):
    """Push BatchNorm's scales towards zero with an L1 penalty. Frozen scales are left alone.

    Each row of the history gets the scales' mean magnitude, and the magnitudes under which 10%, 20%... 90% of them lie.

    Args:
        strength: the weight of the penalty. It acts as a loss of `strength` times the sum of the magnitudes would.
        shares: the fractions of the run, between 0 and 1, at each of which the strength drops to a tenth.
    """

    def __init__(self, strength: float = 1e-4, *, shares: Sequence[float] = (0.5,)) -> None:
        if not 0 <= strength < math.inf or not all(0 < share < 1 for share in shares):
            raise SettingError(
                f"Sparsity needs a strength from 0 and shares between 0 and 1, not {strength} and {shares}."
            )
        self._strength = strength
        self._milestones = tuple(shares)
        self._norms: dict[str, nn.Module] = {}

    def settings(self) -> Mapping[str, object]:
        return {"strength": self._strength, "milestones": self._milestones}

    def on_start(self, trainer: Loop) -> None:
        self._norms = {
            name: module
            for name, module in trainer.model.named_modules()
            if isinstance(module, _BatchNorm) and module.affine
        }
        if not self._norms:
            raise SettingError("Sparsity works on the scales of BatchNorm layers, and the model has none.")

    def on_gradients(self, trainer: Loop) -> None:
        num_drops = sum(trainer.share >= milestone for milestone in self._milestones)
        strength = self._strength * 0.1**num_drops
        unique_scales = dict.fromkeys(norm.get_parameter("weight") for norm in self._norms.values())
        for scale in unique_scales:
            if scale.grad is not None and scale.requires_grad:
                scale.grad.add_(scale.detach().sign(), alpha=strength)

    def row_values(self, trainer: Loop) -> Mapping[str, float | Tensor]:
        by_layer = {f"gamma/layer/{name}": _scale_magnitudes(norm) for name, norm in self._norms.items()}
        magnitudes = torch.cat(list(by_layer.values()))
        deciles = {f"gamma/cut/{percent}%": magnitudes.quantile(percent / 100).item() for percent in range(10, 100, 10)}
        return {"gamma/mean": magnitudes.mean().item(), **deciles, "gamma": magnitudes, **by_layer}


def _scale_magnitudes(norm: nn.Module) -> Tensor:
    scale = norm.get_parameter("weight").detach()
    if hasattr(scale, "full_tensor"):  # sharded by FSDP
        scale = scale.full_tensor()
    return scale.abs().cpu().double()
