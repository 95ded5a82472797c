"""Wrappers for torch's learning rate schedulers (`torch.optim.lr_scheduler`), stepped per step or per epoch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from treadle._configs.partials import build_scheduler
from treadle.callbacks import Loop
from treadle.errors import SettingError
from treadle.schedules._schedule import Clock, Schedule, sample_values

_Unit = Literal["step", "epoch"]

_LENGTH_ATTRIBUTES = ("T_max", "total_steps", "total_iters")
_NOT_SETTINGS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "base_lrs", "lr_lambdas")
"""The public keys of a scheduler's state that a resume does not compare."""
_PRIVATE_SETTINGS = ("_milestones", "_schedule_phases")
"""The private keys that it does compare."""


def per_step(scheduler: Any, *, check_length: bool = True) -> Schedule:
    """Step a torch learning rate scheduler after every update.

    Args:
        scheduler: A torch scheduler, or a function from the optimizer to one.
        check_length: Whether to refuse a scheduler whose length, such as `T_max`, is the run's number of epochs.
            Such a scheduler probably belongs in `per_epoch`.
    """
    return TorchSchedule(scheduler, "step", monitor=None, check_length=check_length)


def per_epoch(scheduler: Any, *, monitor: str | None = None, check_length: bool = True) -> Schedule:
    """Step a torch learning rate scheduler after every epoch.

    Args:
        scheduler: A torch scheduler, or a function from the optimizer to one.
        monitor: For `ReduceLROnPlateau`, the value that it is stepped with whenever that is measured. By default it is
            the Trainer's `monitor`.
        check_length: Whether to refuse a scheduler whose length, such as `T_max`, is the run's number of steps.
            Such a scheduler probably belongs in `per_step`.
    """
    return TorchSchedule(scheduler, "epoch", monitor=monitor, check_length=check_length)


class TorchSchedule(Schedule):
    """Steps a torch scheduler. That sets the optimizer's learning rates itself, so the factor is always 1."""

    can_stretch = False

    def __init__(self, scheduler: Any, unit: _Unit, *, monitor: str | None, check_length: bool) -> None:
        self.scheduler = scheduler
        self._unit = unit
        self._monitor = monitor
        """After `attach`, it is set for `ReduceLROnPlateau` only."""
        self._check_length = check_length
        self._settings: dict[str, Any] = {}
        self._num_scheduler_steps = 0
        self._is_past_end = False
        self._step_offset = 0
        self._skips_history = False

    def attach(self, optimizers: Sequence[Optimizer], monitor: str) -> None:
        """Build the scheduler if it was given as a function, and validate it. `monitor` is the Trainer's."""
        if callable(self.scheduler):
            self.scheduler = build_scheduler(self.scheduler, optimizers[0])
        if getattr(self.scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise SettingError(
                "The scheduler belongs to another optimizer than the Trainer's. Where the optimizer is a function, "
                "pass one here too: per_step(lambda optimizer: ...)."
            )
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            self._monitor = None
        elif self._unit == "step":
            raise SettingError("ReduceLROnPlateau needs a measured value, so wrap it in per_epoch, not per_step.")
        else:
            self._monitor = self._monitor or monitor
        self._settings = {"kind": f"per_{self._unit}", "monitor": self._monitor, **_describe(self.scheduler)}

    def start_at(self, clock: Clock) -> None:
        """In a branch with other batches, one of `epochs * len(loader)` steps counts as if it had always had them."""
        counts_data_steps = self._unit == "step" and self.depends_on_length(clock)
        self._step_offset = clock.step - clock.elapsed if counts_data_steps else 0

    def depends_on_length(self, clock: Clock) -> bool:
        """Return whether the scheduler was told to end just where the run does."""
        return self._is_as_long_as_the_run(clock, self._unit)

    def factor(self, clock: Clock) -> float:
        if clock.step == 0 and self._check_length:
            self._check_unit(clock)
        self._is_past_end = self.depends_on_length(clock) and clock.elapsed >= clock.total
        return 1.0

    def watches(self) -> Sequence[str]:
        return [self._monitor] if self._monitor else []

    def settings(self) -> Mapping[str, Any]:
        return self._settings

    def on_start(self, trainer: Loop) -> None:
        """Catch up with the run, when a resume has swapped this scheduler for the saved one."""
        if not self._monitor:
            self.on_step(trainer)
            return
        self._check_mode(trainer, self._monitor)
        values = [row[self._monitor] for row in trainer.history if self._monitor in row and row["step"]]
        if self._skips_history:
            self._skips_history = False
            self._num_scheduler_steps = len(values)
        for value in values[self._num_scheduler_steps :]:
            self._step_scheduler(value)

    def on_step(self, trainer: Loop) -> None:
        if self._monitor:
            return
        num_done = trainer.step - self._step_offset if self._unit == "step" else trainer.epoch
        while self._num_scheduler_steps < num_done:
            self._step_scheduler()

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if self._monitor and self._monitor in scores:
            self._step_scheduler(scores[self._monitor])

    def state_dict(self) -> dict[str, Any]:
        return {"ticks": self._num_scheduler_steps, "scheduler": _without_functions(self.scheduler.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._num_scheduler_steps = state["ticks"]
        self.scheduler.load_state_dict(state["scheduler"])

    def _forget_scores(self) -> None:
        """Have `ReduceLROnPlateau` count from the next validation. The engine calls this in a branch."""
        if self._monitor:
            self.scheduler._reset()
            self._skips_history = True

    def _step_scheduler(self, *monitored_value: float) -> None:
        self.scheduler.optimizer._opt_called = True  # or torch warns of a catch-up, and of a skipped first update
        if not self._is_past_end:  # there it would fail, or climb again
            self.scheduler.step(*monitored_value)
        self._num_scheduler_steps += 1

    def _is_as_long_as_the_run(self, clock: Clock, unit: _Unit) -> bool:
        run_length = clock.total_epochs if unit == "epoch" else clock.total_steps
        return any(getattr(self.scheduler, name, -1) == run_length for name in _LENGTH_ATTRIBUTES)

    def _check_unit(self, clock: Clock) -> None:
        """Raise `SettingError` if the scheduler's length fits the run in the other unit, and not in its own."""
        other_unit: _Unit = "step" if self._unit == "epoch" else "epoch"
        is_warmup = self._unit == "step" and hasattr(self.scheduler, "total_iters")
        if not is_warmup and self._is_as_long_as_the_run(clock, other_unit) and not self.depends_on_length(clock):
            name = type(self.scheduler).__name__
            raise SettingError(
                f"{name} is as long as the run in {other_unit}s, but is in per_{self._unit}. Use per_{other_unit}, "
                f"or if that length is meant, per_{self._unit}(scheduler, check_length=False)."
            )

    def _check_mode(self, trainer: Loop, monitor: str) -> None:
        """Raise `SettingError` if `ReduceLROnPlateau` would push the monitored value the wrong way."""
        try:
            mode = "max" if trainer.higher_is_better(monitor) else "min"
        except SettingError:  # the direction is not known
            return
        if mode != self.scheduler.mode:
            raise SettingError(
                f"ReduceLROnPlateau has mode={self.scheduler.mode!r}, but {monitor} needs {mode!r}. "
                "Name the value that it should follow: per_epoch(scheduler, monitor=...)."
            )


def _without_functions(state: Any) -> Any:
    """Drop the functions that some schedulers keep in their state. The live scheduler has them already."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not callable(value)}
    if type(state) is list:
        return [_without_functions(value) for value in state]
    return state


def _describe(scheduler: Any) -> dict[str, Any]:
    """Return the settings that tell one new scheduler from another. A function is known by a few of its values."""
    state = _without_functions(scheduler.state_dict())
    settings: dict[str, Any] = {"scheduler": type(scheduler).__name__}
    for key, value in state.items():
        if not key.startswith("_") and key not in _NOT_SETTINGS:
            settings[key] = value
    for key in _PRIVATE_SETTINGS:
        if key in state:
            settings[key.removeprefix("_")] = state[key]
    if inner_schedulers := getattr(scheduler, "_schedulers", None):
        settings["schedulers"] = [_describe(inner) for inner in inner_schedulers]
    if functions := getattr(scheduler, "lr_lambdas", None):
        settings["values"] = [sample_values(function) for function in functions]
    return settings
