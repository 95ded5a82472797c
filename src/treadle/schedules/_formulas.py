"""The learning rate schedules that are formulas of the step: warmup, milestones, cosine, polynomial and one-cycle."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from treadle.schedules._schedule import Clock, Formula, Schedule, argument_error

_T = TypeVar("_T")


def warmup(*, steps: int | None = None, epochs: float | None = None, share: float | None = None) -> Schedule:
    """Raise the learning rate linearly to its full value. Give exactly one of the arguments.

    Args:
        steps: The length of the warmup, in steps.
        epochs: The length in epochs, which may be fractional.
        share: The length as a fraction of the whole run, from 0 to 1.
    """
    unit, length = _exactly_one("warmup", steps=steps, epochs=epochs, share=share)
    settings = {unit: length}
    if not (length >= 0 and (share or 0) <= 1):
        raise argument_error("warmup", "a length from 0 to the whole run", settings)

    def formula(clock: Clock) -> float:
        if epochs:
            warmup_steps = clock.steps_in(epochs)
        elif share:
            warmup_steps = share * clock.total
        else:
            warmup_steps = length
        return min((clock.step + 1) / warmup_steps, 1.0) if warmup_steps else 1.0

    return Formula("warmup", formula, settings, depends_on_length=bool(share))


def milestones(
    *, epochs: Sequence[int] | None = None, shares: Sequence[float] | None = None, factor: float = 0.1
) -> Schedule:
    """Multiply the learning rate by `factor` at each milestone, as `MultiStepLR` does. Give `epochs` or `shares`.

    Args:
        epochs: The milestones, as numbers of completed epochs.
        shares: The milestones, as fractions of the whole run, from 0 to 1.
        factor: What each milestone multiplies the learning rate by.
    """
    unit, argument = _exactly_one("milestones", epochs=epochs, shares=shares)
    is_list = isinstance(argument, Iterable) and not isinstance(argument, str)
    points = list(argument) if is_list else []
    upper_limit = 1 if unit == "shares" else math.inf
    if not (is_list and all(0 <= point <= upper_limit for point in points) and 0 <= factor < math.inf):
        requirement = "a list of epochs from 0 or of shares from 0 to 1, and a factor from 0"
        raise argument_error("milestones", requirement, {unit: argument, "factor": factor})
    depends_on_length = bool(points) and unit == "shares"

    def formula(clock: Clock) -> float:
        progress = clock.share if depends_on_length else clock.epoch
        return factor ** sum(progress >= point for point in points)

    return Formula("milestones", formula, {unit: points, "factor": factor}, depends_on_length=depends_on_length)


def cosine(*, floor: float = 0.0, restart_epochs: float | None = None, growth: float = 1.0) -> Schedule:
    """Lower the learning rate along half a cosine (cosine annealing), over the whole run or with warm restarts.

    Args:
        floor: The factor on the learning rate that the cosine falls to, from 0 to 1.
        restart_epochs: If given, the cosine falls over this many epochs, and then starts again from the top.
        growth: With restarts, how many times as long each period is as the one before. It is 1 or more.
    """
    settings = {"floor": floor, "restart_epochs": restart_epochs, "growth": growth}
    if not (0 <= floor <= 1 and growth >= 1 and (restart_epochs is None or restart_epochs > 0)):
        raise argument_error("cosine", "a floor from 0 to 1, restart_epochs above 0 and growth of 1 or more", settings)

    def formula(clock: Clock) -> float:
        if restart_epochs is None:
            return _cosine_between(1.0, floor, clock.share)
        position = clock.step_if_epochs_were_equal
        period = restart_epochs * clock.steps_in(1)
        while growth > 1 and position >= period:
            position -= period
            period *= growth
        return _cosine_between(1.0, floor, position % period / period)

    return Formula("cosine", formula, settings, depends_on_length=restart_epochs is None)


def polynomial(power: float = 0.9, *, floor: float = 0.0) -> Schedule:
    """Lower the learning rate as `(1 - fraction of the run) ** power` (polynomial decay).

    Args:
        power: The exponent, above 0. With 1 the decay is linear.
        floor: The factor on the learning rate that it falls to, from 0 to 1.
    """
    settings = {"power": power, "floor": floor}
    if not (power > 0 and 0 <= floor <= 1):
        raise argument_error("polynomial", "a power above 0 and a floor from 0 to 1", settings)

    def formula(clock: Clock) -> float:
        return floor + (1 - floor) * (1 - clock.share) ** power

    return Formula("polynomial", formula, settings, depends_on_length=True)


def one_cycle(*, peak: float = 0.3, start: float = 0.04, floor: float = 4e-6) -> Schedule:
    """Raise the learning rate to its full value, then lower it, each along half a cosine. Momentum is not changed.

    Args:
        peak: The fraction of the run at which the learning rate is at its full value, from 0 to 1.
        start: The factor on the learning rate at the first step, from 0 to 1.
        floor: The factor on the learning rate at the last step, from 0 to 1.
    """
    settings = {"peak": peak, "start": start, "floor": floor}
    if not all(0 <= value <= 1 for value in settings.values()):
        raise argument_error("one_cycle", "values from 0 to 1", settings)

    def formula(clock: Clock) -> float:
        last_step = clock.total - 1
        peak_step = max(peak * clock.total - 1, 0)
        step = min(clock.step, last_step)
        if step <= peak_step:
            return _cosine_between(start, 1.0, step / peak_step) if peak_step else 1.0
        return _cosine_between(1.0, floor, (step - peak_step) / (last_step - peak_step))

    return Formula("one_cycle", formula, settings, depends_on_length=True)


def _cosine_between(start: float, end: float, fraction: float) -> float:
    """Return the value at `fraction` of the way from `start` to `end`, along half a cosine."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _exactly_one(schedule_name: str, **arguments: _T | None) -> tuple[str, _T]:
    """Return the name and the value of the only argument that is not None, or raise `SettingError`."""
    passed = {name: value for name, value in arguments.items() if value is not None}
    if len(passed) != 1:
        raise argument_error(schedule_name, f"exactly one of {', '.join(arguments)}", passed)
    return passed.popitem()
