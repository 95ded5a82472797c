"""What `precision=auto` chooses."""

from typing import Literal

import torch

from treadle._distributed.devices import find_device
from treadle._recipes.core.settings import Settings


def with_precision_chosen(settings: Settings) -> Settings:
    """Return the settings with this machine's choice in the place of `precision=auto`."""
    if settings.precision != "auto":
        return settings
    return settings.model_copy(update={"precision": fastest_precision(find_device(settings.device))})


def fastest_precision(device: torch.device) -> Literal["bf16", "fp32"]:
    """Return bf16 where the processor multiplies it natively. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        is_native = bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()
    else:
        is_native = False
    return "bf16" if is_native else "fp32"
