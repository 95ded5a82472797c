"""The schedules that are formulas of the step: warmup, milestones, cosine, polynomial, one-cycle and WSD."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

from treadle.schedules._schedule import Clock, Formula, Schedule, argument_error

_T = TypeVar("_T")

_DEFAULT_DECAY_SHARE = 0.2
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda fraction: 1 - fraction,
    "sqrt": lambda fraction: 1 - math.sqrt(fraction),
    "cosine": lambda fraction: _cosine_between(1.0, 0.0, fraction),
}
"""Each shape of a cool-down, as a function from the fraction that is done to a factor from 1 to 0."""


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
            return _warmup_factor(clock.data_step, clock.steps_in(epochs))
        if share:
            return _warmup_factor(clock.elapsed, share * clock.total)
        return _warmup_factor(clock.step, length)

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
        step = min(clock.elapsed, last_step)
        if step <= peak_step:
            return _cosine_between(start, 1.0, step / peak_step) if peak_step else 1.0
        return _cosine_between(1.0, floor, (step - peak_step) / (last_step - peak_step))

    return Formula("one_cycle", formula, settings, depends_on_length=True)


def warmup_stable_decay(
    *,
    warmup_steps: int = 0,
    decay_steps: int | None = None,
    decay_share: float | None = None,
    floor: float = 0.0,
    shape: Literal["linear", "sqrt", "cosine"] = "linear",
) -> Schedule:
    """Warm the learning rate up, hold it, and cool it down at the end of the run (WSD, or the trapezoid schedule).

    Until the cool-down the learning rate does not depend on the run's length. So a branch from any checkpoint of the
    stable phase can cool down by itself, while the parent goes on.

    Args:
        warmup_steps: The length of the linear warmup.
        decay_steps: The length of the cool-down, which ends where the run does. With 0 there is none.
        decay_share: In place of `decay_steps`, its length as a fraction of the whole run. The default is 0.2.
        floor: The factor on the learning rate that the cool-down falls to, from 0 to 1.
        shape: How it falls: `"linear"`, `"sqrt"` (one minus the square root) or `"cosine"`.
    """
    if decay_steps is None and decay_share is None:
        decay_share = _DEFAULT_DECAY_SHARE
    unit, decay = _exactly_one("warmup_stable_decay", decay_steps=decay_steps, decay_share=decay_share)
    settings = {"warmup_steps": warmup_steps, unit: decay, "floor": floor, "shape": shape}
    if not (warmup_steps >= 0 and decay >= 0 and (decay_share or 0) <= 1 and 0 <= floor <= 1 and shape in _DECAYS):
        requirement = f"steps from 0, a share and a floor from 0 to 1, and a shape among {', '.join(_DECAYS)}"
        raise argument_error("warmup_stable_decay", requirement, settings)

    def formula(clock: Clock) -> float:
        warmup_factor = _warmup_factor(clock.step, warmup_steps)
        if not decay:
            return warmup_factor
        length = decay * clock.total if decay_share else min(decay, clock.total)
        steps_into_decay = min(clock.elapsed, clock.total - 1) - (clock.total - length)
        if steps_into_decay <= 0:
            return warmup_factor
        return warmup_factor * (floor + (1 - floor) * _DECAYS[shape](steps_into_decay / length))

    return Formula("warmup_stable_decay", formula, settings, depends_on_length=bool(decay))


def _warmup_factor(step: int, warmup_steps: float) -> float:
    return min((step + 1) / warmup_steps, 1.0) if warmup_steps else 1.0


def _cosine_between(start: float, end: float, fraction: float) -> float:
    """Return the value at `fraction` of the way from `start` to `end`, along half a cosine."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def _exactly_one(schedule_name: str, **arguments: _T | None) -> tuple[str, _T]:
    """Return the name and the value of the only argument that is not None, or raise `SettingError`."""
    passed = {name: value for name, value in arguments.items() if value is not None}
    if len(passed) != 1:
        raise argument_error(schedule_name, f"exactly one of {', '.join(arguments)}", passed)
    return passed.popitem()
