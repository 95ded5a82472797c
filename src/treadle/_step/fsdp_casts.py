"""Keeping mixed precision from holding a sharded model whole.

Autocast casts each gathered weight to half precision, and autograd would save that copy until the backward pass. So
the weight is saved in its place, which FSDP frees and gathers again, and the backward pass casts it once more.
"""

from collections.abc import Container
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class _Cast(NamedTuple):
    """A view of a parameter's copy in another type."""

    param: Tensor
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Kept(NamedTuple):
    """Any other tensor. With hooks, autograd no longer checks that it stays unchanged."""

    tensor: Tensor
    version: int


def recasting_in_backward(gathered_params: Container[Tensor]) -> AbstractContextManager[None]:
    """Return the context for a forward pass that saves no cast of these parameters."""
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, gathered_params), _unpack)


@torch.compiler.disable
def _pack(gathered_params: Container[Tensor], tensor: Tensor) -> _Cast | _Kept:
    copy = tensor if tensor._base is None else tensor._base
    if copy.dtype == tensor.dtype and copy.grad_fn and copy.grad_fn.name() == "ToCopyBackward0":
        source_node, _ = copy.grad_fn.next_functions[0]
        param = getattr(source_node, "variable", None)  # only a leaf's node has one
        layout = (copy.device, copy.stride())
        if param is not None and param in gathered_params and (param.device, param.stride()) == layout:
            return _Cast(param, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    return _Kept(tensor.detach(), tensor._version)


@torch.compiler.disable
def _unpack(saved: _Cast | _Kept) -> Tensor:
    if isinstance(saved, _Cast):
        return saved.param.detach().to(saved.dtype, copy=True).as_strided(saved.shape, saved.stride, saved.offset)
    if saved.tensor._version != saved.version:
        raise RuntimeError(
            f"A tensor of shape {tuple(saved.tensor.shape)} that the backward pass needs has been modified by an "
            "inplace operation."
        )
    return saved.tensor
