"""The base classes of learning rate schedules, and the `Clock` that tells them how far the run is.

A checkpoint stores each schedule under its class's name, so those names must not change.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from treadle.callbacks import Callback
from treadle.errors import SettingError

_SAMPLED_STEPS = (0, 1, 3, 10, 30, 100, 1000, 10_000, 100_000)


class Clock(NamedTuple):
    """The progress and the length of a run."""

    step: int
    """The number of steps that are done."""
    epoch: int
    """The number of epochs that are done."""
    total_steps: int | None
    total_epochs: int | None
    count_steps: Callable[[float], float | None]
    """Counts the steps in the first so many epochs, which may differ in length. None if the data has no length."""
    step_offset: int = 0
    """How far `step` is ahead of `data_step`. It is 0 unless the run is a branch with other data or batches."""
    is_total_in_epochs: bool = False
    """Whether `total_steps` was counted from a number of epochs, and so is on the scale of `data_step`."""

    @property
    def data_step(self) -> int:
        """The step that the run would be at had it always had its present data, which `steps_in` counts by."""
        return self.step - self.step_offset

    @property
    def elapsed(self) -> int:
        """The steps that are done, on the scale of `total`. So a branch with larger batches stays on its curve."""
        return self.data_step if self.is_total_in_epochs else self.step

    def steps_in(self, epochs: float) -> float:
        """Return the number of steps in the first `epochs` epochs. Raise `SettingError` if that is not known."""
        steps = self.count_steps(epochs)
        if steps is None:
            raise SettingError("This schedule counts in epochs, but the data has no length. Count in steps.")
        return steps

    @property
    def step_if_epochs_were_equal(self) -> float:
        """The step that the run would be at if every epoch were as long as the first."""
        first_epoch_length = self.steps_in(1)
        epoch_start = self.steps_in(self.epoch)
        epoch_length = self.steps_in(self.epoch + 1) - epoch_start
        return self.epoch * first_epoch_length + (self.data_step - epoch_start) * first_epoch_length / epoch_length

    @property
    def total(self) -> int:
        """The run's number of steps. It raises `SettingError` if that is not known."""
        if self.total_steps is None:
            raise SettingError("This schedule needs the run's length, but the data has none. Use fit(steps=...).")
        return self.total_steps

    @property
    def share(self) -> float:
        """The fraction of the run that is done, from 0 to just under 1. Past the end it stays at the last step's."""
        return min(self.elapsed, self.total - 1) / self.total


class Schedule(Callback):
    """Gives a factor on the learning rate for each step. It is a callback, so it has hooks and saved state."""

    can_stretch = True
    """Whether it can adapt to a new length of the run."""

    def depends_on_length(self, clock: Clock) -> bool:
        """Return whether it would be another schedule in a longer run."""
        return False

    def factor(self, clock: Clock) -> float:
        """Return what the learning rates are multiplied by in the next step."""
        return 1.0


class Formula(Schedule):
    """A schedule without state: its factor is a function of the clock. A resume compares its name and settings."""

    def __init__(
        self, name: str, formula: Callable[[Clock], float], settings: Mapping[str, object], *, depends_on_length: bool
    ) -> None:
        self._name = name
        self._formula = formula
        self._settings = settings
        self._depends_on_length = depends_on_length

    def depends_on_length(self, clock: Clock) -> bool:
        return self._depends_on_length

    def factor(self, clock: Clock) -> float:
        return self._formula(clock)

    def settings(self) -> Mapping[str, Any]:
        return {"kind": self._name, **self._settings}


class StepFunction(Formula):
    """The user's function from the step to a factor, as in `LambdaLR`. A resume compares its `sampled_values`."""

    def __init__(self, function: Callable[[int], float], sampled_values: list[str]) -> None:
        def formula(clock: Clock) -> float:
            return float(function(clock.step))

        super().__init__("function", formula, {"values": sampled_values}, depends_on_length=False)
        self._function = function

    @property
    def function(self) -> Callable[[int], float]:
        """The user's function. The variables that it reads are saved with the run."""
        return self._function


def sample_values(function: Callable[[int], float]) -> list[str]:
    """Return the function's values at a few fixed steps, by which a resume recognises it."""
    values = []
    with suppress(Exception):  # it need not be defined past the run's end
        for step in _SAMPLED_STEPS:
            values.append(f"{float(function(step)):.6g}")
    return values


def as_schedules(schedule: object) -> list[Schedule]:
    """Return the Trainer's `schedule=` argument as a flat list of schedules."""
    if schedule is None:
        return []
    if isinstance(schedule, (list, tuple)):
        schedules = []
        for item in schedule:
            schedules += as_schedules(item)
        return schedules
    if isinstance(schedule, Schedule):
        return [schedule]
    if hasattr(schedule, "step"):
        raise SettingError(
            f"Treadle cannot tell whether this {type(schedule).__name__} counts steps or epochs, and a wrong guess "
            "would be silent. Wrap it in treadle.schedules.per_step(...) or treadle.schedules.per_epoch(...)."
        )
    if callable(schedule) and (values := sample_values(schedule)):
        return [StepFunction(schedule, values)]
    raise SettingError(
        f"schedule={schedule!r} is no schedule. Pass one such as treadle.schedules.cosine(), a list of them, "
        "a function from the step to a factor on the learning rate, or a torch scheduler within per_step or per_epoch."
    )


def argument_error(schedule_name: str, requirement: str, arguments: Mapping[str, object]) -> SettingError:
    """Return the error for a built-in schedule whose arguments do not meet `requirement`."""
    listed = ", ".join(f"{name}={value}" for name, value in arguments.items()) or "none"
    return SettingError(f"{schedule_name} needs {requirement}, and was given {listed}.")
