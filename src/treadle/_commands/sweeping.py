"""The plan of a sweep (a hyperparameter search): each trial's settings, as `sweep.json` has them. It needs no torch."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NotRequired, cast

from typing_extensions import TypedDict

from treadle import _recipes
from treadle._commands.branch_config import training_config
from treadle._commands.config import Config, validated
from treadle._commands.stored import to_store
from treadle._commands.sweep_choices import MAX_TRIALS, Choices, Range, grid, parse_choices, random_draws
from treadle._commands.untrusted_settings import require_source_given, untrusted_overrides
from treadle._migration import FORMAT
from treadle._migration.metadata import migrate_sweep_json
from treadle._migration.settings import format_1_values_in
from treadle._recipes.core.settings import Settings, on_resume_of, shaping_settings
from treadle._recipes.core.splits import uses_all_folds
from treadle._run import names
from treadle._run.confinement import require_confined
from treadle._run.files import read_optional_json, to_json, write_atomically
from treadle._run.metadata import require_known_format
from treadle._run.validation import read_validated
from treadle.errors import RunError, SettingError

_SAME_IN_ALL_TRIALS = ("recipe", "devices", "monitor", "max_time")


class Trial(TypedDict):
    """One run of a sweep."""

    recipe: str
    data: str
    settings: dict


class _SweepJson(TypedDict):
    format: NotRequired[int]
    keys: list[str]
    trials: list[Trial]


@dataclass(frozen=True)
class Sweep:
    """The trials of a hyperparameter search."""

    keys: list[str]
    """The settings that are varied."""
    trials: list[Trial]
    source: Path | None = None
    """The folder that it was read from, unless it was planned just now."""
    planned_configs: Sequence[Config] = ()
    """Each trial as the command gave it, if the sweep was planned just now."""

    @classmethod
    def planned(
        cls, target: str, data: str | None, fixed: Mapping[str, Any], over: Sequence[str], draws: int | None
    ) -> "Sweep":
        """Return the sweep that a command describes.

        Args:
            target: a recipe's name, or a YAML file that names one.
            data: the data, unless the file or `over` names it.
            fixed: the settings that all trials share.
            over: the text of each `--over`.
            draws: the number of trials of a random search, or None for a grid search.
        """
        space = _search_space(over, fixed, data)
        if draws is None:
            combinations = grid(space)
        else:
            first_values = {key: choices[0] for key, choices in space.items()}
            example = training_config(target, data, {**fixed, **first_values}, "sweep").settings
            combinations = random_draws(_with_float_ranges(space, example), draws)
        configs = [training_config(target, data, {**fixed, **combination}, "sweep") for combination in combinations]
        _refuse_cross_validations(config.settings for config in configs)
        return cls(list(space), _to_trials(configs, list(space), repeat({})), planned_configs=configs)

    @classmethod
    def find(cls, folder: Path) -> "Sweep | None":
        """Return the sweep that is stored in the folder, or None if there is none."""
        require_confined(folder)
        path = folder / names.SWEEP
        if not path.exists():
            return None
        require_known_format(read_optional_json(path), path)
        try:
            content = read_validated(path, _SweepJson)
            migrate_sweep_json(cast(dict[str, Any], content))
            _require_sound(content)
        except (RunError, SettingError) as error:
            cause = error if isinstance(error, RunError) else f"{path} is damaged: {error}"
            raise RunError(f"{cause} Move it away, and give the sweep's command again.") from None
        return cls(content["keys"], content["trials"], folder)

    def to_continue(self, folder: Path) -> "Sweep":
        """Return this planned sweep as it is to run in `folder`. Raise if that holds a run or another sweep.

        A stored sweep may get more draws and other free settings, and nothing else.
        """
        if names.is_run(folder) or (folder / names.METADATA).exists():
            raise SettingError(f"{folder} is a run. Name another --out for the sweep.")
        stored = Sweep.find(folder)
        if stored is None:
            return self
        recipe = self.trials[0]["recipe"]
        defaults = [format_1_values_in(recipe, trial["settings"]) for trial in stored.trials]
        shared = {key: value for key, value in defaults[0].items() if all(key in others for others in defaults)}
        trials = _to_trials(self.planned_configs, self.keys, chain(defaults, repeat(shared)))
        if list(map(_identity, stored.trials)) != list(map(_identity, trials[: len(stored.trials)])):
            raise SettingError(
                f"{folder} is a sweep over other settings. Name another --out, or: treadle resume {folder}"
            )
        return replace(self, trials=trials)

    def save(self, folder: Path) -> None:
        content = to_json({"format": FORMAT, "keys": self.keys, "trials": self.trials}, indent=1)
        write_atomically(folder / names.SWEEP, content.encode() + b"\n", durable=True)

    def configs(self, overrides: Mapping[str, Any]) -> dict[str, Config]:
        """Return each trial's config, by the name of its folder. `overrides` may hold free settings, and `data`."""
        changes = dict(overrides)
        if self.source:
            in_any_trial = {key: value for trial in self.trials for key, value in trial["settings"].items() if value}
            for trial in self.trials:
                require_source_given(trial["settings"], overrides, self.source)
            changes |= untrusted_overrides(in_any_trial, overrides, self.source, trains=True)
        data = changes.pop("data", None)
        configs = {}
        for number, trial in enumerate(self.trials, 1):
            stored = _settings_of(trial)
            settings = validated(type(stored), trial["settings"] | changes, {})
            for key in changes:
                is_shaping = on_resume_of(settings, key) != "free" or key == "epochs"
                if is_shaping and getattr(settings, key) != getattr(stored, key):
                    raise SettingError(
                        f"{key} shapes the sweep's runs, and cannot be changed now. Start another sweep."
                    )
            configs[f"{number:03d}"] = Config(trial["recipe"], str(data or trial["data"]), settings)
        return configs


def _search_space(over: Sequence[str], fixed: Mapping[str, object], data: str | None) -> dict[str, Choices]:
    space = dict(map(parse_choices, over))
    if not space or len(space) < len(over) or space.keys() & fixed.keys():
        raise SettingError("Name each setting to vary once, as in --over lr=1e-3,3e-3, and do not also set it.")
    for key in _SAME_IN_ALL_TRIALS:
        if key in space:
            raise SettingError(f"{key} must be the same for all runs of a sweep.")
    if "data" in space and data is not None:
        raise SettingError(f"Give the data as {data} or with --over, not both.")
    return space


def _refuse_cross_validations(all_settings: Iterable[Settings]) -> None:
    if any(map(uses_all_folds, all_settings)):
        raise SettingError(
            "A sweep ranks single runs, and a choice by out-of-fold scores would make those optimistic. Sweep without "
            "folds or on one fold, such as fold=1, and then train the best settings with folds."
        )


def _with_float_ranges(space: Mapping[str, Choices], example: Settings) -> dict[str, Choices]:
    """Where a setting takes fractions, `0..1` stands for more than two values."""
    converted = dict(space)
    for key, choices in space.items():
        if isinstance(choices, Range) and isinstance(getattr(example, key, None), float):
            converted[key] = Range(float(choices.low), float(choices.high))
    return converted


def _to_trials(configs: Sequence[Config], keys: Sequence[str], defaults: Iterable[Mapping[str, object]]) -> list[Trial]:
    """Return the configs as they are stored, each with its `defaults` for settings that the command does not name."""
    one_split = {"split_seed": configs[0].settings.seed} if "seed" in keys else {}  # or the runs could not be ranked
    completed = [
        config.with_defaults({**one_split, **values}) for config, values in zip(configs, defaults, strict=False)
    ]
    return json.loads(to_json([to_store(config, {}) for config in completed]))


def _require_sound(content: _SweepJson) -> None:
    if not 1 <= len(content["trials"]) <= MAX_TRIALS:
        raise SettingError(f"it has {len(content['trials']):,} runs, not from 1 to {MAX_TRIALS:,}.")
    _refuse_cross_validations(map(_settings_of, content["trials"]))
    for trial in content["trials"]:
        known_keys = {"data", *_settings_of(trial).model_dump()}
        for key in content["keys"]:
            if key not in known_keys:
                raise SettingError(f"it varies {key!r}, which is no setting.")


def _settings_of(trial: Trial) -> Settings:
    return validated(_recipes.settings_of(trial["recipe"]), trial["settings"], {})


def _identity(trial: Trial) -> tuple[str, int, str | None, dict[str, Any]]:
    """Return all that decides a trial's result, but for its data."""
    settings = _settings_of(trial)
    return trial["recipe"], settings.epochs, settings.from_checkpoint, shaping_settings(settings)
