"""The commands that start from data: `check`, `train`, `resume` and `sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from treadle._cli.arguments import (
    DataAndSettings,
    Run,
    Settings,
    Target,
    at_most_one,
    folder_to_train_in,
    new_config,
    open_to_resume,
    refuse_positional_data,
    require_output_file,
)
from treadle._cli.launch import relaunch_if_distributed
from treadle._run.files import require_local
from treadle._urls import as_url
from treadle.errors import SettingError

if TYPE_CHECKING:
    from treadle._commands.config import Config
    from treadle._commands.stored import StoredRun
    from treadle._commands.sweeping import Sweep

app = typer.Typer()


class _WithSettings(TyperCommand):
    """A command whose help ends with the list of all settings."""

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
    config = new_config(target, arguments, "check")
    require_output_file(out, ".jpg", ".jpeg", ".png")
    from treadle._commands import training

    training.check(config, out)


@app.command(cls=_WithSettings)
def train(
    target: Target,
    arguments: DataAndSettings = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder or URL. Name it again to resume.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only try a few steps, a validation, a save and the scoring.")
    ] = False,
    overfit: Annotated[bool, typer.Option("--overfit", help="Only see whether the model can learn one batch.")] = False,
) -> None:
    """Train a recipe on DATA, or resume the run in --out."""
    from treadle._commands.folds.runs import require_suitable_folder
    from treadle._commands.run_location import require_apart_from_data
    from treadle._commands.stored import StoredRun, config_to_continue

    out = out and folder_to_train_in(out)
    config = new_config(target, arguments, "train", out)
    require_suitable_folder(config, out)
    stored = None
    if out:
        require_apart_from_data(out, config)
        stored = StoredRun.find(out)
        if stored and stored.slim:
            raise SettingError(f"{out} is a slimmed run. Name another --out, or go on with it: treadle resume {out}")
        config = config_to_continue(config, out, stored)
    relaunch_if_distributed(config)
    if dry_run or overfit:
        from treadle._commands import dry_running

        if dry_run:
            dry_running.dry_run(config, out)
        if overfit:
            dry_running.overfit(config)
    else:
        _train(config, out, stored, accept_changes=False)


def _train(config: "Config", folder: Path | None, stored: "StoredRun | None", *, accept_changes: bool) -> None:
    from treadle._recipes.core.splits import uses_all_folds

    if uses_all_folds(config.settings):
        from treadle._commands.folds.training import cross_validate

        cross_validate(config, folder, stored, accept_changes=accept_changes)
    else:
        from treadle._commands import training

        training.train(config, folder, stored, accept_changes=accept_changes)


@app.command(cls=_WithSettings)
def resume(
    run: Run,
    arguments: Settings = None,
) -> None:
    """Resume a run or a sweep from its checkpoint, with its own settings. If its data has moved, give data=PATH."""
    from treadle._commands.config import split_arguments
    from treadle._commands.folds.runs import require_resumable_folds
    from treadle._commands.sweeping import Sweep

    is_in_store = as_url(run) is not None
    run = folder_to_train_in(run)
    if stored_sweep := Sweep.find(run):
        positional, overrides = split_arguments(arguments or [])
        if positional:
            overrides["data"] = at_most_one(positional)
        _run_sweep(stored_sweep, overrides, run)
        return
    positional, stored, config = open_to_resume(run, arguments)
    refuse_positional_data(positional)
    if stored.slim and is_in_store:
        raise SettingError(f"{run} is a slimmed run, and those are trained only in a local folder.")
    require_resumable_folds(stored, config, split_arguments(arguments or [])[1])
    if stored.is_under_way or stored.slim:
        config = stored.require_resumable(config, accept_changes=True)
    relaunch_if_distributed(config)
    if stored.slim:
        from treadle._commands import slimming

        slimming.resume(stored, config)
    else:
        _train(config, run, stored, accept_changes=True)


@app.command()
def sweep(
    target: Target,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The sweep's folder. Name it again to resume.")],
    over: Annotated[list[str], typer.Option(metavar="key=a,b|key=low..high", help="A setting to vary. Repeat it.")],
    arguments: DataAndSettings = None,
    random: Annotated[
        int | None, typer.Option(metavar="N", help="Random search: draw N runs, in place of the grid.")
    ] = None,
) -> None:
    """Hyperparameter search: train once for each combination of some settings, and rank the runs."""
    from treadle._commands.config import split_arguments
    from treadle._commands.sweeping import Sweep

    require_local(out, "A sweep's --out")
    positional, overrides = split_arguments(arguments or [])
    planned = Sweep.planned(target, at_most_one(positional), overrides, over, random)
    _run_sweep(planned.to_continue(out), {}, out)


def _run_sweep(plan: "Sweep", overrides: dict[str, Any], folder: Path) -> None:
    from treadle._commands.run_location import require_apart_from_data

    configs = plan.configs(overrides)
    for config in configs.values():
        require_apart_from_data(folder, config)
    relaunch_if_distributed(next(iter(configs.values())))
    from treadle._commands import trials

    trials.run_sweep(plan, configs, folder)
