"""The per-step log: each step's own values, joined with what `trainer.log` has added to it on every process."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from treadle._logging.run_logger import RunLogger
from treadle._scoring.accumulator import flatten_score
from treadle._step.batch_losses import TensorReader
from treadle.errors import SettingError

LoggedValues = dict[int, list[tuple[str, Any, float]]]
"""By step, the (name, value, weight) of each call of `trainer.log`."""


class StepLog:
    """Writes a step's line once nothing more can be logged for it, which is when the step is closed."""

    def __init__(self, logger: RunLogger) -> None:
        self.open_step: int | None = None
        """The step that `log` adds to."""
        self._logger = logger
        self._logged: LoggedValues = {}
        self._unwritten: list[tuple[int, Mapping[str, float]]] = []

    def log(self, name: str, value: Any, weight: float) -> None:
        """Add a number or a vector to the open step. A tensor stays on its device for now."""
        if not isinstance(name, str) or not name:
            raise SettingError(f"trainer.log takes a name and a value, as in trainer.log('kl', kl), not {name!r}.")
        try:
            numbers = value.detach().clone() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            numbers = None
        if numbers is None or numbers.squeeze().ndim > 1 or numbers.is_complex():
            raise SettingError(
                f"trainer.log({name!r}, ...) takes a number or a vector, not this {type(value).__name__}. For text "
                "there is trainer.print, and for images trainer.add_picture."
            )
        if self.open_step is not None and weight:
            self._logged.setdefault(self.open_step, []).append((name, numbers.squeeze(), weight))

    def add_step(self, step: int, values: Mapping[str, float]) -> None:
        """Queue a step's own values, such as its loss."""
        self._unwritten.append((step, values))

    @property
    def has_closed_steps(self) -> bool:
        return bool(self._unwritten) and self._unwritten[0][0] != self.open_step

    def tensors(self) -> Iterator[Tensor]:
        """Yield the values that were logged and have not been taken."""
        for calls in self._logged.values():
            yield from (value for _, value, _ in calls)

    def take_logged(self, read: TensorReader = Tensor.tolist, last_step: float = math.inf) -> LoggedValues:
        """Return what this process has logged for the closed steps up to `last_step`, as Python numbers.

        By default this waits for the device.
        """
        closed_steps = [step for step in self._logged if step != self.open_step and step <= last_step]
        return {
            step: [(name, read(value), weight) for name, value, weight in self._logged.pop(step)]
            for step in closed_steps
        }

    def write_closed(self, logged_by_rank: Sequence[LoggedValues]) -> None:
        """Write the line of each closed step that is queued. `logged_by_rank` is each process's `take_logged`."""
        closed = {step: values for step, values in self._unwritten if step != self.open_step}
        self._unwritten = [(step, values) for step, values in self._unwritten if step == self.open_step]
        if any(logged_by_rank):
            for step, values in closed.items():
                calls = [call for logged in logged_by_rank for call in logged.get(step, ())]
                closed[step] = _with_logged(values, calls)
        self._logger.write_steps(closed)


def _with_logged(values: Mapping[str, float], calls: Sequence[tuple[str, Any, float]]) -> dict[str, float]:
    """Add the weighted mean of each logged name. One that the step has already gets the prefix `logs/`."""
    samples_by_name: dict[str, list[tuple[float, float]]] = {}
    for name, value, weight in calls:
        for flat_name, number in flatten_score(name, value).items():
            if math.isfinite(number):
                samples_by_name.setdefault(flat_name, []).append((float(number), weight))
    joined = dict(values)
    for name in sorted(samples_by_name):
        key = f"logs/{name}" if name == "step" or name in values else name
        joined[key] = _weighted_mean(samples_by_name[name])
    return joined


def _weighted_mean(samples: Sequence[tuple[float, float]]) -> float:
    """It is exact until its last rounding, so neither the samples' order nor repeats by ranks change a bit."""
    if len(samples) == 1:
        return samples[0][0]
    total = sum(Fraction(number) * Fraction(weight) for number, weight in samples)
    return float(total / sum(Fraction(weight) for _, weight in samples))
