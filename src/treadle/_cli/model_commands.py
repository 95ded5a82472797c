"""The commands that start from a run's weights: `evaluate`, `predict`, `slim`, `export` and `pin`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from treadle._cli.arguments import Run, at_most_one, fetch, open_to_use, refuse_positional_data, require_output_file
from treadle._cli.launch import relaunch_if_distributed
from treadle._run.files import require_local
from treadle._run.folds import refuse_cross_validation
from treadle._run.text import printable
from treadle._urls import as_url
from treadle.errors import SettingError

app = typer.Typer()

_SPARSITY = 1e-4


@app.command()
def evaluate(
    run: Run,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="DATA key=value", help="By default the run's own data.")
    ] = None,
    split: Annotated[Literal["train", "val", "test"] | None, typer.Option(help="By default test, or else val.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")] = False,
) -> None:
    """Score a run's best weights."""
    positional, stored, config = open_to_use(run, arguments)
    config = replace(config, data=at_most_one(positional) or config.data)
    relaunch_if_distributed(config)
    from treadle._commands import evaluating

    evaluating.evaluate(stored, config, split, as_json=as_json)


@app.command()
def predict(
    run: Run,
    arguments: Annotated[list[str], typer.Argument(metavar="INPUT", help="Files, videos or folders.")],
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="By default RUN/predictions.")] = None,
    least_sure: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Instead, list the N inputs to label next.")
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", min=1, help="Of a video, predict only every Nth frame.")] = 1,
    video: Annotated[bool, typer.Option("--video", help="Also write each video with its predictions drawn.")] = False,
) -> None:
    """Predict new files with a run's best weights."""
    require_local(out, "--out")
    inputs, stored, config = open_to_use(run, arguments)
    if not inputs:
        raise SettingError("Name the files or folders to predict.")
    if least_sure and (every > 1 or video):
        raise SettingError("--least-sure takes no videos, so it goes with neither --every nor --video.")
    relaunch_if_distributed(config)
    from treadle._commands import explaining, video_predicting

    if least_sure:
        explaining.list_least_sure(stored, config, inputs, out, least_sure)
    else:
        video_predicting.predict_videos_or_files(stored, config, inputs, out, every=every, draws=video)


@app.command()
def slim(
    run: Run,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="key=value",
            help="Settings for the training of the smaller model, such as epochs=10.",
        ),
    ] = None,
    flops: Annotated[float | None, typer.Option(metavar="SHARE", help="The share of the FLOPs to keep.")] = None,
    parameters: Annotated[float | None, typer.Option(metavar="SHARE", help="Or the share of the parameters.")] = None,
    channels: Annotated[float | None, typer.Option(metavar="SHARE", help="Or the share of the channels.")] = None,
    into: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Or distil into this network: one of timm's, or small.")
    ] = None,
    sparse_epochs: Annotated[
        int | None, typer.Option(metavar="N", help="Epochs of sparsity training first: 1, or 0 for a transformer.")
    ] = None,
    sparsity: Annotated[
        float, typer.Option(metavar="S", help="The L1 penalty on BatchNorm's scales then.")
    ] = _SPARSITY,
    distil: Annotated[float, typer.Option(metavar="W", help="The weight of the distillation loss.")] = 1.0,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN2", help="By default RUN-slim. Name it again to resume.")
    ] = None,
) -> None:
    """Make a run's best model smaller: prune it to a budget and fine-tune it, or distil it into another network."""
    from treadle._commands import slim_config
    from treadle._commands.config import split_arguments
    from treadle._commands.run_location import require_apart_from_data
    from treadle._commands.stored import StoredRun
    from treadle._remote import reading
    from treadle._slim.plan import SlimPlan, StudentPlan, parse_budget, require_same_plan, slimming_has_begun

    positional, overrides = split_arguments(arguments or [])
    refuse_positional_data(positional)
    require_local(out or run, "A slimmed run's --out")
    run = fetch(run, reading.weights())
    source = StoredRun.open(run)
    refuse_cross_validation(run, "slim")
    plan: SlimPlan | StudentPlan
    if into is None:
        config, freeze_statistics = slim_config.for_pruning(source, overrides)
        if sparse_epochs is None:
            sparse_epochs = 0 if slim_config.has_transformer(config.settings, source.facts) else 1
        plan = SlimPlan(*parse_budget(flops, parameters, channels), sparse_epochs, sparsity, distil, freeze_statistics)
    elif (flops, parameters, channels, sparse_epochs, sparsity) == (None, None, None, None, _SPARSITY):
        config, plan = slim_config.for_student(source, into, distil, overrides)
    else:
        raise SettingError("--into prunes nothing, so it takes no budget and no sparsity. Slim its result for that.")
    out = out or _default_slim_folder(run)
    require_apart_from_data(out, config)
    if stored := StoredRun.find(out):
        if not stored.slim or out.resolve() == run.resolve():
            raise SettingError(f"{out} is another run. Name a new folder for the slimmed one.")
        if slimming_has_begun(out):
            require_same_plan(plan, asdict(stored.slim), out)
            stored.require_resumable(config, accept_changes=False)
    relaunch_if_distributed(config)
    from treadle._commands import slimming

    slimming.slim(source, config, out, plan)


def _default_slim_folder(run: Path) -> Path:
    """Return `RUN-slim`, beside the run. A path such as `.` has no name to extend until it is resolved."""
    named = run.resolve() if run.name in ("", "..") else run
    return named.with_name(f"{run.resolve().name}-slim")


@app.command()
def export(
    run: Run,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="key=value", help="Such as flip_test=false.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An .onnx or a .safetensors file. By default RUN/model.onnx.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="LABEL", help="Other weights than the best, such as last or ema.")
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise it on the training data, and score it beside the original.")
    ] = False,
) -> None:
    """Write a run's best model as one ONNX file, checked in ONNX Runtime, or its weights as one safetensors file."""
    from treadle._remote import reading

    require_local(out, "--out")
    refuse_cross_validation(run, "export")
    if out and out.suffix.lower() == ".safetensors":
        if int8:
            raise SettingError(f"--int8 writes an ONNX file, so --out cannot be {out}.")
        _export_weights(fetch(run, reading.weights(weights)), arguments, out, weights)
        return
    positional, stored, config = open_to_use(run, arguments, reading.ALL_WEIGHTS if weights else None)
    out = out or stored.outputs / ("model-int8.onnx" if int8 else "model.onnx")
    if positional:
        argument = positional[0]
        raise SettingError(f"{argument!r} is no key=value setting. The file to write is given as --out {argument}.")
    require_output_file(out, ".onnx", ".safetensors")
    if int8:
        from treadle._commands import quantising

        quantising.export_int8(stored, config, out, weights)
    else:
        from treadle._commands import exporting

        exporting.export(stored, config, out, weights)


def _export_weights(run: Path, arguments: list[str] | None, out: Path, weights: str | None) -> None:
    """This needs no recipe, so it takes a script's run too."""
    if arguments:
        raise SettingError(
            f"{arguments[0]} has no effect on a .safetensors file. To choose the weights, use --weights."
        )
    require_output_file(out, ".safetensors")
    from treadle._commands.exporting_weights import export_weights_and_report

    export_weights_and_report(run, out, weights)


@app.command()
def pin(
    path: Annotated[
        Path, typer.Argument(metavar="RUN|CHECKPOINT", help="A checkpoint's folder, or a run for its newest.")
    ],
    remove: Annotated[bool, typer.Option("--remove", help="Remove the pin; of a run, its newest one.")] = False,
) -> None:
    """Keep a checkpoint from being deleted, to branch from it later. A local run may be live."""
    from treadle._checkpoint.pins import pin_checkpoint, unpin_checkpoint
    from treadle._remote.location import local_path
    from treadle._remote.writer import set_pin

    if as_url(path):
        print(printable(f"{'Unpinned' if remove else 'Pinned'} {set_pin(local_path(path), pinned=not remove)}."))
    elif remove:
        print(printable(f"Unpinned {unpin_checkpoint(path)}. The run may delete it at its next save."))
    else:
        print(printable(f"Pinned {pin_checkpoint(path)}."))
