"""The recipe, data and settings that the command keeps in a run's record."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle import _recipes
from treadle._commands.config import Config, as_written, validated
from treadle._commands.untrusted_settings import passed_over
from treadle._run.metadata import failed_untrained, not_a_run, read_metadata
from treadle._slim.plan import SlimPlan
from treadle.errors import RunError, SettingError

ANY_MACHINE = {"device": "auto", "devices": 1, "workers": None}
"""The machine that trained a run may have been another."""


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    config: Config
    facts: dict[str, Any]
    is_under_way: bool
    """Whether it has a checkpoint to go on from, so that it needs no initial weights."""
    slim: SlimPlan | None

    @classmethod
    def find(cls, folder: Path) -> "StoredRun | None":
        record = read_metadata(folder)
        if record is None:
            return None
        info = record["info"]
        shape = {"recipe": str, "data": str, "settings": dict, "facts": dict}
        if not all(isinstance(info.get(key), kind) for key, kind in shape.items()):
            raise RunError(
                f"{folder} was made by a script, not by the treadle command. Run that script to go on with it."
            )
        places = dict.fromkeys(info["settings"], f"{folder / 'run.json'}: ")
        settings_class = _recipes.settings_of(info["recipe"])
        settings = validated(settings_class, {**settings_class.FORMER_VALUES, **info["settings"]}, places)
        is_under_way = any((folder / "checkpoints").glob("step-*")) and not failed_untrained(record)
        try:
            slim = SlimPlan(**info["slim"]) if "slim" in info else None
        except TypeError:
            raise RunError(f"{folder / 'run.json'}: its entry 'slim' was not written by Treadle.") from None
        return cls(folder, Config(info["recipe"], info["data"], settings), info["facts"], is_under_way, slim)

    @classmethod
    def open(cls, folder: Path) -> "StoredRun":
        found = cls.find(folder)
        if found is None:
            raise not_a_run(folder)
        return found

    def overridden(self, overrides: Mapping[str, Any], *, trains: bool = True) -> Config:
        own = {"data": self.config.data, **self.config.settings.model_dump()}
        values = {**own, **passed_over(own, overrides, self.folder, trains=trains), **overrides}
        data = str(values.pop("data"))
        return Config(self.config.recipe, data, validated(type(self.config.settings), values, {}))

    def for_slimming(self, overrides: Mapping[str, Any]) -> tuple[Config, bool]:
        """The settings of a run slimmed from this one, and whether BatchNorm's statistics are to stay as they are."""
        own, settings = self.config.settings.model_dump(), self.config.settings
        changes: dict[str, Any] = {"freeze": 0, "freeze_bn": False, "freeze_epochs": None, "patience": None}
        changes |= {"validate_every": 1, "profile": False, **ANY_MACHINE}
        if not self.slim:
            changes |= {"epochs": -(-settings.epochs // 3), "lr": float(f"{settings.lr / 10:.6g}")}
            changes |= {"schedule": "cosine", "warmup": 0.1}
        config = self.overridden({key: value for key, value in changes.items() if key in own} | dict(overrides))
        for key in overrides.keys() - {"data", "batch_size", "optimizer", "monitor", "ema"}:
            if settings.on_resume(key) == "fixed" and getattr(config.settings, key) != own[key]:
                raise SettingError(f"{key} belongs to the model or the data of {self.folder}, and cannot be changed.")
        return config, self.slim.freeze_statistics if self.slim else bool(own.get("freeze_bn") or own.get("freeze"))

    def with_former_values(self, config: Config) -> Config:
        """The command that started this run goes on with it, also where a default has changed since."""
        if config.recipe != self.config.recipe:
            return config
        return replace(config, settings=config.settings.continuing(self.config.settings))

    def check(self, config: Config, *, on_request: bool) -> None:
        """Refuse settings that this run cannot go on with."""
        if config.recipe != self.config.recipe:
            raise SettingError(f"{self.folder} is a {self.config.recipe} run, not a {config.recipe} one.")
        old, new = self.config.settings.model_dump(), config.settings.model_dump()
        for kind in ("fixed",) if on_request else ("fixed", "on request"):
            keys = [key for key in new if new[key] != old[key] and config.settings.on_resume(key) == kind]
            if not keys:
                continue
            before, after = (" ".join(f"{key}={as_written(side[key])}" for key in keys) for side in (old, new))
            remedy = f"start a new run from its weights with init_from={self.folder} and another --out"
            remedy = "name another --out" if self.slim else remedy
            if kind == "on request":
                remedy = f"name another --out, or go on with the change: treadle resume {self.folder} {after}"
            raise SettingError(f"{self.folder} was started with {before}, not {after}. Set it back, or {remedy}")


def to_store(config: Config, facts: Mapping[str, Any]) -> dict[str, Any]:
    """`extend` answers one change of length, and is asked for again at the next."""
    data = str(Path(config.data).resolve()) if Path(config.data).exists() else config.data
    settings = config.settings.model_dump(exclude={"extend"})
    return {"recipe": config.recipe, "data": data, "settings": settings, "facts": dict(facts)}
