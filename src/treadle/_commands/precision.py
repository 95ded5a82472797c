"""What `precision=auto` chooses."""

from typing import Literal

import torch

from treadle._distributed.devices import find_device
from treadle._recipes.core.job import Job
from treadle._recipes.image.settings import ImageSettings

_MAX_WIDTH_FOR_FP32 = 32
"""On a CPU, torch 2.14 gives a wrong bf16 gradient for a strided convolution over a map that is one pixel wide.

Images this narrow shrink to such maps, and gain little from bf16.
"""


def precision_of(job: Job) -> str:
    """Return the job's precision, with this machine's choice in the place of `auto`. The job must have its facts."""
    settings = job.settings
    if settings.precision != "auto":
        return settings.precision
    device = find_device(settings.device)
    if device.type == "cpu" and isinstance(settings, ImageSettings):
        width, _ = job.facts.get("size", (settings.image_size, settings.image_size))
        if width <= _MAX_WIDTH_FOR_FP32:
            return "fp32"
    return fastest_precision(device)


def fastest_precision(device: torch.device) -> Literal["bf16", "fp32"]:
    """Return bf16 where the processor multiplies it natively. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        is_native = bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()
    else:
        is_native = False
    return "bf16" if is_native else "fp32"
