"""What `precision=auto` chooses."""

from typing import Literal

import torch


def fastest_precision(device: torch.device) -> Literal["bf16", "fp32"]:
    """Return bf16 where the processor multiplies it natively. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        is_native = bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()
    else:
        is_native = False
    return "bf16" if is_native else "fp32"
