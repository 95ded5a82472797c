"""ONNX export of a module to one file, and checking its outputs in ONNX Runtime against PyTorch's."""

import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._version import __version__
from treadle.errors import RunError

_RELATIVE_TOLERANCE = 1e-3
_MAX_FILE_BYTES = 2**31

# ONNX Runtime reports to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def to_onnx(
    module: nn.Module,
    examples: Mapping[str, Tensor],
    shapes: Sequence[Sequence[int | str]],
    outputs: Sequence[str],
    metadata: Mapping[str, str],
) -> bytes:
    """Return the content of the ONNX file.

    Args:
        module: the model to export. Its `forward` takes `*inputs`.
        examples: an example of each input, by name.
        shapes: each input's shape, with a name in place of each dynamic size.
        outputs: the names of the outputs.
        metadata: texts to store in the file, by key.
    """
    if sum(tensor.nbytes for tensor in module.state_dict().values()) >= _MAX_FILE_BYTES:
        raise RunError("The model's weights are over 2 GB, which is the most that one ONNX file holds.")
    dynamic_dims = tuple({dim: size for dim, size in enumerate(shape) if isinstance(size, str)} for shape in shapes)
    try:
        with quiet():
            program: Any = torch.onnx.export(
                module,
                tuple(examples.values()),
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=(dynamic_dims,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"PyTorch cannot export this model to ONNX: {_root_cause(error)}") from None
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node, *proto.graph.value_info, *proto.graph.initializer):
        del part.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    proto.producer_name = "treadle"
    proto.producer_version = __version__
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    return proto.SerializeToString()


class OnnxSession:
    """An exported model in ONNX Runtime, on as many CPU threads as PyTorch uses."""

    def __init__(self, content: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # fatal errors only
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads slow what comes next
        with _as_run_error():
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[np.ndarray]:
        with _as_run_error():
            return self._session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})

    @torch.no_grad()
    def differences(self, module: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, float]:
        """Return each output's largest difference from `module`'s. Raise a `RunError` if one is more than rounding."""
        differences = {}
        originals = [tensor.numpy() for tensor in _nest.leaves(module(*inputs.values()))]
        for output, exported, original in zip(self._session.get_outputs(), self(inputs), originals, strict=True):
            difference = _largest_difference(exported, original)
            if not difference <= _allowed_difference(original):  # NaN fails too
                raise RunError(
                    f"ONNX Runtime's {output.name} differ from PyTorch's by {difference:.3g}, so no file was written."
                )
            differences[output.name] = difference
        return differences


def _root_cause(error: BaseException) -> str:
    """Return the first line of the innermost error."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _largest_difference(exported: np.ndarray, original: np.ndarray) -> float:
    """Return the largest absolute difference. Infinities and NaN agree where both have the same."""
    if exported.shape != original.shape:
        return np.inf
    differs = (exported != original) & ~(np.isnan(exported) & np.isnan(original))
    errors = np.abs(exported[differs].astype(float) - original[differs].astype(float))
    return float(errors.max(initial=0))


def _allowed_difference(original: np.ndarray) -> float:
    """Return what rounding explains at the scale of the output. For integers and booleans that is 0."""
    if original.dtype.kind != "f":
        return 0
    is_mask_value = ~(np.abs(original) < np.finfo(original.dtype).max / 2)  # infinite, or the type's lowest value
    return _RELATIVE_TOLERANCE * float(np.abs(original[~is_mask_value]).max(initial=1))


@contextmanager
def _as_run_error() -> Iterator[None]:
    """Turn any error of ONNX Runtime into a `RunError`."""
    try:
        yield
    except Exception as error:  # its errors share no other base
        raise RunError(f"ONNX Runtime cannot run the exported model, so no file was written: {error}") from None


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter's logs and warnings, which are about its own workings."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
