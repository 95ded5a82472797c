"""`treadle export`: writing a run's best model as an ONNX file, and checking it in ONNX Runtime."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from treadle._commands.best_weights import best_model
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.stored import StoredRun
from treadle._export.onnx_export import OnnxSession, to_onnx
from treadle._latency import median_latencies
from treadle._recipes.core.export_spec import (
    ExportedModel,
    ExportSpec,
    at_typical_sizes,
    example_inputs,
    export_metadata,
)
from treadle._run.outputs import require_replaceable, write_output
from treadle._run.text import format_amount
from treadle.errors import RunError


class CheckedExport(NamedTuple):
    """An ONNX file that gives what PyTorch gives."""

    content: bytes
    session: OnnxSession
    differences: dict[str, float]
    """The largest difference between ONNX Runtime and PyTorch, for each output."""


def export(run: StoredRun, config: Config, out: Path, label: str | None = None) -> None:
    """Write the ONNX file, and print its inputs, outputs, accuracy and latency. `label` names other weights."""
    require_replaceable(out)
    job = run.make_job(config, say)
    best, weights = best_model(run, job, label)
    spec = job.export_spec()
    say(f"Exporting the {weights}.")
    model = ExportedModel(best, spec)
    try:
        exported = export_and_check(model, spec, config.recipe)
    except RunError:
        if "height" not in spec.typical_sizes:
            raise
        spec = at_typical_sizes(spec)
        exported = export_and_check(model, spec, config.recipe)
        say("This model does not export with a free height and width, so the file takes one size.")
    latency = _describe_latency(model, exported.session, spec)
    write_output(out, exported.content)

    describe_interface(spec)
    differences = ", ".join(f"{name} {difference:.1e}" for name, difference in exported.differences.items())
    say(f"Largest difference from PyTorch, on batches of 1 and 3: {differences}.")
    say(f"{latency}\nWrote {out} ({format_amount(len(exported.content))}B).")


def describe_interface(spec: ExportSpec) -> None:
    """Print the file's inputs and outputs."""
    for name, model_input in export_metadata(spec)["inputs"].items():
        shape = ", ".join(map(str, model_input["shape"]))
        say(f"Input {name}: {model_input['type']} ({shape}). {model_input['meaning']}")
    for name, meaning in spec.outputs.items():
        say(f"Output {name}: {meaning}")


def spec_to_onnx(model: ExportedModel, spec: ExportSpec, recipe: str) -> bytes:
    """Return the content of the ONNX file, with the spec as its metadata."""
    shapes = [model_input.shape for model_input in spec.inputs.values()]
    metadata = {key: json.dumps(value) for key, value in {"recipe": recipe, **export_metadata(spec)}.items()}
    return to_onnx(model, example_inputs(spec, 2, larger_by=1), shapes, list(spec.outputs), metadata)


def export_and_check(model: ExportedModel, spec: ExportSpec, recipe: str) -> CheckedExport:
    """Convert the model, and compare the result with it at other sizes than it was traced with."""
    content = spec_to_onnx(model, spec, recipe)
    session = OnnxSession(content)
    batches = (example_inputs(spec, 1), example_inputs(spec, 3, larger_by=2))
    checks = [session.differences(model, inputs) for inputs in batches]
    differences = {name: max(check[name] for check in checks) for name in spec.outputs}
    return CheckedExport(content, session, differences)


def _describe_latency(model: ExportedModel, session: OnnxSession, spec: ExportSpec) -> str:
    inputs = example_inputs(spec, 1)
    with torch.no_grad():
        onnx_seconds, torch_seconds = median_latencies([lambda: session(inputs), lambda: model(*inputs.values())])
    largest_input = max(inputs.values(), key=torch.numel)
    size = " x ".join(map(str, largest_input.shape[1:]))
    return (
        f"Latency for one sample of {size}, on {torch.get_num_threads()} CPU thread(s): "
        f"{onnx_seconds * 1000:.2f} ms in ONNX Runtime, {torch_seconds * 1000:.2f} ms in PyTorch."
    )
