"""The commands that start from data."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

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


class _WithSettings(TyperCommand):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from treadle._cli.reference import settings_help

        formatter.write(f"\n{settings_help()}\n")


@app.command()
def check(
    target: Target,
    arguments: DataAndSettings = None,
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="The contact sheet, a .jpg or .png file.")] = None,
) -> None:
    """Read DATA as training would, say what is in it and what is wrong, and picture some samples."""
    from treadle._commands import config

    plain, overrides = config.split_arguments(arguments or [])
    asked = config.for_training(target, at_most_one(plain), overrides, command="check")
    require_output_file(out, ".jpg", ".jpeg", ".png")
    from treadle._commands import commands

    commands.check(asked, out)


@app.command(cls=_WithSettings)
def train(
    target: Target,
    arguments: DataAndSettings = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="The run's folder. Name it again to resume.")] = None,
) -> None:
    """Train a recipe on DATA, or go on with the run in --out."""
    from treadle._commands import config, places, stored

    plain, overrides = config.split_arguments(arguments or [])
    asked = config.for_training(target, at_most_one(plain), overrides)
    if out:
        places.require_apart_from_data(out, asked)
    run = stored.StoredRun.find(out) if out else None
    if run and run.slim:
        raise SettingError(f"{out} is a slimmed run. Name another --out, or go on with it: treadle resume {out}")
    if run and run.is_under_way:
        asked = run.with_former_values(asked)
        run.check(asked, on_request=False)
    launched(asked).train(asked, out, run, accept_changes=False)


@app.command(cls=_WithSettings)
def resume(
    run: Run,
    arguments: Settings = None,
) -> None:
    """Go on with a run or a sweep, with its own settings. If its data has moved, give data=PATH."""
    from treadle._commands import config, sweeping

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
    from treadle._commands import config, sweeping

    plain, overrides = config.split_arguments(arguments or [])
    planned = sweeping.Sweep.planned(target, at_most_one(plain), overrides, over, random)
    _run_sweep(planned.check(out), {}, out)


def _run_sweep(plan: Any, overrides: dict[str, Any], folder: Path) -> None:
    from treadle._commands import places

    configs = plan.configs(overrides)
    for config in configs.values():
        places.require_apart_from_data(folder, config)
    launched(next(iter(configs.values())), "trials").run(plan, configs, folder)
