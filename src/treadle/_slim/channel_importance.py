"""Channel importance for pruning: a first-order Taylor estimate of how the loss would change without each channel."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle._slim.channel_groups import ChannelGroups
from treadle._slim.model_copy import copy_model
from treadle._slim.tracing import Axis


def taylor_importance(
    model: nn.Module, channels: ChannelGroups, backward_passes: Callable[[nn.Module], Iterable[object]]
) -> np.ndarray:
    """Return each unit's importance.

    That is the change in each sample's loss, to first order, if the layers that read the unit got its mean instead;
    squared, and summed over the samples.

    A channel whose BatchNorm scale is zero scores zero. But scales alone cannot be compared between layers, since a
    layer's can all be doubled and the next one's weights halved.

    Args:
        model: the model to score. It is left as it is.
        channels: its units.
        backward_passes: runs forward and backward passes of the model that it is given, and yields after each.
    """
    model = copy_model(model).eval()
    for param in model.parameters():  # any gradient will do to make a graph, and those of large weights are slow
        param.requires_grad = param.is_floating_point() and param.ndim < 2
    for use in channels.weight_uses:
        if use.is_first:
            model.get_parameter(use.weight_name).requires_grad = True
    model.training = True  # for the objective alone: BatchNorm and dropout stay as they are at test time
    importance = np.zeros(channels.num_units)
    recorder = _LossChangeRecorder(model, channels)
    with recorder:
        for _ in backward_passes(model):
            importance += recorder.pop_importance()
    return importance


class _LossChangeRecorder(TorchFunctionMode):
    """While it is entered, it hooks the input of every convolution and linear layer, to see its gradient."""

    def __init__(self, model: nn.Module, channels: ChannelGroups) -> None:
        super().__init__()
        self._channels = channels
        self._input_axes = {id(model.get_parameter(use.weight_name)): use.input_axis for use in channels.weight_uses}
        self._loss_changes: list[tuple[Axis, np.ndarray]] = []  # each of shape (rows, input channels)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        axis = self._input_axes.get(id(args[1])) if len(args) > 1 else None
        if axis is not None and axis in self._channels.units:
            source, weight, *other_args = args
            if source.ndim > 1 and source.requires_grad and torch.is_grad_enabled():
                view = source.view_as(source)  # its gradient is this layer's alone
                channel_dim = view.ndim - weight.ndim + 1
                view.register_hook(partial(self._record, axis, view.detach(), channel_dim))
                args = (view, weight, *other_args)
        return func(*args, **(kwargs or {}))

    def pop_importance(self) -> np.ndarray | int:
        """Return each unit's importance in the backward pass that has just run, and forget that pass."""
        by_num_rows: dict[int, np.ndarray] = {}  # a layer may see several rows for each sample
        while self._loss_changes:
            axis, loss_change = self._loss_changes.pop()
            num_rows = len(loss_change)
            per_unit = by_num_rows.setdefault(num_rows, np.zeros((self._channels.num_units, num_rows)))
            np.add.at(per_unit, self._channels.units[axis], loss_change.T)
        finite_changes = [np.nan_to_num(changes, posinf=0, neginf=0) for changes in by_num_rows.values()]
        return sum(np.square(changes).sum(1) for changes in finite_changes)

    def _record(self, axis: Axis, activations: Tensor, channel_dim: int, gradient: Tensor) -> None:
        activations = _channels_last(activations, channel_dim)
        gradient = _channels_last(gradient, channel_dim)
        loss_change = ((activations - activations.mean((0, 1))) * gradient).sum(1)
        axis_length = len(self._channels.units[axis])
        loss_change = loss_change.unflatten(1, (-1, axis_length)).sum(1)  # over a grouped convolution's groups
        self._loss_changes.append((axis, loss_change.cpu().numpy()))


def _channels_last(tensor: Tensor, channel_dim: int) -> Tensor:
    """Return the values as float32, of shape (rows, positions, channels)."""
    return tensor.float().movedim(channel_dim, -1).reshape(len(tensor), -1, tensor.shape[channel_dim])
