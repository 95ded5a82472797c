"""The commands that inspect runs and jobs: `report`, `runs`, `summary`, `rate`, `replay` and `verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from treadle._cli.arguments import (
    DataAndSettings,
    Run,
    Settings,
    Target,
    downloads,
    new_config,
    open_to_use,
    require_output_file,
)
from treadle._cli.launch import relaunch_if_distributed
from treadle._run.files import require_local
from treadle._urls import as_url
from treadle.errors import SettingError

if TYPE_CHECKING:
    from treadle._remote.reading import Needs

app = typer.Typer()


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders of them.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE.html", help="By default a report.html.")] = None,
    curves: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Also save each chart there.")] = None,
    chart_format: Annotated[Literal["png", "svg", "pdf"], typer.Option("--format", help="The charts' format.")] = "png",
) -> None:
    """Write a run's HTML report anew, or one that compares several runs."""
    from treadle._commands import reporting
    from treadle._remote import reading

    require_local(out, "--out")
    require_local(curves, "--curves")
    reporting.report(_fetch_runs(runs, reading.REPORT), out, curves, chart_format)


@app.command()
def runs(
    folders: Annotated[list[Path] | None, typer.Argument(metavar="FOLDER...", help="By default runs.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with every setting.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every setting.")] = False,
) -> None:
    """List the runs under a folder."""
    from treadle._commands import reporting
    from treadle._remote import reading

    if as_csv and as_json:
        raise SettingError("Give --csv or --json, not both.")
    list_format: reporting.ListFormat = "table"
    if as_csv:
        list_format = "csv"
    elif as_json:
        list_format = "json"
    reporting.list_runs(_fetch_runs(folders or [Path("runs")], reading.SUMMARY), list_format)


def _fetch_runs(folders: list[Path], needs: "Needs") -> list[Path]:
    from treadle._remote.location import local_path
    from treadle._remote.reading import fetched_runs

    return [
        downloads.enter_context(fetched_runs(local_path(path), needs)) if as_url(path) else path for path in folders
    ]


@app.command()
def summary(
    target: Target,
    arguments: DataAndSettings = None,
    depth: Annotated[int, typer.Option(metavar="N", min=0, help="The levels of layers to show.")] = 2,
) -> None:
    """List the model's layers, with their parameters, output shapes and FLOPs."""
    config = new_config(target, arguments, "summary")
    relaunch_if_distributed(config)
    from treadle._commands import summarizing

    summarizing.print_summary(config, depth)


@app.command()
def rate(
    target: Target,
    arguments: DataAndSettings = None,
    steps: Annotated[int, typer.Option(metavar="N", min=10, help="The most steps to take.")] = 100,
    out: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Also save the curve as a chart.")] = None,
) -> None:
    """Learning rate finder: try rising learning rates, and suggest one."""
    config = new_config(target, arguments, "rate")
    require_output_file(out, ".png", ".svg", ".pdf")
    relaunch_if_distributed(config)
    from treadle._commands import lr_finding

    lr_finding.find_learning_rate(config, steps, out)


@app.command()
def replay(
    run: Run,
    step: Annotated[int, typer.Argument(metavar="STEP", min=1, help="The step's number, from 1.")],
    arguments: Settings = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.jpg", help="By default RUN/step-N.jpg.")] = None,
) -> None:
    """Name the samples of a step, and picture them as they were augmented."""
    from treadle._remote import reading

    positional, stored, config = open_to_use(run, arguments, reading.STATE)
    require_output_file(out, ".jpg", ".jpeg", ".png")
    if positional or config.settings.batch_size != stored.config.settings.batch_size:
        raise SettingError("A replay has the run's own settings. If its data has moved, give data=PATH.")
    relaunch_if_distributed(config)
    from treadle._commands import replaying

    replaying.replay(stored, config, step, out)


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def verify(
    job: Annotated[list[str], typer.Argument(metavar="SCRIPT.py|RECIPE|CONFIG.yaml [ARGUMENT]...")],
    steps: Annotated[int, typer.Option(metavar="N", min=2, help="The steps to compare. Give it first.")] = 6,
) -> None:
    """Run a few steps straight through, and again with a stop and a resume, and name the first thing that differs."""
    from treadle._logging.terminal import Terminal
    from treadle._verify.processes import verify_program

    if job[0].lower().endswith(".py"):
        if not Path(job[0]).is_file():
            raise SettingError(f"{job[0]} does not exist.")
    else:
        settings = new_config(job[0], job[1:], "verify").settings
        if settings.devices > 1:
            raise SettingError("verify runs on one process. Give devices=1.")
        if settings.folds and not settings.fold:
            raise SettingError("verify follows one run. Give one of the folds, such as fold=1.")
        job = ["train", *job]
    Terminal().line(verify_program(job, steps))
