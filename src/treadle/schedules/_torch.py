"""Torch's own schedulers, on a clock that the user names."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from treadle.callbacks import Loop
from treadle.errors import SettingError
from treadle.schedules._schedule import Clock, Schedule, some_values


def per_step(scheduler: Any, *, check_length: bool = True) -> Schedule:
    """A torch scheduler, or a function from the optimizer to one, stepped after every update.

    One whose length is the run's number of epochs is refused, unless `check_length` is false.
    """
    return TorchSchedule(scheduler, "step", None, check_length)


def per_epoch(scheduler: Any, *, monitor: str | None = None, check_length: bool = True) -> Schedule:
    """A torch scheduler, or a function from the optimizer to one, stepped after every epoch.

    `ReduceLROnPlateau` is given `monitor`, by default the Trainer's, whenever that is measured.
    A scheduler whose length is the run's number of steps is refused, unless `check_length` is false.
    """
    return TorchSchedule(scheduler, "epoch", monitor, check_length)


class TorchSchedule(Schedule):
    can_stretch = False

    def __init__(self, scheduler: Any, clock: str, monitor: str | None, check_length: bool) -> None:
        self._checks_length = check_length
        self.scheduler, self._clock, self._monitor = scheduler, clock, monitor
        self._settings: dict[str, Any] = {}
        self._ticks = 0
        self._is_held = False

    def attach(self, optimizers: Sequence[Optimizer], monitor: str) -> None:
        if callable(self.scheduler):
            self.scheduler = self.scheduler(optimizers[0])
        if getattr(self.scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise SettingError(
                "The scheduler belongs to another optimizer than the Trainer's. Where the optimizer is a function, "
                "pass one here too: per_step(lambda optimizer: ...)."
            )
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            self._monitor = None
        elif self._clock == "step":
            raise SettingError("ReduceLROnPlateau needs a measured value, so wrap it in per_epoch, not per_step.")
        else:
            self._monitor = self._monitor or monitor
        self._settings = {"kind": f"per_{self._clock}", "monitor": self._monitor, **_arguments(self.scheduler)}

    def depends_on_length(self, clock: Clock) -> bool:
        """Whether the scheduler was told to end just where the run does."""
        return self._ends_with_the_run(clock, self._clock)

    def factor(self, clock: Clock) -> float:
        if clock.step == 0 and self._checks_length:
            self._check_clock(clock)
        self._is_held = self.depends_on_length(clock) and clock.step >= clock.total  # it would fail, or climb again
        return 1.0

    def watches(self) -> Sequence[str]:
        return [self._monitor] if self._monitor else []

    def settings(self) -> Mapping[str, Any]:
        return self._settings

    def on_start(self, trainer: Loop) -> None:
        """Catch up, when a resume has swapped this scheduler for the saved one."""
        if self._monitor:
            self._check_direction(trainer, self._monitor)
            for row in [row for row in trainer.history if self._monitor in row and row["step"]][self._ticks :]:
                self._tick(row[self._monitor])
        else:
            self.on_step(trainer)

    def on_step(self, trainer: Loop) -> None:
        while not self._monitor and self._ticks < getattr(trainer, self._clock):
            self._tick()

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self._monitor and self._monitor in scores:
            self._tick(scores[self._monitor])

    def _ends_with_the_run(self, clock: Clock, unit: str) -> bool:
        length = clock.total_epochs if unit == "epoch" else clock.total_steps
        return any(getattr(self.scheduler, name, -1) == length for name in ("T_max", "total_steps", "total_iters"))

    def _check_clock(self, clock: Clock) -> None:
        other = "step" if self._clock == "epoch" else "epoch"
        is_warmup = self._clock == "step" and hasattr(self.scheduler, "total_iters")
        if not is_warmup and self._ends_with_the_run(clock, other) and not self.depends_on_length(clock):
            name = type(self.scheduler).__name__
            raise SettingError(
                f"{name} is as long as the run in {other}s, but is in per_{self._clock}. Use per_{other}, or if that "
                f"length is meant, per_{self._clock}(scheduler, check_length=False)."
            )

    def _check_direction(self, trainer: Loop, monitor: str) -> None:
        try:
            mode = "max" if trainer.higher_is_better(monitor) else "min"
        except SettingError:
            return
        if mode != self.scheduler.mode:
            raise SettingError(
                f"ReduceLROnPlateau has mode={self.scheduler.mode!r}, but {monitor} needs {mode!r}. "
                "Name the value that it should follow: per_epoch(scheduler, monitor=...)."
            )

    def _tick(self, *value: float) -> None:
        self.scheduler.optimizer._opt_called = True  # or torch warns of a catch-up, and of a skipped first update
        if not self._is_held:
            self.scheduler.step(*value)
        self._ticks += 1

    def state_dict(self) -> dict[str, Any]:
        return {"ticks": self._ticks, "scheduler": _without_functions(self.scheduler.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ticks = state["ticks"]
        self.scheduler.load_state_dict(state["scheduler"])


def _without_functions(state: Any) -> Any:
    """Some schedulers keep a function in their state. The live one has it already."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not callable(value)}
    return [_without_functions(value) for value in state] if type(state) is list else state


def _arguments(scheduler: Any) -> dict[str, Any]:
    """What tells one new scheduler from another. A function is known by a few of its values."""
    moving = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "base_lrs", "lr_lambdas")
    state = _without_functions(scheduler.state_dict())
    found = {key: value for key, value in state.items() if not key.startswith("_") and key not in moving}
    found |= {key[1:]: state[key] for key in ("_milestones", "_schedule_phases") if key in state}
    if inner := getattr(scheduler, "_schedulers", None):
        found["schedulers"] = [_arguments(each) for each in inner]
    if functions := getattr(scheduler, "lr_lambdas", None):
        found["values"] = [some_values(function) for function in functions]
    return {"scheduler": type(scheduler).__name__, **found}
