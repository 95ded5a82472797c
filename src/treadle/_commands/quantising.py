"""`treadle export --int8`: quantising a run's model on its training data, and scoring it beside the original."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

import treadle
from treadle import _nest
from treadle._commands import final_scores
from treadle._commands.best_weights import best_model
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.exporting import describe_interface, export_and_check, spec_to_onnx
from treadle._commands.slimming import read_run_data
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import make_loader, scoring_arguments
from treadle._export.network_splice import exported_as_placeholder, running_in_onnx_runtime, spliced
from treadle._export.onnx_export import OnnxSession
from treadle._export.quantisation import quantise
from treadle._export.weighted_layers import Batch
from treadle._latency import median_latencies
from treadle._logging.terminal import text_table
from treadle._recipes.core.export_spec import ExportedModel, ExportSpec, example_inputs
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import SizedDataset
from treadle._report.pruning_comparison import comparison_rows
from treadle._run.outputs import require_replaceable, write_output
from treadle._run.text import format_amount
from treadle._slim.calibration import CalibrationData
from treadle._slim.loss_objective import LossObjective
from treadle._step.model_calls import ModelCall, recording_calls
from treadle.errors import RunError, SettingError

_CPU = torch.device("cpu")
_NUM_SAMPLES = 128
_SAMPLES_PER_BATCH = 4
"""Calibration keeps the activations of every layer for a whole batch."""
_ONE_TRIAL_BATCH_IN = 4


def export_int8(run: StoredRun, config: Config, out: Path, label: str | None = None) -> None:
    """Write the quantised ONNX file, and print its scores, size and latency beside those of the one in float32."""
    require_replaceable(out)
    job = run.make_job(config, say)
    model, weights = best_model(run, job, label)
    if not any(isinstance(layer, (nn.Linear, _ConvNd)) for layer in model.modules()):
        raise SettingError(
            f"This {config.recipe} model has no convolution or nn.Linear, which is what --int8 quantises. Leave it out."
        )
    spec = job.export_spec()
    network_spec = _network_spec(model, spec, config.recipe)
    datasets = read_run_data(job, config, "be calibrated on")
    calibration, trial = _training_batches(job, model, datasets["train"], spec)

    say(f"Exporting the {weights}, and quantising them on {_count_samples([*calibration, *trial])} training inputs.")
    network = _export_network(model, network_spec, config.recipe)
    quantised = quantise(network, calibration, trial)
    exported = ExportedModel(model, spec)
    with exported_as_placeholder(model):
        frame = spec_to_onnx(exported, spec, config.recipe)
    files = [spliced(frame, network), spliced(frame, quantised.content)]
    sessions = [OnnxSession(content) for content in files]
    sessions[0].differences(exported, example_inputs(spec, 3, larger_by=2))

    split = final_scores.final_split(datasets)
    scores = [_score(job, model, content, spec, datasets[split]) for content in (network, quantised.content)]
    latencies = median_latencies([partial(session, example_inputs(spec, 1)) for session in sessions])
    write_output(out, files[1])

    describe_interface(spec)
    say(
        f"{quantised.num_quantised} of {quantised.num_layers} layers are in int8. On training data, "
        f"the network's outputs change by {quantised.error:.2%} of their variance."
    )
    final_scores.print_scores(job, split, {"int8": scores[1], "float32": scores[0]})
    metric_names = final_scores.headline_metrics(job, scores[0])
    columns = [
        {name: score[name] for name in metric_names} | {"bytes": len(content), "latency_s": latency}
        for score, content, latency in zip(scores, files, latencies, strict=True)
    ]
    say(f"\n{text_table([split, 'float32', 'int8', 'change'], comparison_rows(*columns))}")
    say(f"Both ran in ONNX Runtime, on {torch.get_num_threads()} CPU thread(s).")
    say(f"Wrote {out} ({format_amount(len(files[1]))}B).")


@torch.no_grad()
def _network_spec(model: nn.Module, spec: ExportSpec, recipe: str) -> ExportSpec:
    """Return the spec of the model by itself, without the steps that `spec` adds around it."""
    examples = example_inputs(spec, 2)
    calls: list[ModelCall] = []
    with recording_calls(model, calls.append):
        spec.forward(model, *examples.values())
    if not calls or any(_shapes(call) != _shapes(ModelCall(tuple(examples.values()), {})) for call in calls):
        raise SettingError(
            f"--int8 needs a model that is called with the file's inputs, in their order. The export_spec of {recipe} "
            "calls it with others. Export it without --int8."
        )
    outputs = _nest.leaves(calls[0].run_on(model))
    if not all(isinstance(output, Tensor) for output in outputs):
        raise SettingError(f"--int8 needs a model that returns only tensors, which that of {recipe} does not.")
    return spec._replace(forward=_distinct_outputs, outputs={f"output_{index}": "" for index in range(len(outputs))})


def _distinct_outputs(model: nn.Module, *inputs: Tensor) -> list[Tensor]:
    """A model may return one tensor twice, but each output of a graph has a name of its own."""
    return [output.clone() for output in _nest.leaves(model(*inputs))]


def _shapes(call: ModelCall) -> object:
    return _nest.map_tensors(lambda tensor: (tensor.dtype, tuple(tensor.shape)), call)


def _training_batches(
    job: Job, model: nn.Module, train: SizedDataset, spec: ExportSpec
) -> tuple[list[Batch], list[Batch]]:
    """Return the model's inputs in the first training steps: those to calibrate on, and others to try it on."""
    scoring = job.scoring()
    objective = scoring.get("objective") or LossObjective(scoring["loss"])
    data = CalibrationData(make_loader(job, train, training=True), objective, _CPU, job.settings.seed, None)
    batches: list[Batch] = []
    for call in data.model_calls(model, _NUM_SAMPLES):
        if call.kwargs or len(call.args) != len(spec.inputs):
            raise SettingError("--int8 needs an objective that calls the model with the exported file's inputs.")
        parts = [tensor.split(_SAMPLES_PER_BATCH) for tensor in call.args]
        batches += [dict(zip(spec.inputs, tensors, strict=True)) for tensors in zip(*parts, strict=True)]
    calibration = [batch for index, batch in enumerate(batches) if index % _ONE_TRIAL_BATCH_IN]
    if not calibration:
        raise SettingError(f"--int8 needs more than {_SAMPLES_PER_BATCH} training samples.")
    return calibration, batches[::_ONE_TRIAL_BATCH_IN]


def _count_samples(batches: list[Batch]) -> int:
    return sum(len(next(iter(batch.values()))) for batch in batches)


def _export_network(model: nn.Module, spec: ExportSpec, recipe: str) -> bytes:
    try:
        return export_and_check(ExportedModel(model, spec), spec, recipe).content
    except RunError as error:
        if "height" not in spec.typical_sizes:
            raise
        raise SettingError(
            f"--int8 scores whole images, so it needs a model that exports with a free height and width. {error}"
        ) from None


def _score(job: Job, model: nn.Module, network: bytes, spec: ExportSpec, dataset: SizedDataset) -> final_scores.Scores:
    """Return the recipe's scores with an ONNX network in the place of the model."""
    arguments = scoring_arguments(job)
    arguments.update(device="cpu", precision="fp32")
    with running_in_onnx_runtime(model, network, example_inputs(spec, 1)):
        return final_scores.score(job, treadle.Trainer(model, **arguments), dataset)
