"""Giving a model's layers other widths. A slimmed model's widths are the shapes of its stored weights."""

from collections.abc import Mapping
from operator import le
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from treadle._checkpoint.weights import load_weights


def take_widths(model: nn.Module, weights: Mapping[str, Any], source: object) -> None:
    """Narrow the model to the shapes of these weights, and load them."""
    own = dict([*model.named_parameters(), *model.named_buffers()])
    shapes = {name: (weights[name].shape, tensor.shape) for name, tensor in own.items() if name in weights}
    narrower = [n for n, (new, old) in shapes.items() if new != old and len(new) == len(old) and all(map(le, new, old))]
    replace_tensors(model, {name: weights[name] for name in narrower})
    load_weights(model, weights, source)


def replace_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Put in parameters and buffers of new shapes, and let each layer know its new size."""
    own = dict([*model.named_parameters(), *model.named_buffers()])
    new = {id(own[name]): _like(own[name], tensor) for name, tensor in tensors.items() if name in own}
    for layer in model.modules():
        is_depthwise = isinstance(layer, _ConvNd) and layer.groups == layer.in_channels > 1
        outputs_each = layer.out_channels // layer.groups if isinstance(layer, _ConvNd) else 1
        changed = [(name, t) for name, t in [*layer._parameters.items(), *layer._buffers.items()] if id(t) in new]
        for name, tensor in changed:
            setattr(layer, name, new[id(tensor)])
        if not changed:
            continue
        shape = new[id(changed[0][1])].shape
        if isinstance(layer, _ConvNd):
            layer.groups = len(layer.weight) // outputs_each if is_depthwise else layer.groups
            sides = len(layer.weight), layer.weight.shape[1] * layer.groups
            layer.out_channels, layer.in_channels = sides[:: -1 if layer.transposed else 1]
        elif isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = layer.weight.shape
        elif isinstance(layer, _NormBase):
            layer.num_features = shape[0]
        elif isinstance(layer, nn.PReLU):
            layer.num_parameters = shape[0]


def _like(old: Tensor, values: Tensor) -> Tensor:
    """On the old one's device, and in its type and order in memory."""
    order = old.dim_order()
    new = values.detach().to(old).permute(order).clone(memory_format=torch.contiguous_format)
    new = new.permute([order.index(dim) for dim in range(old.ndim)])
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
