"""The arguments that several commands share, their shell completion, and the checks of them."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from treadle._run.files import require_local
from treadle._run.outputs import require_replaceable
from treadle._urls import as_url
from treadle.errors import SettingError, warn

if TYPE_CHECKING:
    from treadle._commands.config import Config
    from treadle._commands.stored import StoredRun
    from treadle._remote.reading import Needs

downloads = ExitStack()
"""Holds what the command has fetched from stores. `main` closes it."""


def _complete_recipe(incomplete: str) -> list[str]:
    """Return the recipes' names that begin so. With no match the shell offers files."""
    from treadle import _recipes

    return [name for name in _recipes.BUILT_IN if name.startswith(incomplete)]


def _complete_key(incomplete: str) -> list[str]:
    """Return the settings of any recipe that begin so, unless a file could be meant."""
    from treadle import _recipes

    if not incomplete.isidentifier() or any(Path().glob(f"{incomplete}*")):
        return []
    keys = {key for name in _recipes.BUILT_IN for key in _recipes.settings_of(name).model_fields}
    return sorted(f"{key}=" for key in keys if key.startswith(incomplete))


Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder or URL.", show_default=False)]
Target = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE|CONFIG.yaml",
        help="A recipe that `train --help` lists, or a file of settings.",
        autocompletion=_complete_recipe,
    ),
]
DataAndSettings = Annotated[
    list[str] | None,
    typer.Argument(metavar="DATA key=value", help="The data, and settings.", autocompletion=_complete_key),
]
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="key=value", help="Settings, such as data=PATH or device=cpu.", autocompletion=_complete_key
    ),
]


class OpenedRun(NamedTuple):
    """A stored run, and what the command line asks of it."""

    positional: list[str]
    """The arguments that are no `key=value`."""
    stored: "StoredRun"
    config: "Config"
    """The stored config with the command line's changes."""


def new_config(target: str, arguments: list[str] | None, command: str, out: Path | None = None) -> "Config":
    """Return the config of a command that takes a recipe, data and settings. `out` is the folder that it trains in."""
    from treadle._commands.branch_config import training_config
    from treadle._commands.config import split_arguments

    positional, overrides = split_arguments(arguments or [])
    return training_config(target, at_most_one(positional), overrides, command, out)


def open_to_resume(run: Path, arguments: list[str] | None) -> OpenedRun:
    """Open a run for a command that trains it."""
    from treadle._commands.config import split_arguments
    from treadle._commands.stored import StoredRun
    from treadle._commands.untrusted_settings import require_source_given

    positional, overrides = split_arguments(arguments or [])
    stored = StoredRun.open(run)
    # A cross-validation goes on after the folds that are done.
    if stored.config.settings.checkpoint_every is None and not (stored.is_under_way or stored.num_folds):
        cause = f"{run} has no checkpoint to go on from (checkpoint_every=none)"
        if stored.has_ended:
            advice = "" if stored.slim else f" To train on from its best weights, start a new run with init_from={run}."
            raise SettingError(f"{cause}, and it has ended.{advice}")
        warn(f"{cause}, so it is trained again from its start.")
    if not (stored.is_under_way or stored.slim):
        require_source_given(stored.config.settings.model_dump(), overrides, run)
    return OpenedRun(positional, stored, stored.overridden(overrides))


def folder_to_train_in(run: Path) -> Path:
    """Return the run's folder, or the working folder of a URL."""
    from treadle._remote.location import run_folder

    return run_folder(run) if as_url(run) else run


def fetch(run: Path, needs: "Needs") -> Path:
    """Return a local folder for a run, which lasts until the command ends. Of a run in a store it has `needs`."""
    from treadle._remote.location import local_path
    from treadle._remote.reading import fetched

    return downloads.enter_context(fetched(local_path(run), needs)) if as_url(run) else run


def open_to_use(run: Path, arguments: list[str] | None, needs: "Needs | None" = None) -> OpenedRun:
    """Open a run for a command that does not train it. Raise if a setting of its training is to be changed.

    `needs` says what to fetch of a run in a store. By default that is its best weights.
    """
    from treadle._commands.config import split_arguments
    from treadle._commands.stored import ANY_MACHINE, StoredRun
    from treadle._recipes.core.settings import on_resume_of
    from treadle._remote import reading

    positional, overrides = split_arguments(arguments or [])
    run = fetch(run, needs or reading.weights())
    stored = StoredRun.open(run)
    overrides = {**ANY_MACHINE, **overrides}
    if stored.config.settings.precision == "bf16":  # this machine may have to emulate it
        overrides.setdefault("precision", "auto")
    names_other_data = any(Path(name).resolve() != Path(stored.config.data) for name in positional)
    if names_other_data:
        overrides = dict.fromkeys(stored.config.settings.OF_ITS_DATA) | overrides
    config = stored.overridden(overrides, trains=False)
    for key in overrides.keys() - {"data", *config.settings.FOR_SCORING}:
        if on_resume_of(config.settings, key) != "free":
            raise SettingError(f"{key} belongs to the training of {run}, and cannot be changed here.")
    return OpenedRun(positional, stored, config)


def at_most_one(positional: list[str]) -> str | None:
    """Return the DATA argument, or None if there is none."""
    if len(positional) > 1:
        raise SettingError(f"Expected one DATA, and got {', '.join(positional)}. Settings are written key=value.")
    return positional[0] if positional else None


def refuse_positional_data(positional: list[str]) -> None:
    """Raise if a command that knows its data was given a bare path."""
    if positional:
        argument = positional[0]
        raise SettingError(f"{argument!r} is no key=value setting. If the data has moved, give data={argument}.")


def require_output_file(out: Path | None, *suffixes: str) -> None:
    """Refuse an `--out` with another suffix, or one that is a file of the user's, before any work is done."""
    if out is None:
        return
    require_local(out, "--out")
    if out.suffix.lower() not in suffixes or out.is_dir():
        listed = " or ".join(suffix for suffix in suffixes if suffix != ".jpeg")
        raise SettingError(f"--out {out} must be a {listed} file.")
    require_replaceable(out)
