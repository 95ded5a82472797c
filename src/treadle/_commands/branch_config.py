"""The config of a branch, whose data and settings default to its parent's. It needs no torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle._commands.config import Config, Request, as_written, for_training, read_request
from treadle._commands.stored import StoredRun, may_branch_change
from treadle._commands.untrusted_settings import untrusted_overrides
from treadle._recipes.core.settings import shaping_settings
from treadle._remote import reading
from treadle._remote.location import local_path
from treadle._run import names
from treadle._run.folds import refuse_cross_validation
from treadle._urls import url_of
from treadle.errors import SettingError

_NOT_INHERITED = {"from_checkpoint", "extend", "max_time"}


def training_config(
    target: str, data: str | None, overrides: Mapping[str, Any], command: str, out: Path | None = None
) -> Config:
    """Return the config of a command that starts from data, and perhaps from a checkpoint.

    Args:
        target: a recipe's name, or a YAML file that names one.
        data: the data on the command line.
        overrides: the `key=value` arguments.
        command: the command's name, for messages.
        out: the run's folder. If the branch is under way there, its parent is not looked at.
    """
    request = read_request(target, data, overrides)
    source = request.values.get("from_checkpoint")
    if not isinstance(source, str) or source.lower() in ("", "none"):
        return for_training(target, data, overrides, command)

    stored = StoredRun.find(out) if out else None
    if stored and stored.is_under_way:
        return _config_to_resume(request, stored, source)
    parent = open_parent(source, request.recipe)
    config = request.to_config(request.data or parent.config.data, _inherited(request, parent))
    config = request.to_config(config.data, {**config.inherited, **_held_in_place(config, parent)})
    require_fit(config, parent)
    return config


def open_parent(source: str, recipe: str) -> StoredRun:
    """Return the run of `from_checkpoint=source`. Raise `SettingError` if the recipe cannot branch from it."""
    with reading.fetched(local_path(source), reading.METADATA) as path:
        parent = _open_local_parent(path, source, recipe)
        url = url_of(parent.folder)
    return replace(parent, folder=local_path(url)) if url else parent


def _open_local_parent(path: Path, source: str, recipe: str) -> StoredRun:
    is_checkpoint = path.parent.name == "checkpoints" and names.CHECKPOINT.fullmatch(path.name)
    folder = path.parent.parent if is_checkpoint else path
    if not path.exists():
        raise SettingError(f"from_checkpoint={source} does not exist.{_describe_checkpoints_near(path)}")
    parent = StoredRun.find(folder) if folder.is_dir() else None
    if parent is None:
        raise SettingError(
            f"from_checkpoint={source} is neither a run nor a folder in a run's checkpoints/. To start from weights "
            f"alone, give init_from={source}."
        )
    refuse_cross_validation(folder, "from_checkpoint")
    if parent.slim:
        raise SettingError(
            f"from_checkpoint={source} is slimmed. Branch from the run that it was slimmed from, then slim. To train "
            f"it for longer: treadle resume {folder} epochs=N extend=stretch"
        )
    if parent.config.recipe != recipe:
        raise SettingError(f"{folder} is a {parent.config.recipe} run, not a {recipe} one. {weights_alone(source)}")
    if not any(folder.glob("checkpoints/step-*")):
        raise SettingError(f"{folder} has no checkpoint to branch from. {weights_alone(source)}")
    return parent


def _describe_checkpoints_near(missing: Path) -> str:
    """Return a sentence that lists the checkpoints of the run in which a path was looked for, or nothing."""
    run = missing.parent.parent if missing.parent.name == "checkpoints" else missing.parent
    kept = [path.name for path in names.matching(run, "checkpoints/step-*", names.CHECKPOINT)]
    return f" {run} has {', '.join(kept)}." if kept else ""


def require_fit(config: Config, parent: StoredRun) -> None:
    """Raise `SettingError` if a setting differs that belongs to the parent's model, optimizer or reading of data."""
    old = shaping_settings(parent.config.settings)
    for key, value in shaping_settings(config.settings).items():
        if value != old[key] and not may_branch_change(config.settings, key):
            raise SettingError(
                f"{parent.folder} has {key}={as_written(old[key])}, not {key}={as_written(value)}, and a branch cannot "
                f"change that. {weights_alone(config.settings.from_checkpoint)}"
            )


def weights_alone(source: str | None) -> str:
    """Return the way out of a refused branch."""
    return f"To start a new run from its weights, give init_from={source} in place of from_checkpoint."


def _config_to_resume(request: Request, run: StoredRun, source: str) -> Config:
    if run.branch is None:
        raise SettingError(
            f"{run.folder} holds a run that is no branch of {source}. Name another --out for the branch. To go on with "
            f"that run: treadle resume {run.folder}"
        )
    if run.config.recipe != request.recipe:
        raise SettingError(f"{run.folder} is a {run.config.recipe} run, not a {request.recipe} one.")
    inherited = run.branch.inherited
    inherited = inherited | _switched_off(inherited, request, run.folder)
    return request.to_config(request.data or run.config.data, inherited)


def _inherited(request: Request, parent: StoredRun) -> dict[str, Any]:
    settings = parent.config.settings
    inherited = settings.model_dump(exclude=_NOT_INHERITED)
    inherited |= _switched_off(inherited, request, parent.folder)
    if request.data and Path(request.data).resolve() != Path(parent.config.data).resolve():
        inherited |= dict.fromkeys(settings.OF_ITS_DATA)
    if "warmup" in request.values:
        inherited["warmup_epochs"] = None
    return inherited


def _switched_off(inherited: Mapping[str, Any], request: Request, folder: Path) -> dict[str, Any]:
    return untrusted_overrides(inherited, request.values, folder, trains=True)


def _held_in_place(config: Config, parent: StoredRun) -> dict[str, Any]:
    """Return the defaults that keep the parent's split under another seed, and its warm-up under another length."""
    old = parent.config.settings
    new = config.settings
    defaults: dict[str, Any] = {}
    if new.seed != old.seed and old.split_seed is None:
        defaults["split_seed"] = old.seed
    is_stretched = new.epochs != old.epochs and new.extend != "keep"
    if new.schedule == "wsd" and is_stretched and new.warmup_epochs is None and "warmup" not in config.user_values:
        defaults["warmup_epochs"] = round(old.warmup * old.epochs, 9)
    return defaults
