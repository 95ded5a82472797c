"""From a module to one ONNX file that has been seen to give the module's outputs."""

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

_TOLERANCE, _MOST_BYTES = 1e-3, 2**31

# ONNX Runtime reports to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def to_onnx(
    module: nn.Module,
    examples: Mapping[str, Tensor],
    shapes: Sequence[Sequence[int | str]],
    outputs: Sequence[str],
    metadata: Mapping[str, str],
) -> bytes:
    """The module takes `*inputs`. `shapes` are theirs, with a name for each size that is free."""
    if sum(own.nbytes for own in module.state_dict().values()) >= _MOST_BYTES:
        raise RunError("The model's weights are over 2 GB, which is the most that one ONNX file holds.")
    free = tuple({dim: size for dim, size in enumerate(shape) if isinstance(size, str)} for shape in shapes)
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                module,
                tuple(examples.values()),
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=(free,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise RunError(f"PyTorch cannot export this model to ONNX: {reason}") from None
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node, *proto.graph.value_info, *proto.graph.initializer):
        del part.metadata_props[:]  # stack traces, with the paths of the machine that exported it
    proto.producer_name, proto.producer_version = "treadle", __version__
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    return proto.SerializeToString()


class Session:
    """The file in ONNX Runtime, on as many of the CPU's threads as PyTorch has."""

    def __init__(self, content: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads slow what comes next
        with _refusing():
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[np.ndarray]:
        with _refusing():
            return self._session.run(None, {name: own.numpy() for name, own in inputs.items()})

    @torch.no_grad()
    def differences(self, module: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, float]:
        """The largest for each output. One that is more than rounding is an error."""
        found = {}
        wanted = [own.numpy() for own in _nest.leaves(module(*inputs.values()))]
        for output, ours, theirs in zip(self._session.get_outputs(), self(inputs), wanted, strict=True):
            found[output.name] = _largest_difference(ours, theirs)
            if not found[output.name] <= _allowed_difference(theirs):
                raise RunError(
                    f"ONNX Runtime's {output.name} differ from PyTorch's by {found[output.name]:.3g}, so no file was "
                    "written."
                )
        return found


def _largest_difference(exported: np.ndarray, original: np.ndarray) -> float:
    """Infinities and NaN agree where both have the same."""
    if exported.shape != original.shape:
        return np.inf
    differs = (exported != original) & ~(np.isnan(exported) & np.isnan(original))
    return float(np.abs(exported[differs].astype(float) - original[differs].astype(float)).max(initial=0))


def _allowed_difference(original: np.ndarray) -> float:
    """Rounding, at the scale of the output. Whole numbers and booleans have none."""
    if original.dtype.kind != "f":
        return 0
    is_a_mask = ~(np.abs(original) < np.finfo(original.dtype).max / 2)  # infinite, or the type's lowest value
    return _TOLERANCE * float(np.abs(original[~is_a_mask]).max(initial=1))


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no other base
        raise RunError(f"ONNX Runtime cannot run the exported model, so no file was written: {error}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks much of its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
