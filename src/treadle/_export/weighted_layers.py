"""The convolutions and linear layers of an ONNX model, and the statistics of their activations on some data."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from torch import Tensor

from treadle._export.onnx_export import OnnxSession

Batch = Mapping[str, Tensor]
"""A model's inputs by name."""

_NUM_LEVELS = 255
_LEAST_SHARE_OF_PEAK = 1e-3


class ChannelStatistics:
    """The range and the variance of each channel of a tensor, over the batches that it has been given."""

    def __init__(self) -> None:
        self.lowest: np.ndarray = np.zeros(1)  # a quantised range always holds 0
        self.highest: np.ndarray = np.zeros(1)
        self._count = 0
        self._sums: np.ndarray = np.zeros(1)
        self._square_sums: np.ndarray = np.zeros(1)

    def update(self, values: np.ndarray, channel_axis: int) -> None:
        rows = np.moveaxis(values, channel_axis, -1).reshape(-1, values.shape[channel_axis])
        self.lowest = np.minimum(self.lowest, rows.min(0))
        self.highest = np.maximum(self.highest, rows.max(0))
        self._count += len(rows)
        self._sums = self._sums + rows.sum(0)
        self._square_sums = self._square_sums + np.einsum("rc,rc->c", rows, rows)

    def mean_squares(self) -> np.ndarray:
        return self._square_sums / self._count

    def variances(self) -> np.ndarray:
        return np.maximum(self.mean_squares() - (self._sums / self._count) ** 2, 0)

    def rounding_variance(self, divisors: np.ndarray | float = 1.0) -> float:
        """Return the variance of the error from rounding the tensor, over `divisors`, to one grid of 8 bits."""
        step = ((self.highest / divisors).max() - (self.lowest / divisors).min()) / _NUM_LEVELS
        return float(step**2 / 12)


@dataclass
class WeightedLayer:
    """A node that multiplies its input by a constant weight."""

    node: onnx.NodeProto
    weight: onnx.TensorProto
    inputs: ChannelStatistics
    outputs: ChannelStatistics

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def has_outputs_first(self) -> bool:
        """Whether the weight's first axis is that of the output channels."""
        return self.is_convolution or _has_flag(self.node, "transB")

    def matrix(self) -> np.ndarray:
        """Return the weight, of shape (output channels, all that each one reads)."""
        weight = numpy_helper.to_array(self.weight)
        return weight.reshape(len(weight), -1) if self.has_outputs_first else weight.T

    def smoothing_divisors(self) -> np.ndarray:
        """Return what to divide a linear layer's input channels by, so that they and the weights are equally uneven.

        This is SmoothQuant (Xiao et al., 2023). A few channels of a transformer are far larger than the rest, and would
        leave those only a few of the 256 levels.
        """
        input_peaks = _floored(np.maximum(self.inputs.highest, -self.inputs.lowest))
        weight_peaks = _floored(np.abs(self.matrix()).max(0))
        return np.sqrt(input_peaks / weight_peaks).astype(np.float32)

    def expected_error(self) -> float:
        """Return the share of an output channel's variance that rounding the activations would add, on average."""
        if self.is_convolution:  # its output is rounded too
            noise = self.inputs.rounding_variance() * np.square(self.matrix()).sum(1) + self.outputs.rounding_variance()
        else:
            divisors = self.smoothing_divisors()
            noise = self.inputs.rounding_variance(divisors) * np.square(self.matrix() * divisors).sum(1)
        return float(np.mean(noise / (noise + self.outputs.variances() + np.finfo(np.float32).tiny)))


def measured_layers(model: onnx.ModelProto, batches: Sequence[Batch]) -> list[WeightedLayer]:
    """Return the layers that have int8 kernels, with their statistics. Those that meet NaN or infinity are left out."""
    layers = _weighted_layers(model.graph)
    if not layers:
        return []
    watchers: dict[str, list[tuple[ChannelStatistics, int]]] = defaultdict(list)
    for layer in layers:
        channel_axis = 1 if layer.is_convolution else -1
        watchers[layer.node.input[0]].append((layer.inputs, channel_axis))
        watchers[layer.node.output[0]].append((layer.outputs, channel_axis))

    tapped = onnx.ModelProto()
    tapped.CopyFrom(model)
    del tapped.graph.output[:]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in watchers)
    session = OnnxSession(tapped.SerializeToString())
    for batch in batches:
        for name, values in zip(watchers, session(batch), strict=True):
            for statistics, channel_axis in watchers[name]:
                statistics.update(values, channel_axis)
    return [layer for layer in layers if np.isfinite(layer.outputs.variances()).all()]


def _weighted_layers(graph: onnx.GraphProto) -> list[WeightedLayer]:
    weights = {weight.name: weight for weight in graph.initializer if weight.data_type == onnx.TensorProto.FLOAT}
    num_uses = Counter(name for node in graph.node for name in node.input)
    activations = {value.name for value in graph.input}  # what depends on the inputs' values, not only on their shapes
    layers = []
    for node in graph.node:
        if node.op_type == "Shape" or activations.isdisjoint(node.input):
            continue
        activations.update(node.output)
        if node.op_type not in ("Conv", "Gemm", "MatMul") or _has_flag(node, "transA"):
            continue
        weight = weights.get(node.input[1])
        if weight and num_uses[weight.name] == 1 and (node.op_type == "Conv" or len(weight.dims) == 2):
            layers.append(WeightedLayer(node, weight, ChannelStatistics(), ChannelStatistics()))
    return layers


def _has_flag(node: onnx.NodeProto, name: str) -> bool:
    return any(attribute.name == name and attribute.i for attribute in node.attribute)


def _floored(peaks: np.ndarray) -> np.ndarray:
    return np.maximum(peaks, peaks.max() * _LEAST_SHARE_OF_PEAK + 1e-12)
