"""A sweep's plan: which settings each of its runs gets. It needs no torch."""

import itertools
import json
import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from treadle import _recipes
from treadle._commands import config as configs
from treadle._commands.config import Config
from treadle._commands.stored import to_store
from treadle._commands.untrusted_settings import passed_over, require_given_start
from treadle._recipes.core.settings import Settings
from treadle._run.confinement import require_confined
from treadle._run.files import to_json, write_file
from treadle._run.names import is_run
from treadle._run.validation import read_validated
from treadle.errors import RunError, SettingError

FILE = "sweep.json"

_MOST = 1000
_RANGE = re.compile(r"([-+]?\d[\d.]*?(?:e[-+]?\d+)?)\.\.([-+]?\d[\d.]*(?:e[-+]?\d+)?)", re.IGNORECASE)


class _StoredTrial(TypedDict):
    recipe: str
    data: str
    settings: dict


class _SweepJson(TypedDict):
    keys: list[str]
    trials: list[_StoredTrial]


@dataclass(frozen=True)
class Sweep:
    keys: list[str]
    trials: list[dict[str, Any]]
    """Each one's recipe, data and settings."""
    source: Path | None = None
    """The folder that it was read from, unless it was planned just now."""
    given: frozenset[str] = frozenset()
    """The settings that its command names."""

    @classmethod
    def planned(
        cls, target: str, data: str | None, fixed: Mapping[str, Any], over: Sequence[str], draws: int | None
    ) -> "Sweep":
        choices = dict(map(_choices, over))
        if not choices or len(choices) < len(over) or choices.keys() & fixed.keys():
            raise SettingError("Name each setting to vary once, as in --over lr=1e-3,3e-3, and do not also set it.")
        for key in choices.keys() & {"recipe", "devices", "monitor"}:
            raise SettingError(f"{key} must be the same for all runs of a sweep.")
        if "data" in choices and data is not None:
            raise SettingError(f"Give the data as {data} or with --over, not both.")
        if draws is not None:  # where a setting takes fractions, 0..1 is more than two values
            ends = {key: own[0] for key, own in choices.items()}
            lowest = configs.for_training(target, data, {**fixed, **ends}, "sweep").settings
            for key, own in choices.items():
                if isinstance(own, tuple) and isinstance(getattr(lowest, key, None), float):
                    choices[key] = tuple(map(float, own))
        picks = _grid(choices) if draws is None else _drawn(choices, draws)
        planned = [configs.for_training(target, data, {**fixed, **pick}, "sweep") for pick in picks]
        trials = json.loads(to_json([to_store(config, {}) for config in planned]))
        if "seed" in choices and "split_seed" not in planned[0].settings.model_fields_set:
            for trial in trials:  # runs can only be ranked on one split
                trial["settings"]["split_seed"] = planned[0].settings.seed
        return cls(list(choices), trials, given=frozenset(planned[0].settings.model_fields_set))

    @classmethod
    def find(cls, folder: Path) -> "Sweep | None":
        require_confined(folder)
        if not (path := folder / FILE).exists():
            return None
        try:
            content = read_validated(path, _SweepJson)
            if not 1 <= len(content["trials"]) <= _MOST:
                raise SettingError(f"it has {len(content['trials']):,} runs, not from 1 to {_MOST:,}.")
            for trial in content["trials"]:
                for key in {*content["keys"]} - {"data", *_settings(trial).model_dump()}:
                    raise SettingError(f"it varies {key!r}, which is no setting.")
        except (RunError, SettingError) as error:
            cause = error if isinstance(error, RunError) else f"{path} is damaged: {error}"
            raise RunError(f"{cause} Move it away, and give the sweep's command again.") from None
        return cls(content["keys"], [dict(trial) for trial in content["trials"]], folder)

    def check(self, folder: Path) -> "Sweep":
        """The sweep to run in `folder`. More draws may be added to one, and its free settings changed, but no more."""
        if is_run(folder) or (folder / "run.json").exists():
            raise SettingError(f"{folder} is a run. Name another --out for the sweep.")
        before = Sweep.find(folder)
        if before is None:
            return self
        stored = _settings(before.trials[0])
        former = {key: value for key, value in stored.FORMER_VALUES.items() if getattr(stored, key) == value}
        kept = {key: former[key] for key in former.keys() - self.given if key in self.trials[0]["settings"]}
        trials = [trial | {"settings": trial["settings"] | kept} for trial in self.trials]
        if list(map(_shaping, before.trials)) != list(map(_shaping, trials[: len(before.trials)])):
            raise SettingError(
                f"{folder} is a sweep over other settings. Name another --out, or: treadle resume {folder}"
            )
        return replace(self, trials=trials)

    def keep(self, folder: Path) -> None:
        content = to_json({"keys": self.keys, "trials": self.trials}, indent=1)
        write_file(folder / FILE, content.encode() + b"\n", durable=True)

    def configs(self, overrides: Mapping[str, Any]) -> dict[str, Config]:
        """By the name of each run's folder. `overrides` are free settings."""
        found, changes = {}, dict(overrides)
        if self.source:
            named = {key: value for own in self.trials for key, value in own["settings"].items() if value}
            require_given_start(named, overrides, self.source)
            changes |= passed_over(named, overrides, self.source, trains=True)
        data = changes.pop("data", None)
        for number, own in enumerate(self.trials, 1):
            before, settings = _settings(own), _settings(own | {"settings": own["settings"] | changes})
            for key in [key for key in changes if settings.on_resume(key) != "free" or key == "epochs"]:
                if getattr(settings, key) != getattr(before, key):
                    raise SettingError(
                        f"{key} shapes the sweep's runs, and cannot be changed now. Start another sweep."
                    )
            found[f"{number:03d}"] = Config(own["recipe"], str(data or own["data"]), settings)
        return found


def _settings(trial: Mapping[str, Any]) -> Settings:
    settings_class = _recipes.settings_of(trial["recipe"])
    return configs.validated(settings_class, {**settings_class.FORMER_VALUES, **trial["settings"]}, {})


def _shaping(trial: Mapping[str, Any]) -> Any:
    settings = _settings(trial)
    return trial["recipe"], settings.epochs, settings.shaping()


def _choices(text: str) -> tuple[str, Any]:
    """A list of values, or the two ends of a range."""
    key, _, values = text.partition("=")
    if ends := _RANGE.fullmatch(values):
        low, high = (configs.parse(end, text) for end in ends.groups())
        if not (isinstance(low, (int, float)) and isinstance(high, (int, float)) and -1e18 < low < high < 1e18):
            raise SettingError(f"--over {text}: a range goes from a lower number to a higher one, under 1e18.")
        return key.replace("-", "_"), (low, high)
    if not key or not (listed := configs.parse(f"[{values}]", f"--over {text}")):
        raise SettingError(f"--over {text} must be key=a,b,c or key=low..high.")
    return key.replace("-", "_"), listed


def _grid(choices: Mapping[str, Any]) -> list[dict[str, Any]]:
    if any(isinstance(own, tuple) and not all(isinstance(end, int) for end in own) for own in choices.values()):
        raise SettingError("A range of fractions needs --random N, the number of runs to draw.")
    axes = [range(own[0], own[1] + 1) if isinstance(own, tuple) else own for own in choices.values()]
    if (count := math.prod(map(len, axes))) > _MOST:
        raise SettingError(f"That is a grid of {count:,} runs. Draw some of them with --random N.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*axes)]


def _drawn(choices: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """No two alike, and the first ones the same whatever the count."""
    if not 1 <= count <= _MOST:
        raise SettingError(f"--random {count} must be from 1 to {_MOST}.")
    rng, found = random.Random(0), list[dict[str, Any]]()
    for _ in range(50 * count):
        pick = {key: _draw(own, rng.random()) for key, own in choices.items()}
        found += [pick] * (pick not in found)
        if len(found) == count:
            break
    return found


def _draw(own: Any, share: float) -> Any:
    """A range that spans a factor of ten or more is drawn evenly in its logarithm."""
    if isinstance(own, list):
        return own[int(share * len(own))]
    low, high = own
    value = low * (high / low) ** share if 0 < 10 * low <= high else low + share * (high - low)
    return round(value) if isinstance(low, int) and isinstance(high, int) else float(f"{value:.3g}")
