"""Converting a metric's inputs to tensors, and its sums to 64 bits."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from treadle import _nest


def as_tensor(value: Any) -> Any:
    """Return a tensor detached, an array or a list of numbers as a tensor, and anything else unchanged."""
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    if _is_list_of_numbers(value) or hasattr(value, "__array_interface__"):
        with suppress(ValueError, TypeError):  # ragged lists stay lists
            return torch.as_tensor(value)
    return value


def to_64_bit(value: Tensor | float) -> Tensor:
    """Return the value as int64 or float64. A float32 counter stops at 2**24, which is 64 masks of 512 by 512."""
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)
    if value.dtype == torch.int64:
        return value
    if not value.is_floating_point():
        return value.long()
    if value.is_mps:  # MPS has no float64
        return value.detach().cpu().double()
    return value.detach().double()


def _is_list_of_numbers(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(leaf, (int, float)) for leaf in _nest.leaves(value))
