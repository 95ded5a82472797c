"""The commands that start from a run's best weights."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from treadle._cli.arguments import Run, at_most_one, launched, opened, require_output_file
from treadle.errors import SettingError

app = typer.Typer()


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
    from dataclasses import replace

    plain, stored, asked = opened(run, arguments, only_free=True)
    launched(asked).evaluate(stored, replace(asked, data=at_most_one(plain) or asked.data), split, as_json=as_json)


@app.command()
def predict(
    run: Run,
    arguments: Annotated[list[str], typer.Argument(metavar="INPUT", help="Files or folders.")],
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="By default RUN/predictions.")] = None,
) -> None:
    """Label new files with a run's best weights."""
    inputs, stored, asked = opened(run, arguments, only_free=True)
    if not inputs:
        raise SettingError("Name the files or folders to predict.")
    launched(asked).predict(stored, asked, inputs, out)


@app.command()
def slim(
    run: Run,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="key=value",
            help="For the fine-tuning; by default a third of the epochs, a tenth of the lr.",
        ),
    ] = None,
    flops: Annotated[float | None, typer.Option(metavar="SHARE", help="The share of the FLOPs to keep.")] = None,
    parameters: Annotated[float | None, typer.Option(metavar="SHARE", help="Or that of the parameters.")] = None,
    channels: Annotated[float | None, typer.Option(metavar="SHARE", help="Or that of the channels.")] = None,
    sparse_epochs: Annotated[int, typer.Option(metavar="N", help="Epochs with sparsity, before the cut.")] = 1,
    sparsity: Annotated[float, typer.Option(metavar="S", help="The pull on BatchNorm's scales then.")] = 1e-4,
    distil: Annotated[float, typer.Option(metavar="W", help="The weight of differing from the wide model.")] = 1.0,
    out: Annotated[Path | None, typer.Option(metavar="RUN2", help="By default RUN-slim. It resumes.")] = None,
) -> None:
    """Remove channels from a run's best model until it meets a budget, and fine-tune what is left."""
    from treadle._commands import config, places, stored
    from treadle._slim.plan import SlimPlan, budget, has_begun

    plain, overrides = config.split_arguments(arguments or [])
    if plain:
        raise SettingError(f"{plain[0]!r} is no key=value setting. If the data has moved, give data={plain[0]}.")
    source = stored.StoredRun.open(run)
    asked, freezes = source.for_slimming(overrides)
    plan = SlimPlan(*budget(flops, parameters, channels), sparse_epochs, sparsity, distil, freezes)
    out = out or (run if run.name not in ("", "..") else run.resolve()).with_name(f"{run.resolve().name}-slim")
    places.require_apart_from_data(out, asked)
    if begun := stored.StoredRun.find(out):
        if not begun.slim or out.resolve() == run.resolve():
            raise SettingError(f"{out} is another run. Name a new folder for the slimmed one.")
        if has_begun(out):
            begun.check(asked, on_request=False)
    launched(asked, "slimming").slim(source, asked, out, plan)


@app.command()
def export(
    run: Run,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="key=value", help="Such as flip_test=false.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.onnx", help="By default RUN/model.onnx.")] = None,
) -> None:
    """Write a run's best model as one ONNX file, and check it in ONNX Runtime."""
    plain, stored, asked = opened(run, arguments, only_free=True)
    out = out or run / "model.onnx"
    if plain:
        raise SettingError(f"{plain[0]!r} is no key=value setting. The file to write is given as --out {plain[0]}.")
    require_output_file(out, ".onnx")
    from treadle._commands import exporting

    exporting.export(stored, asked, out)
