"""Static int8 quantisation of an ONNX model by ONNX Runtime, in as many layers as leave its outputs nearly the same."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from treadle._export.onnx_export import OnnxSession, quiet
from treadle._export.weighted_layers import Batch, ChannelStatistics, WeightedLayer, measured_layers
from treadle.errors import SettingError

MAX_ERROR = 0.01
"""The largest mean squared error of an output, as a share of its variance."""

_FLOAT_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
"""The shares of the layers to try leaving in float32."""
_BETWEEN_CONVOLUTIONS = ("Relu", "Clip", "Add", "MaxPool")
"""Left in float32 between two int8 convolutions, these would cost two conversions each."""


class Quantised(NamedTuple):
    """A model in int8."""

    content: bytes
    num_quantised: int
    num_layers: int
    """All of its convolutions and linear layers that could have been quantised."""
    error: float
    """As `MAX_ERROR` measures it."""


def quantise(content: bytes, calibration: Sequence[Batch], trial: Sequence[Batch]) -> Quantised:
    """Quantise all layers, and then ever fewer, until the error is small. Those that rounding harms most go first.

    Args:
        content: the model in float32.
        calibration: the batches that give the activations' ranges.
        trial: other batches, on which the error is measured.
    """
    with tempfile.TemporaryDirectory() as folder, quiet():
        model = _with_constants_folded(content, Path(folder))
        layers = sorted(measured_layers(model, calibration), key=WeightedLayer.expected_error)
        if not layers:
            raise SettingError("This model has no convolution or linear layer to quantise. Export it without --int8.")
        original = OnnxSession(content)
        counts = dict.fromkeys(len(layers) - math.ceil(share * len(layers)) for share in _FLOAT_SHARES)
        for count in filter(None, counts):
            candidate = _quantise_layers(model, layers[:count], calibration, Path(folder))
            error = _relative_error(OnnxSession(candidate), original, trial)
            if error <= MAX_ERROR:
                return Quantised(candidate, count, len(layers), error)
    raise SettingError(
        f"With only {count} of its {len(layers)} layers in int8, this model's outputs still change by {error:.1%} of "
        f"their variance, where {MAX_ERROR:.0%} is allowed. Export it without --int8."
    )


def _with_constants_folded(content: bytes, folder: Path) -> onnx.ModelProto:
    """Return the model with each BatchNorm merged into its convolution, and each weight a plain constant."""
    from onnxruntime.quantization import quant_pre_process

    (folder / "float.onnx").write_bytes(content)
    quant_pre_process(folder / "float.onnx", folder / "folded.onnx", skip_symbolic_shape=True)
    model = onnx.load(folder / "folded.onnx")
    for index, node in enumerate(model.graph.node):  # the quantiser knows nodes by their names
        node.name = f"{node.op_type}_{index}"
    return model


def _quantise_layers(
    model: onnx.ModelProto, layers: Sequence[WeightedLayer], calibration: Sequence[Batch], folder: Path
) -> bytes:
    from onnxruntime.quantization import QuantType, quantize_static

    onnx.save(_smoothed(model, layers), folder / "smoothed.onnx")
    quantize_static(
        folder / "smoothed.onnx",
        folder / "int8.onnx",
        _Reader(calibration),
        nodes_to_quantize=_node_names(model.graph, layers),
        op_types_to_quantize=["Conv", "Gemm", "MatMul", *_BETWEEN_CONVOLUTIONS],
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        per_channel=True,
        reduce_range=True,  # on x86 processors without VNNI, products with weights of all 8 bits overflow
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
    )
    return (folder / "int8.onnx").read_bytes()


def _smoothed(model: onnx.ModelProto, layers: Sequence[WeightedLayer]) -> onnx.ModelProto:
    """Return a model with the same outputs, in which the linear ones of these layers have smoothed inputs."""
    linear_layers = {layer.node.name: layer for layer in layers if not layer.is_convolution}
    smoothed = onnx.ModelProto()
    smoothed.CopyFrom(model)
    graph = smoothed.graph
    weights = {weight.name: weight for weight in graph.initializer}
    del graph.node[:]
    for node in model.graph.node:
        layer = linear_layers.get(node.name)
        if layer is None:
            graph.node.append(node)
            continue
        divisors = layer.smoothing_divisors()
        matrix = layer.matrix() * divisors
        weight = matrix if layer.has_outputs_first else matrix.T
        weights[layer.weight.name].CopyFrom(numpy_helper.from_array(weight, layer.weight.name))
        factors_name = f"{node.name}_factors"
        input_name = f"{node.name}_smoothed"
        graph.initializer.append(numpy_helper.from_array(1 / divisors, factors_name))
        graph.node.extend([helper.make_node("Mul", [node.input[0], factors_name], [input_name], input_name), node])
        graph.node[-1].input[0] = input_name
    return smoothed


def _node_names(graph: onnx.GraphProto, layers: Sequence[WeightedLayer]) -> list[str]:
    """Return the names of the layers' nodes, and of the simple ones that read only what int8 convolutions give."""
    names = [layer.node.name for layer in layers]
    in_int8 = {layer.node.output[0] for layer in layers if layer.is_convolution}
    for node in graph.node:
        operands = node.input if node.op_type == "Add" else node.input[:1]
        if node.op_type in _BETWEEN_CONVOLUTIONS and in_int8.issuperset(operands):
            names.append(node.name)
            in_int8.add(node.output[0])
    return names


class _Reader:
    """Batches, as ONNX Runtime's calibration reads them."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in next(self._batches, {}).items()}


def _relative_error(candidate: OnnxSession, original: OnnxSession, batches: Sequence[Batch]) -> float:
    """Return the worst output's mean squared error, over its channels' mean variance. The channels are dimension 1.

    It keeps only sums, since a segmenter's outputs for all the batches may take gigabytes.
    """
    originals: dict[int, ChannelStatistics] = defaultdict(ChannelStatistics)
    errors: dict[int, ChannelStatistics] = defaultdict(ChannelStatistics)
    for batch in batches:
        for index, outputs in enumerate(zip(candidate(batch), original(batch), strict=True)):
            actual, expected = (_with_channels(output).astype(np.float64) for output in outputs)
            originals[index].update(expected, channel_axis=1)
            errors[index].update(actual - expected, channel_axis=1)
    tiny = np.finfo(np.float32).tiny
    shares = [errors[index].mean_squares().mean() / (originals[index].variances().mean() + tiny) for index in errors]
    return float(np.nan_to_num(shares, nan=np.inf).max())


def _with_channels(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, 1) if values.ndim < 2 else values
