"""What the commands' arguments have in common."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle._run.outputs import require_replaceable
from treadle.errors import SettingError


def _recipe_names(incomplete: str) -> list[str]:
    """With no match the shell offers files."""
    from treadle import _recipes

    return [name for name in _recipes.BUILT_IN if name.startswith(incomplete)]


def _keys(incomplete: str) -> list[str]:
    """Of all recipes, and only where no file could be meant."""
    from treadle import _recipes

    if not incomplete.isidentifier() or any(Path().glob(f"{incomplete}*")):
        return []
    keys = {key for name in _recipes.BUILT_IN for key in _recipes.settings_of(name).model_fields}
    return sorted(f"{key}=" for key in keys if key.startswith(incomplete))


Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.", show_default=False)]
Target = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE|CONFIG.yaml",
        help="A recipe that `train --help` lists, or a file of settings.",
        autocompletion=_recipe_names,
    ),
]
DataAndSettings = Annotated[
    list[str] | None, typer.Argument(metavar="DATA key=value", help="The data, and settings.", autocompletion=_keys)
]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="key=value", help="Such as data=PATH or device=cpu.", autocompletion=_keys)
]


def import_recipe(file: Path) -> None:
    """By its name, so that workers that are spawned can import it too."""
    if file.suffix != ".py" or not file.is_file() or "." in file.stem:
        raise SettingError(f"--recipe {file} must be a Python file, with no other dot in its name.")
    sys.path.insert(0, str(file.resolve().parent))
    if Path(getattr(import_module(file.stem), "__file__", "")).resolve() != file.resolve():
        raise SettingError(f"Another module is called {file.stem}. Rename {file}.")
    os.environ["TREADLE_RECIPE"] = str(file.resolve())  # for the processes of `verify`


def opened(run: Path, arguments: list[str] | None, *, only_free: bool = False) -> tuple[list[str], Any, Any]:
    from treadle._commands import config, stored
    from treadle._commands.untrusted_settings import require_given_start

    plain, overrides = config.split_arguments(arguments or [])
    found = stored.StoredRun.open(run)
    if only_free:
        overrides = {**stored.ANY_MACHINE, **overrides}
    if only_free and any(Path(name).resolve() != Path(found.config.data) for name in plain):
        overrides = dict.fromkeys(found.config.settings.OF_ITS_DATA) | overrides
    if not (only_free or found.is_under_way or found.slim):
        require_given_start(found.config.settings.model_dump(), overrides, run)
    asked = found.overridden(overrides, trains=not only_free)
    for key in overrides.keys() - {"data", *asked.settings.FOR_SCORING} if only_free else ():
        if asked.settings.on_resume(key) != "free":
            raise SettingError(f"{key} belongs to the training of {run}, and cannot be changed here.")
    return plain, found, asked


def at_most_one(plain: list[str]) -> str | None:
    if len(plain) > 1:
        raise SettingError(f"Expected one DATA, and got {', '.join(plain)}. Settings are written key=value.")
    return plain[0] if plain else None


def launched(asked: Any, module: str = "commands") -> Any:
    from treadle._cli import launch

    if launch.is_needed(asked):
        launch.relaunch(asked)
    return import_module(f"treadle._commands.{module}")


def require_output_file(out: Path | None, *suffixes: str) -> None:
    """Refuse another suffix, or a file of the user's, before any work is done."""
    if out and (out.suffix.lower() not in suffixes or out.is_dir()):
        raise SettingError(f"--out {out} must be a {' or '.join(own for own in suffixes if own != '.jpeg')} file.")
    if out:
        require_replaceable(out)
