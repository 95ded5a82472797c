"""The built-in schedules."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle.callbacks import EarlyStop, Loop
from treadle.errors import SettingError
from treadle.schedules._schedule import Clock, Formula, Schedule


def warmup(*, steps: int | None = None, epochs: float | None = None, share: float | None = None) -> Schedule:
    """Rise in a line to the full rate, over some steps, some epochs or a share of the run."""
    given = _one_of("warmup", steps=steps, epochs=epochs, share=share)
    _require(min(given.values()) >= 0 and (share or 0) <= 1, "warmup", "a length from 0 to the whole run", given)

    def formula(clock: Clock) -> float:
        length = steps or (clock.steps_in(epochs) if epochs else share and share * clock.total)
        return min((clock.step + 1) / length, 1.0) if length else 1.0

    return Formula("warmup", formula, bool(share), **given)


def milestones(
    *, epochs: Sequence[int] | None = None, shares: Sequence[float] | None = None, factor: float = 0.1
) -> Schedule:
    """Multiply the rate by `factor` once each number of epochs, or each share of the run, is done."""
    given = _one_of("milestones", epochs=epochs, shares=shares)
    ((unit, marks),) = given.items()
    is_list = isinstance(marks, Iterable) and not isinstance(marks, str)
    marks, last = list(marks) if is_list else [], 1 if unit == "shares" else math.inf
    is_sound = is_list and all(0 <= mark <= last for mark in marks) and 0 <= factor < math.inf
    needs = "a list of epochs from 0 or of shares from 0 to 1, and a factor from 0"
    _require(is_sound, "milestones", needs, given | {"factor": factor})

    def formula(clock: Clock) -> float:
        done = clock.share if marks and unit == "shares" else clock.epoch
        return factor ** sum(done >= mark for mark in marks)

    return Formula("milestones", formula, bool(marks) and unit == "shares", **{unit: marks}, factor=factor)


def cosine(*, floor: float = 0.0, restart_epochs: float | None = None, growth: float = 1.0) -> Schedule:
    """Fall along half a cosine to `floor` times the rate, over the run.

    With `restart_epochs`, over that many epochs, and then again from the top, each time `growth` times as slowly.
    """
    settings = {"floor": floor, "restart_epochs": restart_epochs, "growth": growth}
    is_sound = 0 <= floor <= 1 and growth >= 1 and (restart_epochs is None or restart_epochs > 0)
    _require(is_sound, "cosine", "a floor from 0 to 1, restart_epochs above 0 and growth of 1 or more", settings)

    def formula(clock: Clock) -> float:
        if restart_epochs is None:
            return _ease(1.0, floor, clock.share)
        into, period = clock.even_step, restart_epochs * clock.steps_in(1)
        while growth > 1 and into >= period:
            into, period = into - period, period * growth
        return _ease(1.0, floor, into % period / period)

    return Formula("cosine", formula, restart_epochs is None, **settings)


def polynomial(power: float = 0.9, *, floor: float = 0.0) -> Schedule:
    """Fall as (1 - share of the run) ** `power`, to `floor` times the rate."""
    settings = {"power": power, "floor": floor}
    _require(power > 0 and 0 <= floor <= 1, "polynomial", "a power above 0 and a floor from 0 to 1", settings)
    return Formula("polynomial", lambda clock: floor + (1 - floor) * (1 - clock.share) ** power, True, **settings)


def one_cycle(*, peak: float = 0.3, start: float = 0.04, floor: float = 4e-6) -> Schedule:
    """Rise from `start` times the rate to all of it at the share `peak` of the run, then fall to `floor` times it."""
    settings = {"peak": peak, "start": start, "floor": floor}
    _require(all(0 <= value <= 1 for value in settings.values()), "one_cycle", "values from 0 to 1", settings)

    def formula(clock: Clock) -> float:
        last = clock.total - 1
        top, step = max(peak * clock.total - 1, 0), min(clock.step, last)
        if step <= top:
            return _ease(start, 1.0, step / top) if top else 1.0
        return _ease(1.0, floor, (step - top) / (last - top))

    return Formula("one_cycle", formula, True, **settings)


def plateau(
    monitor: str = "val/loss",
    patience: int = 3,
    *,
    factor: float = 0.1,
    min_delta: float = 0.0,
    restore_best: bool = False,
    max_drops: int | None = None,
) -> Schedule:
    """Multiply the rate by `factor` once `monitor` has gone `patience` validations without improving.

    `restore_best` also goes back to the best weights then. After `max_drops` drops, the next plateau stops the run.
    """
    _require(0 < factor < 1, "plateau", "a factor between 0 and 1", {"factor": factor})
    return _Plateau(monitor, patience, min_delta, factor, restore_best, max_drops)


class _Plateau(EarlyStop, Schedule):
    def __init__(
        self, monitor: str, patience: int, min_delta: float, factor: float, restore_best: bool, max_drops: int | None
    ) -> None:
        super().__init__(monitor, patience, min_delta=min_delta)
        self._factor, self._restore_best, self._max_drops = factor, restore_best, max_drops
        self.drops = 0
        self.has_weights = False

    def settings(self) -> Mapping[str, Any]:
        own = {"factor": self._factor, "restore_best": self._restore_best, "max_drops": self._max_drops}
        return {"kind": "plateau", **super().settings(), **own}

    def on_start(self, trainer: Loop) -> None:
        super().on_start(trainer)
        if trainer.step == 0:
            self.drops, self.has_weights = 0, False

    def factor(self, clock: Clock) -> float:
        return self._factor**self.drops

    def _improved(self, trainer: Loop) -> None:
        if self._restore_best:
            trainer.keep_weights(f"plateau:{self._monitor}")
            self.has_weights = True

    def _stalled(self, trainer: Loop) -> None:
        if self._max_drops is not None and self.drops >= self._max_drops:
            trainer.stop(f"{self._monitor} stalled again after {self.drops} drops of the rate")
            return
        self.drops, self.waited = self.drops + 1, 0
        restores = self._restore_best and self.has_weights
        if restores:
            trainer.load(f"plateau:{self._monitor}")
        trainer.print(f"{self._monitor} stalled: the rate drops{', from the best weights' if restores else ''}.")


def _ease(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def _one_of(name: str, **options: Any) -> dict[str, Any]:
    given = {key: value for key, value in options.items() if value is not None}
    _require(len(given) == 1, name, f"exactly one of {', '.join(options)}", given)
    return given


def _require(is_sound: bool, name: str, needs: str, given: Mapping[str, Any]) -> None:
    if not is_sound:
        found = ", ".join(f"{key}={value}" for key, value in given.items()) or "none"
        raise SettingError(f"{name} needs {needs}, and was given {found}.")
