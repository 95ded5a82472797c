"""The commands that look at runs and jobs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from treadle._cli.arguments import (
    DataAndSettings,
    Run,
    Settings,
    Target,
    at_most_one,
    launched,
    opened,
    require_output_file,
)
from treadle.errors import SettingError

app = typer.Typer()


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders of them.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE.html", help="By default a report.html.")] = None,
    curves: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Also save each chart there.")] = None,
    kind: Annotated[Literal["png", "svg", "pdf"], typer.Option("--format", help="Of those charts.")] = "png",
) -> None:
    """Write a run's report anew, or one that lays several runs over each other."""
    from treadle._commands import reporting

    reporting.report(runs, out, curves, kind)


@app.command()
def runs(
    folders: Annotated[list[Path] | None, typer.Argument(metavar="FOLDER...", help="By default runs.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with every setting.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every setting.")] = False,
) -> None:
    """List the runs under a folder."""
    from treadle._commands import reporting

    if as_csv and as_json:
        raise SettingError("Give --csv or --json, not both.")
    reporting.list_runs(folders or [Path("runs")], "csv" if as_csv else "json" if as_json else "table")


@app.command()
def rate(
    target: Target,
    arguments: DataAndSettings = None,
    steps: Annotated[int, typer.Option(metavar="N", min=10, help="The most steps to take.")] = 100,
    out: Annotated[Path | None, typer.Option(metavar="FILE.png", help="A chart of the loss by the rate.")] = None,
) -> None:
    """Suggest a learning rate, by trying rising ones."""
    from treadle._commands import config

    plain, overrides = config.split_arguments(arguments or [])
    asked = config.for_training(target, at_most_one(plain), overrides, command="rate")
    require_output_file(out, ".png", ".svg", ".pdf")
    launched(asked, "probing").find_rate(asked, steps, out)


@app.command()
def replay(
    run: Run,
    step: Annotated[int, typer.Argument(metavar="STEP", min=1, help="From 1.")],
    arguments: Settings = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.jpg", help="By default RUN/step-N.jpg.")] = None,
) -> None:
    """Name the samples of a step, and picture them as they were augmented."""
    plain, stored, asked = opened(run, arguments, only_free=True)
    require_output_file(out, ".jpg", ".jpeg", ".png")
    if plain or asked.settings.batch_size != stored.config.settings.batch_size:
        raise SettingError("A replay has the run's own settings. If its data has moved, give data=PATH.")
    launched(asked, "probing").replay(stored, asked, step, out)


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def verify(
    job: Annotated[list[str], typer.Argument(metavar="SCRIPT.py|RECIPE|CONFIG.yaml [ARGUMENT]...")],
    steps: Annotated[int, typer.Option(metavar="N", min=2, help="Give it before the job.")] = 6,
) -> None:
    """Run a few steps straight through, and again with a stop and a resume, and name the first thing that differs."""
    from treadle._commands import config
    from treadle._logging.terminal import Terminal
    from treadle._verify.processes import verify_program

    if job[0].lower().endswith(".py"):
        if not Path(job[0]).is_file():
            raise SettingError(f"{job[0]} does not exist.")
    else:
        plain, overrides = config.split_arguments(job[1:])
        if config.for_training(job[0], at_most_one(plain), overrides, command="verify").settings.devices > 1:
            raise SettingError("verify runs on one process. Give devices=1.")
        job = ["train", *job]
    Terminal().line(verify_program(job, steps))
