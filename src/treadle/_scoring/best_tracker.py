"""The monitored values, such as `val/loss`: whether higher or lower is better, and their best so far."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from treadle.errors import SettingError, did_you_mean

Monitor = str | Sequence[str] | Mapping[str, str] | Literal[False] | None
"""The Trainer's `monitor=`: a name, several names, a dict from names to "max" or "min", or False for none."""


class BestTracker:
    """Tracks the best of each monitored value, which decides the best checkpoints.

    Args:
        monitor: The Trainer's argument. By default the loss of the first validation set is monitored.
        metric_directions: Each metric's `higher_is_better`, by its name.
    """

    def __init__(self, monitor: Monitor, metric_directions: Mapping[str, bool | None]) -> None:
        self._requested = [monitor] if isinstance(monitor, str) else list(monitor or ())
        self._is_off = monitor is False
        self._user_directions = dict(monitor) if isinstance(monitor, Mapping) else {}
        if not set(self._user_directions.values()) <= {"max", "min"}:
            raise SettingError(f"monitor={monitor!r} must map each name to 'max' or 'min'.")
        self._metric_directions = metric_directions
        self.monitored = self._requested
        self.terms: set[str] = set()
        """The names of the loss's terms, as far as they have been seen."""
        self.best: dict[str, dict[str, Any]] = {}
        """For each monitored name, its best "value", with the "epoch" and the "step" of that."""

    def start(self, val_set_names: Sequence[str]) -> None:
        """Reset for a new run."""
        default_set = val_set_names[0] if val_set_names else "train"
        self.monitored = [] if self._is_off else self._requested or [f"{default_set}/loss"]
        self.best = {}

    def expected_names(self, set_name: str, *, has_metrics: bool) -> list[str]:
        """Return a set's names that are known to exist without running the objective."""
        metric_names = self._metric_directions if has_metrics else ()
        return [f"{set_name}/{score_name}" for score_name in ("loss", *metric_names, *self.terms)]

    def higher_is_better(self, name: str) -> bool:
        """Return the direction of a value such as "val/f1/daisy". Raise `SettingError` if it is not known."""
        direction = self._direction(name)
        if direction is None:
            raise SettingError(
                f"Treadle cannot tell whether a higher {name} is better. "
                f"Say so with monitor={{{name!r}: 'max'}} or 'min'."
            )
        return direction

    def has_user_direction(self, name: str) -> bool:
        """Return whether the user has said which way is better."""
        return name in self._user_directions

    def knows_direction(self, name: str) -> bool:
        """Return whether it can tell yet which way is better."""
        return self._direction(name) is not None

    def update_best(self, history: Sequence[Mapping[str, float]]) -> list[str]:
        """Record the history's last row, and return the monitored names that it improves. A NaN does not.

        Of two equal scores, which are common on a small set, the one with the lower loss on that set is better.
        """
        row = history[-1]
        improved_names = []
        for name in self.monitored:
            value = row.get(name, math.nan)
            sign = 1 if self.higher_is_better(name) else -1
            signed_best = sign * self.best[name]["value"] if name in self.best else -math.inf
            if sign * value > signed_best or (sign * value == signed_best and self._has_lower_loss(name, history)):
                self.best[name] = {"value": value, "epoch": row["epoch"], "step": row["step"]}
                improved_names.append(name)
        return improved_names

    def _has_lower_loss(self, name: str, history: Sequence[Mapping[str, float]]) -> bool:
        """Return whether the last row has a lower loss than the best row, on the set of a monitored name."""
        loss_name = f"{name.partition('/')[0]}/loss"
        best_step = self.best.get(name, {}).get("step")
        best_row: Mapping[str, float] = next((row for row in reversed(history) if row["step"] == best_step), {})
        return history[-1].get(loss_name, math.nan) < best_row.get(loss_name, math.nan)

    def _direction(self, name: str) -> bool | None:
        """Return whether higher is better, or None if that is not known."""
        if name in self._user_directions:
            return self._user_directions[name] == "max"
        score_name = name.partition("/")[2]
        for metric_name, direction in self._metric_directions.items():
            if f"{score_name}/".startswith(f"{metric_name}/"):
                return direction
        if score_name.partition("/")[0] == "loss" or score_name in self.terms:
            return False
        unnamed_direction = self._metric_directions.get("")  # that metric's scores stand under their own names
        return None if unnamed_direction is None else bool(unnamed_direction)


def require_monitored_names(monitored: Iterable[str], existing: Collection[str]) -> None:
    """Raise `SettingError` for the first monitored name that does not exist."""
    for name in monitored:
        if name not in existing:
            main_names = [key for key in existing if key.count("/") == 1 and not key.endswith("/samples")]
            raise SettingError(
                f"There is no value called {name!r} to monitor.{did_you_mean(name, existing)} "
                f"This run has {', '.join(main_names)}."
            )
