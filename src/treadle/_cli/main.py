"""The commands and their arguments. Torch is imported only once those are known to be sound."""

import signal
import sys
import time
import warnings
from pathlib import Path
from types import FrameType
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from treadle._cli import insight
from treadle._cli.arguments import DataAndSettings, Run, Target, at_most_one, launched, opened, require_suffix
from treadle._run.text import printable
from treadle._version import __version__
from treadle.errors import (
    MismatchError,
    NonFiniteError,
    PeerError,
    SettingError,
    TreadleError,
    TreadleWarning,
    is_rank_zero,
)

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _WithSettings(TyperCommand):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from treadle._cli.reference import settings_help

        formatter.write(f"\n{settings_help()}\n")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"treadle {__version__}")
        raise typer.Exit


@app.callback()
def treadle(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train a model from your own files, in a run that you can kill.

    Try `treadle train classify digits`. `treadle train --help` lists every setting.
    """


@app.command()
def check(
    target: Target,
    arguments: DataAndSettings = None,
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="The contact sheet, a .jpg or .png file.")] = None,
) -> None:
    """Read DATA as training would, say what is in it and what is wrong, and picture some samples."""
    from treadle._jobs import config

    plain, overrides = config.split_arguments(arguments or [])
    asked = config.for_training(target, at_most_one(plain), overrides, command="check")
    require_suffix(out, ".jpg", ".jpeg", ".png")
    from treadle._jobs import commands

    commands.check(asked, out)


@app.command(cls=_WithSettings)
def train(
    target: Target,
    arguments: DataAndSettings = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="The run's folder. Name it again to resume.")] = None,
) -> None:
    """Train a recipe on DATA, or go on with the run in --out."""
    from treadle._jobs import config, stored

    plain, overrides = config.split_arguments(arguments or [])
    asked = config.for_training(target, at_most_one(plain), overrides)
    run = stored.StoredRun.find(out) if out else None
    if run and run.slim:
        raise SettingError(f"{out} is a slimmed run. Name another --out, or go on with it: treadle resume {out}")
    if run and run.is_under_way:
        run.check(asked, on_request=False)
    launched(asked).train(asked, out, run, accept_changes=False)


@app.command(cls=_WithSettings)
def resume(
    run: Run,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="key=value", help="Changes to record.")] = None,
) -> None:
    """Go on with a run or a sweep, with its own settings. If its data has moved, give data=PATH."""
    from treadle._jobs import config, sweeping

    if begun := sweeping.Sweep.find(run):
        plain, overrides = config.split_arguments(arguments or [])
        return _run_sweep(begun, {**overrides, **({"data": at_most_one(plain)} if plain else {})}, run)
    plain, stored, asked = opened(run, arguments)
    if plain:
        raise SettingError(f"{plain[0]!r} is no key=value setting. If the data has moved, give data={plain[0]}.")
    if stored.is_under_way or stored.slim:
        stored.check(asked, on_request=True)
    if stored.slim:
        launched(asked, "slimming").resume(stored, asked)
    else:
        launched(asked).train(asked, run, stored, accept_changes=True)


@app.command()
def sweep(
    target: Target,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For its runs. Name it again to resume.")],
    over: Annotated[list[str], typer.Option(metavar="key=a,b|key=low..high", help="A setting to vary. Repeat it.")],
    arguments: DataAndSettings = None,
    random: Annotated[int | None, typer.Option(metavar="N", help="Draw this many, in place of the grid.")] = None,
) -> None:
    """Train once for each combination of some settings, and rank the runs by their validation scores."""
    from treadle._jobs import config, sweeping

    plain, overrides = config.split_arguments(arguments or [])
    planned = sweeping.Sweep.planned(target, at_most_one(plain), overrides, over, random)
    planned.check(out)
    _run_sweep(planned, {}, out)


def _run_sweep(plan: Any, overrides: dict[str, Any], folder: Path) -> None:
    configs = plan.configs(overrides)
    launched(next(iter(configs.values())), "trials").run(plan, configs, folder)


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
    from treadle._jobs import config, stored
    from treadle._slim.plan import SlimPlan, budget, has_begun

    plain, overrides = config.split_arguments(arguments or [])
    if plain:
        raise SettingError(f"{plain[0]!r} is no key=value setting. If the data has moved, give data={plain[0]}.")
    source = stored.StoredRun.open(run)
    asked, freezes = source.for_slimming(overrides)
    plan = SlimPlan(*budget(flops, parameters, channels), sparse_epochs, sparsity, distil, freezes)
    out = out or (run if run.name not in ("", "..") else run.resolve()).with_name(f"{run.resolve().name}-slim")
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
    require_suffix(out, ".onnx")
    from treadle._jobs import exporting

    exporting.export(stored, asked, out)


app.add_typer(insight.app)


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def main() -> None:
    usual = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *rest: Any) -> str:
        return (
            f"Warning: {printable(str(message))}\n" if category is TreadleWarning else usual(message, category, *rest)
        )

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    for name in ("SIGTERM", "SIGUSR1"):  # outside the loop, which has handlers of its own, there is nothing to save
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), _exit_on_signal)
    try:
        app(prog_name="treadle")
    except TreadleError as error:
        if not is_rank_zero():
            time.sleep(3)  # if rank 0 has the same to say, `torchrun` ends this one first
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, (MismatchError, NonFiniteError, PeerError)) else 2)
