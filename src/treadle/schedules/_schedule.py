"""What a schedule is, and the clock that it reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.callbacks import Callback
from treadle.errors import SettingError


@dataclass(frozen=True)
class Clock:
    """Where a run is. `step` and `epoch` count those that are done."""

    step: int
    epoch: int
    total_steps: int | None
    total_epochs: int | None
    count_steps: Callable[[float], float | None]
    """The steps in the first so many epochs, which may differ in length. None if the data has no length."""

    def steps_in(self, epochs: float) -> float:
        steps = self.count_steps(epochs)
        if steps is None:
            raise SettingError("This schedule counts in epochs, but the data has no length. Count in steps.")
        return steps

    @property
    def even_step(self) -> float:
        """The step that the run would be at if every epoch were as long as the first."""
        first_length = self.steps_in(1)
        start = self.steps_in(self.epoch)
        length = self.steps_in(self.epoch + 1) - start
        return self.epoch * first_length + (self.step - start) * first_length / length

    @property
    def total(self) -> int:
        if self.total_steps is None:
            raise SettingError("This schedule needs the run's length, but the data has none. Use fit(steps=...).")
        return self.total_steps

    @property
    def share(self) -> float:
        """From 0 to just under 1. Past the run's end it stays at the last step's."""
        return min(self.step, self.total - 1) / self.total


class Schedule(Callback):
    can_stretch = True

    def depends_on_length(self, clock: Clock) -> bool:
        """Whether it would be another schedule in a longer run."""
        return False

    def factor(self, clock: Clock) -> float:
        return 1.0


class Formula(Schedule):
    def __init__(self, name: str, formula: Callable[[Clock], float], uses_length: bool, **settings: Any) -> None:
        self._name, self._formula, self._settings, self._uses_length = name, formula, settings, uses_length

    def depends_on_length(self, clock: Clock) -> bool:
        return self._uses_length

    def factor(self, clock: Clock) -> float:
        return self._formula(clock)

    def settings(self) -> Mapping[str, Any]:
        return {"kind": self._name, **self._settings}


class StepFunction(Formula):
    def __init__(self, function: Callable[[int], float], values: list[str]) -> None:
        super().__init__("function", lambda clock: float(function(clock.step)), False, values=values)
        self._function = function

    @property
    def function(self) -> Callable[[int], float]:
        """The variables that it reads are saved with the run."""
        return self._function


def some_values(function: Callable[[int], float]) -> list[str]:
    values = []
    try:
        for step in (0, 1, 3, 10, 30, 100, 1000, 10_000, 100_000):
            values.append(f"{float(function(step)):.6g}")
    except Exception:  # it need not be defined past the run's end
        pass
    return values


def as_schedules(schedule: Any) -> list[Schedule]:
    """The `schedule=` argument, as a list."""
    if schedule is None:
        return []
    if isinstance(schedule, (list, tuple)):
        return [each for item in schedule for each in as_schedules(item)]
    if isinstance(schedule, Schedule):
        return [schedule]
    if hasattr(schedule, "step"):
        raise SettingError(
            f"Treadle cannot tell whether this {type(schedule).__name__} counts steps or epochs, and a wrong guess "
            "would be silent. Wrap it in treadle.schedules.per_step(...) or treadle.schedules.per_epoch(...)."
        )
    if callable(schedule) and (values := some_values(schedule)):
        return [StepFunction(schedule, values)]
    raise SettingError(
        f"schedule={schedule!r} is no schedule. Pass one such as treadle.schedules.cosine(), a list of them, "
        "a function from the step to a factor on the rate, or a torch scheduler within per_step or per_epoch."
    )
