"""The monitored values: whether they exist, which way is better, and their best so far."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from treadle.errors import SettingError, nearest

Monitor = str | Sequence[str] | Mapping[str, str] | None


class BestTracker:
    def __init__(self, monitor: Monitor, metrics: Mapping[str, bool | None]) -> None:
        self._asked = [monitor] if isinstance(monitor, str) else list(monitor or ())
        self._directions = dict(monitor) if isinstance(monitor, Mapping) else {}
        if not set(self._directions.values()) <= {"max", "min"}:
            raise SettingError(f"monitor={monitor!r} must map each name to 'max' or 'min'.")
        self._metrics = metrics
        self.monitored = self._asked
        self.terms: set[str] = set()
        """The names of the loss's terms, as far as they have been seen."""
        self.best: dict[str, dict[str, Any]] = {}

    def start(self, sets: Sequence[str]) -> None:
        self.monitored, self.best = self._asked or [f"{sets[0] if sets else 'train'}/loss"], {}

    def foreseen(self, sets: Iterable[str]) -> list[str]:
        """The names that are known to exist without running the objective."""
        return [f"{name}/{score}" for name in sets for score in ("loss", *self._metrics, *self.terms)]

    def higher_is_better(self, name: str) -> bool:
        if name in self._directions:
            return self._directions[name] == "max"
        score = name.partition("/")[2]
        owners = [way for metric, way in self._metrics.items() if f"{score}/".startswith(f"{metric}/")]
        if owners and owners[0] is not None:
            return owners[0]
        if not owners and (score.partition("/")[0] == "loss" or score in self.terms):
            return False
        if not owners and self._metrics.get("") is not None:  # its scores stand under their own names
            return bool(self._metrics[""])
        raise SettingError(
            f"Treadle cannot tell whether a higher {name} is better. Say so with monitor={{{name!r}: 'max'}} or 'min'."
        )

    def has_direction(self, name: str) -> bool:
        """Whether the user has said which way is better."""
        return name in self._directions

    def knows(self, name: str) -> bool:
        """Whether it can tell yet which way is better."""
        with suppress(SettingError):
            return self.higher_is_better(name) is not None
        return False

    def improved(self, row: Mapping[str, float]) -> list[str]:
        """Take in a new row, and give the monitored names whose best it is. A tie or a NaN is no improvement."""
        names = []
        for name in self.monitored:
            value, sign = row.get(name, math.nan), 1 if self.higher_is_better(name) else -1
            if sign * value > (sign * self.best[name]["value"] if name in self.best else -math.inf):
                self.best[name] = {"value": value, "epoch": row["epoch"], "step": row["step"]}
                names.append(name)
        return names


def require_names(wanted: Iterable[str], existing: Collection[str]) -> None:
    for name in wanted:
        if name not in existing:
            overall = [key for key in existing if key.count("/") == 1 and not key.endswith("/samples")]
            raise SettingError(
                f"There is no value called {name!r} to monitor.{nearest(name, existing)} "
                f"This run has {', '.join(overall)}."
            )
