"""Tracing channels through a real forward pass, to learn which ones can only be pruned together.

Each channel gets an id, which travels with its tensor. Channels that meet, as in a residual connection, are tied.
Those that reach the output, or an operation that has no rule here, are pinned: they cannot be pruned.
All the channels of an attention head share one id.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle import _nest
from treadle._checkpoint.widths import prunable_attentions

Axis = tuple[str, int]
"""A parameter or buffer by name, and one of its dimensions."""

# The names of torch's functions, without their underscores at either end.
_WEIGHTED_OPS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear"
_PER_CHANNEL_OPS = "batch_norm instance_norm prelu"
_BINARY_OPS = "add sub mul div truediv radd rsub rmul iadd isub imul itruediv pow maximum minimum"
_CONCATENATION_OPS = "cat concat concatenate"
_REDUCTION_OPS = "mean sum amax amin"
_SPATIAL_OPS = """avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
interpolate"""
_ELEMENTWISE_OPS = """relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh
softplus clamp clip abs neg exp sqrt rsqrt square contiguous clone detach float double half bfloat16 to type_as
dropout dropout1d dropout2d dropout3d"""
_REARRANGING_OPS = """view reshape flatten unflatten squeeze unsqueeze permute transpose expand expand_as flip getitem
pixel_unshuffle"""


class Channels(NamedTuple):
    """Where a tensor's channels lie, and the id of each."""

    dim: int
    ids: np.ndarray


class WeightUse(NamedTuple):
    """One use of a convolution's or a linear layer's weight."""

    weight_name: str
    flops_per_element: float
    """The FLOPs for each of the weight's elements."""
    input_dim: int | None
    """The weight's dimension that meets all of the input's channels. A grouped convolution has none."""
    is_first: bool
    """Whether its input's channels come from no other such layer."""

    @property
    def input_axis(self) -> Axis:
        """The weight's axis of input channels. For a grouped convolution, those of one group."""
        return self.weight_name, 1 if self.input_dim is None else self.input_dim

    @property
    def output_axis(self) -> Axis:
        """The weight's axis of output channels. A transposed convolution has them second."""
        return self.weight_name, 1 if self.input_dim == 0 else 0


class _Operation(NamedTuple):
    """One call of a torch function."""

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    output: Tensor


class ChannelTracer(TorchFunctionMode):
    """While it is entered, it sees every torch call and records which channels are tied and which are pinned.

    Each `_trace_*` rule returns the channels of an operation's output. If it returns None, the inputs are pinned.

    Args:
        model: the model that will be run.
        trusts_sizes: whether to assume that the 400 in `x.view(-1, 400)` was computed from a shape, and is no constant.
            If not, the channels that it counts are pinned.
    """

    def __init__(self, model: nn.Module, *, trusts_sizes: bool) -> None:
        super().__init__()
        self.num_channels = 0
        self.ids_by_axis: dict[Axis, np.ndarray] = {}
        self.weight_uses: list[WeightUse] = []
        self.ties: list[tuple[np.ndarray, np.ndarray]] = []
        """Pairs of arrays of ids. The channels at the same index are tied."""
        self.pins: list[tuple[np.ndarray, str]] = []
        """Ids that must stay, with the operation to blame, or an empty text."""
        self.pinned_tensors: dict[str, str] = {}
        """The model's tensors that also went into an unknown operation, with that operation."""
        self.head_ids: list[int] = []
        """The ids that stand for whole attention heads."""
        self.attention_flops: list[tuple[Axis, int]] = []
        """For each use of an attention layer, an axis of its heads and the FLOPs of its two products."""
        self._trusts_sizes = trusts_sizes
        self._names = {id(tensor): name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
        self._traced: dict[int, tuple[Tensor, Channels]] = {}  # holding the tensor keeps its `id` from being reused
        self._qkv_ids: dict[int, np.ndarray] = {}  # by the `id` of the weight
        self._projected_ids: dict[int, np.ndarray] = {}
        if trusts_sizes:  # the number of heads is such a size
            self._number_heads(model)
        rules: dict[str, Callable[[_Operation], Channels | None]] = {
            _WEIGHTED_OPS: self._trace_weighted,
            _PER_CHANNEL_OPS: self._trace_per_channel,
            _BINARY_OPS: self._trace_binary,
            _CONCATENATION_OPS: self._trace_concatenation,
            _REDUCTION_OPS: self._trace_reduction,
            _SPATIAL_OPS: self._trace_spatial,
            _ELEMENTWISE_OPS: self._trace_elementwise,
            _REARRANGING_OPS: self._trace_rearrangement,
            "pad": self._trace_padding,
            "pixel_shuffle": self._trace_pixel_shuffle,
        }
        self._rules = {name: rule for names, rule in rules.items() for name in names.split()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name = getattr(func, "__name__", "an operation").strip("_")
        inputs = [leaf for leaf in _nest.leaves([args, kwargs]) if id(leaf) in self._traced or id(leaf) in self._names]
        if not inputs or not (name == "setitem" or _tensors_in(output)):
            return output
        channels = None
        if name in self._rules and args and isinstance(output, Tensor):
            channels = self._rules[name](_Operation(name, func, args, kwargs, output))
        if channels:
            self._traced[id(output)] = output, channels
        else:
            self.pin(inputs, name)
        return output

    def pin(self, tensors: object, reason: str) -> None:
        """Keep the channels of these nested tensors from being pruned."""
        for tensor in _nest.leaves(tensors):
            if channels := self._channels_of(tensor):
                self.pins.append((channels.ids, reason))
            elif id(tensor) in self._names:
                self.pinned_tensors[self._names[id(tensor)]] = reason

    def _number_heads(self, model: nn.Module) -> None:
        """Give ids to the heads, at both ends of each attention layer. What lies between the two is not followed."""
        for attention in prunable_attentions(model):
            heads = self._new_ids(attention.num_heads)
            self.head_ids += heads.tolist()
            self._qkv_ids[id(attention.qkv.weight)] = np.tile(heads.repeat(attention.head_dim), 3)
            self._projected_ids[id(attention.proj.weight)] = heads.repeat(attention.head_dim)

    def _trace_weighted(self, op: _Operation) -> Channels | None:
        """A convolution or a linear layer makes new channels, unless it is depthwise."""
        arguments = {**dict(zip(("input", "weight", "bias"), op.args, strict=False)), **op.kwargs}
        source = arguments["input"]
        weight = arguments["weight"]
        bias = arguments.get("bias")
        groups = op.args[6] if len(op.args) > 6 else op.kwargs.get("groups", 1)
        is_transposed = "transpose" in op.name
        if not self._belong_to_model(weight, bias):
            self.pins.append((self._new_ids(0), "a layer with computed weights"))
            return None
        if is_transposed and groups > 1:
            return None
        weight_input_dim = 0 if is_transposed else 1
        weight_output_dim = 1 - weight_input_dim
        dim = source.ndim - weight.ndim + 1
        input_ids = self._projected_ids.get(id(weight))
        if input_ids is None:
            input_ids = self._ids_along(source, dim, op.name)
        width = op.output.shape[dim]
        if groups > 1 and weight.shape[1] == 1:  # depthwise
            output_ids = input_ids.repeat(width // groups)
        else:  # groups must stay of one size, so each loses the same positions
            output_ids = np.tile(self._new_ids(width // groups), groups)
            first_group_ids = input_ids[: len(input_ids) // groups]
            self.ties.append((input_ids, np.tile(first_group_ids, groups)))
            self._label_axis(weight, weight_input_dim, first_group_ids)
        row_ids = self._qkv_ids.get(id(weight), output_ids)
        self._label_axis(weight, weight_output_dim, row_ids)
        self._label_axis(bias, 0, row_ids)
        if id(weight) in self._projected_ids:  # the source is (batch, tokens, channels)
            self.attention_flops.append(((self._names[id(weight)], 1), 4 * source.numel() * source.shape[-2]))
        num_positions = source.numel() / source.shape[dim] if is_transposed else op.output.numel() / width
        self.weight_uses.append(
            WeightUse(
                weight_name=self._names[id(weight)],
                flops_per_element=2 * num_positions,
                input_dim=weight_input_dim if groups == 1 else None,
                is_first=not self._channels_of(source),
            )
        )
        return Channels(dim, output_ids)

    def _trace_per_channel(self, op: _Operation) -> Channels | None:
        """A normalization or a PReLU has parameters and statistics that go with their channels."""
        tensors = _tensors_in([op.args[1:], op.kwargs])
        if not self._belong_to_model(*tensors) or op.output.ndim < 2:
            return None
        ids = self._ids_along(op.args[0], 1, op.name)
        for tensor in tensors:
            if tensor.numel() == len(ids):
                self._label_axis(tensor, 0, ids)
        return Channels(1, ids)

    def _trace_binary(self, op: _Operation) -> Channels | None:
        """A sum or a product ties the channels of its operands."""
        operands = _tensors_in([op.args, op.kwargs])
        traced = [(channels, tensor.ndim) for tensor in operands if (channels := self._channels_of(tensor))]
        if not traced:
            return None
        widest, ndim = max(traced, key=lambda pair: len(pair[0].ids))
        dim_from_end = widest.dim - ndim  # broadcasting aligns the last dimensions
        if len(widest.ids) != op.output.shape[dim_from_end]:
            return None
        for tensor in operands:
            dim = dim_from_end + tensor.ndim
            if dim < 0 or tensor.shape[dim] != len(widest.ids):
                self.pin(tensor, op.name)
            elif id(tensor) in self._names:
                self._label_axis(tensor, dim, widest.ids)
            else:
                self.ties.append((widest.ids, self._ids_along(tensor, dim, op.name)))
        return Channels(dim_from_end + op.output.ndim, widest.ids)

    def _trace_concatenation(self, op: _Operation) -> Channels | None:
        """Along the channels, the ids are concatenated too. Along another dimension, they are tied."""
        tensors = op.args[0]
        dim = next((channels.dim for tensor in tensors if (channels := self._channels_of(tensor))), None)
        if dim is None or any(tensor.ndim != op.output.ndim for tensor in tensors):
            return None
        parts = [self._ids_along(tensor, dim, op.name) for tensor in tensors]
        if sum(map(len, parts)) == op.output.shape[dim]:
            return Channels(dim, np.concatenate(parts))
        self.ties += [(parts[0], part) for part in parts]
        return Channels(dim, parts[0])

    def _trace_reduction(self, op: _Operation) -> Channels | None:
        """The channels survive a reduction over other dimensions."""
        source = op.args[0]
        channels = self._channels_of(source)
        dim_argument = op.args[1] if len(op.args) > 1 else op.kwargs.get("dim")
        reduced_dims = [dim % source.ndim for dim in _nest.leaves(dim_argument) if isinstance(dim, int)]
        if not channels or not reduced_dims or channels.dim in reduced_dims:
            return None
        if op.output.ndim == source.ndim:  # keepdim
            return channels
        num_removed_before = sum(dim < channels.dim for dim in reduced_dims)
        return Channels(channels.dim - num_removed_before, channels.ids)

    def _trace_pixel_shuffle(self, op: _Operation) -> Channels | None:
        """The input channels that make up one output channel are tied."""
        dim = op.output.ndim - 3
        ids = self._ids_along(op.args[0], dim, op.name).reshape(op.output.shape[-3], -1)  # (output channels, factor²)
        self.ties += [(ids[:, 0], column) for column in ids.T]
        return Channels(dim, ids[:, 0])

    def _trace_spatial(self, op: _Operation) -> Channels | None:
        """Pooling and resizing keep the channels, unless those lie in a spatial dimension."""
        channels = self._channels_of(op.args[0])
        num_spatial_dims = int(op.name[-2]) if op.name.endswith("d") else op.output.ndim - 2
        return channels if channels and channels.dim < op.output.ndim - num_spatial_dims else None

    def _trace_elementwise(self, op: _Operation) -> Channels | None:
        return self._channels_of(op.args[0])

    def _trace_padding(self, op: _Operation) -> Channels | None:
        """Padding keeps the channels, unless it pads their dimension."""
        source = op.args[0]
        channels = self._channels_of(source)
        if not channels or not op.output.numel():
            return None
        widths = op.args[1] if len(op.args) > 1 else op.kwargs["pad"]  # a pair for each dimension, from the last
        start = 2 * (source.ndim - 1 - channels.dim)
        return None if any(widths[start : start + 2]) else channels

    def _trace_rearrangement(self, op: _Operation) -> Channels | None:
        """Apply the operation to a tensor that holds each channel's index, and see where the indices end up."""
        source = op.args[0]
        channels = self._channels_of(source)
        if not channels or not op.output.numel() or op.output.dtype != source.dtype:
            return None
        width = len(channels.ids)
        shape = [-1 if dim == channels.dim else 1 for dim in range(source.ndim)]
        indices = torch.empty_like(source, dtype=torch.float32).copy_(torch.arange(width).view(shape))
        moved = op.function(indices, *op.args[1:], **op.kwargs)
        varying_dims = [dim for dim in range(moved.ndim) if moved.ne(moved.narrow(dim, 0, 1)).any()]
        if len(varying_dims) != 1:
            return None
        new_dim = varying_dims[0]
        order = moved.movedim(new_dim, -1)[(0,) * (moved.ndim - 1)].long().cpu().numpy()
        takes_sizes = op.name in ("view", "reshape", "unflatten", "expand")
        is_width_spelt_out = takes_sizes and len(order) in _nest.leaves([op.args[1:], op.kwargs])
        if is_width_spelt_out and not self._trusts_sizes:
            return None
        if np.ptp(np.bincount(order, minlength=width)):  # some channels occur more often than others, as in a slice
            return None
        return Channels(new_dim, channels.ids[order])

    def _channels_of(self, tensor: object) -> Channels | None:
        return self._traced[id(tensor)][1] if id(tensor) in self._traced else None

    def _ids_along(self, tensor: Tensor, dim: int, op_name: str) -> np.ndarray:
        """Return the ids along `dim`. If the tensor's channels lie elsewhere, or are unknown, all are pinned."""
        channels = self._channels_of(tensor)
        if channels and channels.dim == dim:
            return channels.ids
        self.pin(tensor, op_name)
        ids = self._new_ids(tensor.shape[dim])
        self.pins.append((ids, ""))
        return ids

    def _new_ids(self, count: int) -> np.ndarray:
        first = self.num_channels
        self.num_channels += count
        return np.arange(first, self.num_channels)

    def _belong_to_model(self, *tensors: Tensor | None) -> bool:
        """Return whether each is a parameter, a buffer or None, and so was not computed in the forward pass."""
        return all(tensor is None or id(tensor) in self._names for tensor in tensors)

    def _label_axis(self, tensor: Tensor | None, dim: int, ids: np.ndarray) -> None:
        """Record which channels lie along a dimension of a parameter or buffer."""
        if tensor is None:
            return
        first_ids = self.ids_by_axis.setdefault((self._names[id(tensor)], dim), ids)
        self.ties.append((first_ids, ids))  # a layer that is used twice ties the channels that it meets


def _tensors_in(nest: object) -> list[Tensor]:
    return [leaf for leaf in _nest.leaves(nest) if isinstance(leaf, Tensor)]
