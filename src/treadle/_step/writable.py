"""Which buffers can be restored and broadcast."""

import torch
from torch import Tensor


def is_writable(buffer: Tensor) -> bool:
    """Return False for a sparse or an expanded tensor. `copy_` cannot fill those, and they are taken as constants."""
    if buffer.layout != torch.strided:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()
