"""A Trainer's learning rate schedules, and which of its optimizers each one applies to."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

from treadle._step.optimizers import Optimizers
from treadle.errors import SettingError, did_you_mean
from treadle.schedules._schedule import Clock, Schedule, as_schedules
from treadle.schedules._torch import TorchSchedule

_OneSchedule = Schedule | Callable[[int], float]
_Schedules = _OneSchedule | Sequence[_OneSchedule]
ScheduleArgument = _Schedules | Mapping[str, _Schedules] | Mapping[int, _Schedules]
"""Schedules, or functions from the step to a factor on the learning rate; or a dict of those by optimizer."""


class ScheduleList:
    """Turns the Trainer's `schedule=` into a factor on each optimizer's learning rates.

    Args:
        argument: The schedules of all the optimizers. Or a dict of them, by an optimizer's name or index.
        optimizers: The Trainer's.
        monitor: The value that a `ReduceLROnPlateau` follows by default.
    """

    def __init__(self, argument: ScheduleArgument | None, optimizers: Optimizers, monitor: str) -> None:
        keys = _optimizer_keys(optimizers)
        self._is_by_optimizer = isinstance(argument, Mapping)
        if isinstance(argument, Mapping):
            _check_keys(list(argument), keys)
            by_key: dict[Hashable, object] = dict(argument.items())
            self._by_optimizer = [as_schedules(by_key.get(key)) for key in keys]
            # An object that serves two optimizers still gets each hook once.
            distinct = {id(schedule): schedule for schedules in self._by_optimizer for schedule in schedules}
            self.all = list(distinct.values())
        else:
            self.all = as_schedules(argument)
            self._by_optimizer = [self.all for _ in keys]
        self._keys = keys
        self.unit_factors: Sequence[float] = [1] * len(keys)
        """What `lr_factors` gives without any schedule."""

        for schedule in self.all:
            if isinstance(schedule, TorchSchedule):
                targets = [optimizers.all[index] for index in self._optimizer_indices(schedule)]
                if self._is_by_optimizer and len(targets) > 1:
                    raise SettingError("A torch scheduler serves one optimizer. Give each optimizer its own.")
                schedule.attach(targets, monitor)

    def start_at(self, clock: Clock) -> None:
        """Tell the torch schedulers where a session starts, before they catch up in `on_start`."""
        for schedule in self.all:
            if isinstance(schedule, TorchSchedule):
                schedule.start_at(clock)

    def lr_factors(self, clock: Clock) -> list[float]:
        """Return the factor on each optimizer's learning rates in the next step."""
        return [math.prod([schedule.factor(clock) for schedule in schedules]) for schedules in self._by_optimizer]

    def settings(self) -> list[dict[str, object]]:
        """Return the settings of each schedule, which a resume compares."""
        all_settings = []
        for schedule in self.all:
            settings: dict[str, object] = dict(schedule.settings())
            if self._is_by_optimizer:
                settings["optimizers"] = [self._keys[index] for index in self._optimizer_indices(schedule)]
            all_settings.append(settings)
        return all_settings

    def _optimizer_indices(self, schedule: Schedule) -> list[int]:
        return [index for index, schedules in enumerate(self._by_optimizer) if schedule in schedules]


def _optimizer_keys(optimizers: Optimizers) -> list[Hashable]:
    """Return each optimizer's name, or its index if they were not given as a dict."""
    if isinstance(optimizers.as_passed, Mapping):
        return list(optimizers.as_passed)
    return list(range(len(optimizers.all)))


def _check_keys(schedule_keys: Sequence[object], optimizer_keys: Sequence[Hashable]) -> None:
    for key in schedule_keys:
        if key not in optimizer_keys:
            suggestion = did_you_mean(str(key), [str(known) for known in optimizer_keys])
            raise SettingError(
                f"schedule= is a dict by optimizer, and there is no optimizer {key!r}.{suggestion} "
                f"The optimizers are {', '.join(map(repr, optimizer_keys))}."
            )
