"""Resizing a model's layers to the weights of a pruned (slimmed) model, whose shapes alone record its widths."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from treadle._checkpoint.weights import load_weights, require_state_dict


def load_pruned_weights(
    model: nn.Module,
    weights: Mapping[str, Any],
    source: object,
    prunable_dims: Collection[tuple[str, int]] | None = None,
) -> None:
    """Narrow the model to the shapes of these weights, and load them.

    Args:
        source: where the weights came from, for messages.
        prunable_dims: the tensors' names and dimensions that pruning can narrow; None for all. Any other dimension
            that differs, as a head's may, is refused.
    """

    def is_narrower(name: str, old: Tensor) -> bool:
        new = weights.get(name)
        if not isinstance(new, Tensor) or new.is_sparse or new.ndim != old.ndim or new.shape == old.shape:
            return False
        for dim in range(old.ndim):
            if new.shape[dim] == old.shape[dim]:
                continue
            is_prunable = prunable_dims is None or (name, dim) in prunable_dims
            if not is_prunable or not 0 < new.shape[dim] < old.shape[dim]:
                return False
        return True

    require_state_dict(weights, source)
    narrower = {name: weights[name] for name, tensor in _named_tensors(model).items() if is_narrower(name, tensor)}
    replace_tensors(model, narrower)
    load_weights(model, weights, source)


def replace_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Put in parameters and buffers of new shapes, and update each layer's size attributes, such as `out_channels`."""
    old_tensors = _named_tensors(model)
    attentions = prunable_attentions(model)
    replacements = {}  # by the id of the old tensor, so that tied ones stay tied
    for name, tensor in tensors.items():
        if name in old_tensors:
            replacements[id(old_tensors[name])] = _converted_like(old_tensors[name], tensor)

    last_conv_width: dict[int, int] = {}  # the last convolution's old `out_channels`, mapped to its new one
    for layer in model.modules():
        if isinstance(layer, _NormBase) and not layer.state_dict():  # it has no tensor to tell its width
            layer.num_features = last_conv_width.get(layer.num_features, layer.num_features)
        new_tensors = _replace_in_layer(layer, replacements)
        if isinstance(layer, _ConvNd):
            old_width = layer.out_channels
            if new_tensors:
                _update_conv_sizes(layer)
            last_conv_width = {old_width: layer.out_channels}
        elif not new_tensors:
            continue
        elif isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = layer.weight.shape
        elif isinstance(layer, _NormBase):
            layer.num_features = new_tensors[0].shape[0]
        elif isinstance(layer, nn.PReLU):
            layer.num_parameters = new_tensors[0].shape[0]

    for attention in attentions:
        attention.attn_dim = attention.proj.in_features
        attention.num_heads = attention.attn_dim // attention.head_dim


class Attention(Protocol):
    """Multi-head self-attention as timm's `Attention` lays it out. This spares importing timm."""

    qkv: nn.Linear
    """Its outputs are ordered as (query, key or value; head; channel of the head)."""
    proj: nn.Linear
    num_heads: int
    head_dim: int
    attn_dim: int


def prunable_attentions(model: nn.Module) -> list[Attention]:
    """Return the attention layers that can lose heads: those in which only `qkv` and `proj` have a part per head."""
    return [cast(Attention, layer) for layer in model.modules() if _is_prunable_attention(layer)]


def _is_prunable_attention(layer: nn.Module) -> bool:
    has_sizes = all(hasattr(layer, name) for name in ("num_heads", "head_dim", "attn_dim"))
    if not has_sizes or not all(type(getattr(layer, name, None)) is nn.Linear for name in ("qkv", "proj")):
        return False
    owners = {name.partition(".")[0] for name, _ in layer.named_parameters()}
    return owners <= {"qkv", "proj", "q_norm", "k_norm"}  # all heads share those two norms


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _replace_in_layer(layer: nn.Module, replacements: Mapping[int, Tensor]) -> list[Tensor]:
    """Replace the layer's own parameters and buffers, and return the new ones."""
    new_tensors = []
    for name, tensor in [*layer._parameters.items(), *layer._buffers.items()]:
        if id(tensor) in replacements:
            setattr(layer, name, replacements[id(tensor)])
            new_tensors.append(replacements[id(tensor)])
    return new_tensors


def _update_conv_sizes(conv: _ConvNd) -> None:
    """Set `groups` and the numbers of channels, which are still the old ones, from the new weight."""
    is_depthwise = conv.groups == conv.in_channels > 1
    if is_depthwise:
        outputs_per_group = conv.out_channels // conv.groups
        conv.groups = len(conv.weight) // outputs_per_group
    if conv.transposed:  # the weight is (in, out / groups, ...)
        conv.in_channels = len(conv.weight)
        conv.out_channels = conv.weight.shape[1] * conv.groups
    else:  # the weight is (out, in / groups, ...)
        conv.out_channels = len(conv.weight)
        conv.in_channels = conv.weight.shape[1] * conv.groups


def _converted_like(old: Tensor, values: Tensor) -> Tensor:
    """Return a copy of `values` with the old tensor's device, dtype and memory format; a parameter if it is one."""
    order = old.dim_order()
    new = values.detach().to(old).permute(order).clone(memory_format=torch.contiguous_format)
    new = new.permute([order.index(dim) for dim in range(old.ndim)])
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
