"""Giving a model's layers other widths. A slimmed model's widths are the shapes of its stored weights."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from treadle._checkpoint.weights import load_weights, require_weights


def take_widths(
    model: nn.Module, weights: Mapping[str, Any], source: object, inner: Collection[tuple[str, int]] | None = None
) -> None:
    """Narrow the model to the shapes of these weights, and load them.

    `inner` are the tensors' dimensions that slimming can narrow. Any other that differs, as a head's may, is refused.
    """

    def is_narrower(name: str, old: Tensor) -> bool:
        new = weights.get(name)
        if not isinstance(new, Tensor) or new.is_sparse or new.ndim != old.ndim or new.shape == old.shape:
            return False
        changed = [dim for dim in range(old.ndim) if new.shape[dim] != old.shape[dim]]
        return all(0 < new.shape[dim] < old.shape[dim] and (inner is None or (name, dim) in inner) for dim in changed)

    require_weights(weights, source)
    own = [*model.named_parameters(), *model.named_buffers()]
    replace_tensors(model, {name: weights[name] for name, old in own if is_narrower(name, old)})
    load_weights(model, weights, source)


def replace_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Put in parameters and buffers of new shapes, and let each layer know its new size."""
    own = dict([*model.named_parameters(), *model.named_buffers()])
    new = {id(own[name]): _like(own[name], tensor) for name, tensor in tensors.items() if name in own}
    latest: dict[int, int] = {}  # the old and the new outputs of the last convolution
    for layer in model.modules():
        if isinstance(layer, _ConvNd):
            before, latest = layer.out_channels, {}
        elif isinstance(layer, _NormBase) and not layer.state_dict():  # it has no tensor to tell its width
            layer.num_features = latest.get(layer.num_features, layer.num_features)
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
            latest = {before: layer.out_channels}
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
