"""A stored run's recipe, data and settings, and which of them a later command may change. It needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle import _recipes
from treadle._commands.config import Config, as_written, validated
from treadle._commands.initial_model import MODEL_KEYS
from treadle._commands.untrusted_settings import DEFAULT_DISK_CACHE_MB, untrusted_overrides
from treadle._migration.folder import has_format_1_checkpoint
from treadle._migration.settings import format_1_defaults, format_1_values_in
from treadle._recipes.core.settings import Settings, monitored_score, on_resume_of, shaping_settings
from treadle._recipes.image.settings import FileSettings
from treadle._remote import reading
from treadle._run import names
from treadle._run.files import read_optional_json, require_local
from treadle._run.folds import fold_folders, num_folds_of, refuse_cross_validation
from treadle._run.metadata import failed_before_first_update, not_a_run_error, read_metadata
from treadle._run.resume_policy import Difference, refuse_changes
from treadle._slim.plan import SlimPlan, StudentPlan, read_plan
from treadle._urls import url_of
from treadle.errors import RunError, SettingError

if TYPE_CHECKING:
    from treadle._recipes.core.job import Job

ANY_MACHINE = {"device": "auto", "devices": 1, "workers": None}
"""Overrides for the stored settings that belong to the machine that trained the run."""

_INFO_TYPES = {"recipe": str, "data": str, "settings": dict, "facts": dict}
_FREE_FOR_BRANCHES = {"batch_size", "steps_per_epoch", "seed", "split_seed", "monitor", "shared_groups"}
"""A resume may not change these, but a branch may."""


class BranchRecord(NamedTuple):
    """What a branch keeps of its parent, so that it resumes without it."""

    inherited: dict[str, Any]
    """The defaults of its settings."""
    has_untrained_scores: bool
    """Whether the scores of the untrained model, which it takes over with the checkpoint, hold for it too."""


@dataclass(frozen=True)
class StoredRun:
    """What the command keeps in a run's `run.json`."""

    folder: Path
    config: Config
    facts: dict[str, Any]
    """What the recipe learned of its data."""
    is_under_way: bool
    """Whether it has a checkpoint to go on from, so that it needs no initial weights."""
    has_ended: bool
    """Whether it has run its length, or was stopped early."""
    slim: SlimPlan | StudentPlan | None
    branch: BranchRecord | None
    num_folds: int
    """Of a cross-validation, whose models are those of the runs within its folder. It is 0 for any other run."""

    @classmethod
    def find(cls, folder: Path) -> "StoredRun | None":
        """Return the run in the folder, or None if it has no `run.json`. Raise `RunError` for a script's run."""
        with reading.fetched(folder, reading.METADATA) as local_folder:
            metadata = read_metadata(local_folder)
            has_checkpoint = any((local_folder / "checkpoints").glob("step-*"))
        if metadata is None:
            return None
        path = folder / names.METADATA
        info = metadata["info"]
        if not all(isinstance(info.get(key), expected) for key, expected in _INFO_TYPES.items()):
            raise RunError(
                f"{folder} was made by a script, not by the treadle command. Run that script to go on with it."
            )
        locations = dict.fromkeys(info["settings"], f"{path}: ")
        settings = validated(_recipes.settings_of(info["recipe"]), info["settings"], locations)
        is_under_way = has_checkpoint and not failed_before_first_update(metadata)
        if num_folds := num_folds_of(metadata):
            if url := url_of(folder):
                raise SettingError(
                    f"{url} is a cross-validation, which is used only in a local folder. Copy it to one, or name a "
                    f"fold, such as {url}/fold-1."
                )
            is_under_way = any(any(path.glob("checkpoints/step-*")) for path in fold_folders(folder, num_folds))
        try:
            slim = read_plan(info["slim"]) if "slim" in info else None
        except TypeError:
            raise RunError(f"{path}: its entry 'slim' was not written by Treadle.") from None
        try:
            branch = (
                BranchRecord(dict(info["branch"]["inherited"]), bool(info["branch"]["has_untrained_scores"]))
                if "branch" in info
                else None
            )
        except (LookupError, TypeError, ValueError):
            raise RunError(f"{path}: its entry 'branch' was not written by Treadle.") from None
        config = Config(info["recipe"], info["data"], settings)
        has_ended = metadata.get("status") in ("finished", "stopped")
        return cls(folder, config, info["facts"], is_under_way, has_ended, slim, branch, num_folds)

    @classmethod
    def open(cls, folder: Path) -> "StoredRun":
        """Return the run in the folder. Raise `RunError` if there is none."""
        run = cls.find(folder)
        if run is None:
            raise not_a_run_error(folder)
        return run

    @property
    def outputs(self) -> Path:
        """Where a command writes by default: into the run, or for a run in a store into the current folder."""
        return Path() if url_of(self.folder) else self.folder

    def make_job(self, config: Config, say: Callable[[str], None]) -> "Job":
        """Return the run's recipe, with the stored facts and the settings of `config`."""
        if self.num_folds:
            refuse_cross_validation(self.folder, "this command")
        return _recipes.make_job(config.recipe, config.settings, self.facts, say)

    def overridden(self, overrides: Mapping[str, Any], *, trains: bool = True) -> Config:
        """Return the stored config with these changes. `trains` is false for a command that only uses the weights."""
        stored = {"data": self.config.data, **self.config.settings.model_dump()}
        values = {**stored, **untrusted_overrides(stored, overrides, self.folder, trains=trains), **overrides}
        data = str(values.pop("data"))
        require_local(data, "The data")
        return Config(self.config.recipe, data, validated(type(self.config.settings), values, {}))

    def keeping_disk_cache_off(self, config: Config) -> Config:
        """Return `config` without a disk cache, if the run avoided the default cache and `config` names no other."""
        settings = config.settings
        if not isinstance(settings, FileSettings) or settings.cache_dir:
            return config
        stored = self.config.settings.model_dump()
        was_switched_off = stored.get("cache_disk_mb") == 0 and settings.cache_disk_mb == DEFAULT_DISK_CACHE_MB
        if stored.get("cache_dir") or was_switched_off:
            return replace(config, settings=settings.model_copy(update={"cache_disk_mb": 0}))
        return config

    def require_resumable(self, config: Config, *, accept_changes: bool) -> Config:
        """Return the config with the run's choices in the place of each `auto`.

        Raise `SettingError` if the run cannot go on with it. The Trainer would, but much later.
        """
        if config.recipe != self.config.recipe:
            raise SettingError(f"{self.folder} is a {self.config.recipe} run, not a {config.recipe} one.")
        config = config.keeping_choices_of(self.config)
        if self.slim:
            require_slimmable(config.settings)
        old = self.config.settings.model_dump()
        switches_monitored_score = monitored_score(self.config.settings) != monitored_score(config.settings)
        fixed = []
        changeable = []
        for key, value in shaping_settings(config.settings).items():
            if value == old[key]:
                continue
            difference = Difference(key, as_written(old[key]), as_written(value))
            # With an EMA the run monitors the EMA's score, so it cannot be switched on or off.
            if on_resume_of(config.settings, key) == "fixed" or (key == "ema" and switches_monitored_score):
                fixed.append(difference)
            else:
                changeable.append(difference)
        can_branch = all(may_branch_change(config.settings, difference.name) for difference in fixed)
        wording = _CommandWording(
            is_slimmed=self.slim is not None, can_branch=can_branch, has_folds=bool(self.num_folds)
        )
        refuse_changes(self.folder, fixed=fixed, changeable=changeable, accept=accept_changes, wording=wording)
        return config


def may_branch_change(settings: Settings, key: str) -> bool:
    """Return whether a branch may have another value than its parent. The model and the optimizer must stay."""
    return on_resume_of(settings, key) != "fixed" or key in _FREE_FOR_BRANCHES or key in settings.FOR_SCORING


def require_slimmable(settings: Settings) -> None:
    """Raise `SettingError` for the settings that slimming cannot follow."""
    if settings.max_time is not None:
        raise SettingError("slim cannot pause at a time limit, so leave max_time out. It resumes after a signal.")
    if settings.from_checkpoint:
        raise SettingError("slim starts from its run's best weights, so leave from_checkpoint out.")


@dataclass(frozen=True)
class _CommandWording:
    """Words a refusal with `key=value` arguments."""

    is_slimmed: bool
    can_branch: bool
    """Whether a branch could make the changes."""
    has_folds: bool

    def describe(self, differences: Sequence[Difference]) -> str:
        stored = " ".join(f"{key}={old}" for key, old, _ in differences)
        return f"{stored}, not {self._as_arguments(differences)}."

    def how_to_start_anew(self, folder: Path) -> str:
        if self.is_slimmed or self.has_folds:  # neither `from_checkpoint` nor `init_from` takes such a run
            return "name another --out"
        if self.can_branch:
            return f"branch from it with from_checkpoint={folder} and another --out"
        return (
            f"start a new run from its weights with init_from={folder} and another --out. A branch with "
            "from_checkpoint= cannot make this change."
        )

    def how_to_accept(self, folder: Path, differences: Sequence[Difference]) -> str:
        arguments = self._as_arguments(differences)
        return f"or {self.how_to_start_anew(folder)}, or go on with the change: treadle resume {folder} {arguments}"

    def _as_arguments(self, differences: Sequence[Difference]) -> str:
        return " ".join(f"{key}={new}" for key, _, new in differences)


def config_to_continue(config: Config, folder: Path, run: StoredRun | None) -> Config:
    """Return the config of a `train` command that may be given for a second time. Raise if it cannot resume `run`.

    The command that started a run goes on with it, also where a default has changed since.
    """
    if run is None:
        if has_format_1_checkpoint(folder, read_optional_json):  # its `run.json` was moved away
            return config.with_defaults(format_1_defaults(config.recipe, config.settings.model_dump()))
        return config
    if not run.is_under_way:
        _require_same_start(config, run)
        return config
    if config.recipe == run.config.recipe:
        stored = run.config.settings.model_dump()
        defaults = format_1_values_in(config.recipe, stored)
        if config.settings.init_from:  # those weights chose the model, and may be gone
            defaults |= {key: stored[key] for key in MODEL_KEYS if key in stored}
        config = config.with_defaults(defaults)
    config = run.require_resumable(config, accept_changes=False)
    if run.branch and not config.settings.from_checkpoint:  # it stays a branch
        source = {"from_checkpoint": run.config.settings.from_checkpoint}
        return replace(config, settings=config.settings.model_copy(update=source))
    return config


def _require_same_start(config: Config, run: StoredRun) -> None:
    """A run without checkpoints is trained again by its command. From another start, that would lose its results."""
    stored = run.config.settings
    with reading.fetched(run.folder, reading.METADATA) as folder:
        has_results = stored.checkpoint_every is None and not failed_before_first_update(read_metadata(folder) or {})
    if has_results and stored.from_checkpoint != config.settings.from_checkpoint:
        raise SettingError(
            f"{run.folder} was started with from_checkpoint={as_written(stored.from_checkpoint)}, not "
            f"from_checkpoint={as_written(config.settings.from_checkpoint)}. Set it back, or name another --out."
        )


def to_store(config: Config, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `info` of a run's `run.json`, which `StoredRun` reads."""
    path = Path(config.data)
    data = str(path.resolve()) if path.exists() else config.data
    # `extend` answers one change of length, and is asked for again at the next.
    settings = config.settings.model_dump(exclude={"extend"})
    return {"recipe": config.recipe, "data": data, "settings": settings, "facts": dict(facts)}
