"""Mixed precision (AMP): autocast for bf16 and fp16, and loss scaling with a `GradScaler` for fp16."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from treadle.errors import SettingError

_AUTOCAST_DTYPES = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_NO_AUTOCAST = nullcontext()


def check_precision(precision: str) -> None:
    """Raise `SettingError` if the precision is unknown."""
    if precision not in _AUTOCAST_DTYPES:
        raise SettingError(f"precision={precision!r} is unknown. Choose from {', '.join(_AUTOCAST_DTYPES)}.")


def autocast(precision: str, device: torch.device, *, cache: bool) -> AbstractContextManager:
    """Return the context for a forward pass. It does nothing in fp32 and tf32."""
    dtype = _AUTOCAST_DTYPES[precision]
    if dtype is None:
        return _NO_AUTOCAST
    return torch.autocast(device.type, dtype, cache_enabled=cache)


def make_grad_scaler(precision: str, device: torch.device) -> GradScaler:
    """Return a scaler that is enabled for fp16 only."""
    return GradScaler(device.type, enabled=precision == "fp16")


def step_with_loss_scaling(scaler: GradScaler, optimizers: Iterable[Optimizer], one: Tensor) -> tuple[Tensor, Tensor]:
    """Step each optimizer unless its gradients overflowed, then adjust the loss scale.

    Args:
        scaler: An enabled scaler.
        optimizers: The optimizers to step.
        one: A scalar 1 on the device. Scaling it reads the loss scale, where `get_scale` would wait for the GPU.

    Returns:
        The loss scale of this step, and whether the step was skipped. Both stay on the device.
    """
    loss_scale = scaler.scale(one)
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    was_skipped = scaler.scale(one) < loss_scale  # only an overflow lowers the scale
    return loss_scale, was_skipped
