"""The books of the training pass. A step's figures stay on the device until they are settled, a few steps at a time."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from treadle import _nest
from treadle._data.batch import MicroBatch
from treadle._distributed.world import World
from treadle._logging.run_logger import RunLogger
from treadle._scoring.accumulator import BatchLosses, MetricAccumulator, RunningMeans, plain
from treadle._scoring.hardest_samples import HardestSamples
from treadle._step.objective import ForwardOutput
from treadle.errors import NonFiniteError

_SETTLE_EVERY, _SLOW = 20, 0.05
_SMALLEST_SCALE = 2.0**-8


class _Step(NamedTuple):
    step: int
    indices: Sequence[Any]
    entries: list[BatchLosses]
    step_values: dict[str, Any]


class TrainMetrics:
    def __init__(
        self,
        accumulator: MetricAccumulator,
        world: World,
        logger: RunLogger,
        name_samples: Callable[[Sequence[Any]], str],
        *,
        on_cpu: bool,
    ) -> None:
        self.latest: dict[str, float] = {}
        """The values of the last step that was settled."""
        self.hardest, self.metrics = HardestSamples(), accumulator.metrics
        self._accumulator, self._world, self._logger, self._name_samples = accumulator, world, logger, name_samples
        self._can_look, self._settled_at = on_cpu and world.size == 1, 0.0
        self._entries: list[BatchLosses] = []
        self._pending: list[_Step] = []

    def record(self, part: MicroBatch, outcome: ForwardOutput) -> None:
        self._entries.append(self._accumulator.take(part, outcome))

    def end_step(self, step: int, indices: Sequence[Any], step_values: dict[str, Any]) -> None:
        self._pending.append(_Step(step, indices, self._entries, step_values))
        self._entries = []
        if step % _SETTLE_EVERY == 0 or (self._can_look and self._is_urgent(self._pending[-1])):
            self.settle()

    def _is_urgent(self, step: _Step) -> bool:
        """Where looking means no wait, a step that is not finite is met at once, and a slow one is shown at once."""
        values = [
            step.step_values.get("grad_norm", 0),
            *(value for own in step.entries for value, _ in own.terms.values()),
        ]
        return not math.isfinite(sum(map(float, values))) or time.monotonic() - self._settled_at > _SLOW

    def settle(self) -> None:
        """Bring the pending steps to the host, check them, add them up and log them. Every rank must call this."""
        pending, self._pending, self._settled_at = self._pending, [], time.monotonic()
        if not pending:
            return
        by_rank = self._world.gather([[entry.on_host() for entry in step.entries] for step in pending])
        for step, shares in zip(pending, zip(*by_rank, strict=True), strict=True):
            entries = [entry for share in shares for entry in share]
            step_values = {name: plain(value) for name, value in step.step_values.items()}
            self._check(step, entries, step_values)
            self._accumulator.means.add(entries)
            for entry in entries:
                self.hardest.add(step.indices, entry)
            means = RunningMeans(entries)
            values = means.values(["step", *step_values]) | step_values
            self.latest = {name: value for name, value in values.items() if math.isfinite(value)}
            self._logger.step(step.step, means.samples, self.latest)
            if step_values.get("skipped"):
                self._logger.note(f"Step {step.step} overflowed in fp16 and was skipped; the loss scale is halved.")

    def end_row(self) -> dict[str, Any]:
        """The scores since the last row of the history."""
        self.settle()
        accumulator = self._accumulator
        if self._world.size > 1:
            states = self._gathered_metrics()
            accumulator.reset_metrics()
            for state in states:
                accumulator.merge_metrics(state)
        scores = accumulator.scores()
        accumulator.means = RunningMeans()
        accumulator.reset_metrics()
        return scores

    def state_dict(self) -> dict[str, Any]:
        # Each rank's metrics are kept apart: merging them here would make their sums depend on when we save.
        metrics = [self._accumulator.storable(states) for states in self._gathered_metrics()]
        state = {"means": dict(vars(self._accumulator.means)), "latest": self.latest, "metrics": metrics}
        return state | {"hardest": self.hardest.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        means, saved = self._accumulator.means, state["means"]
        means.samples, means.terms, means.logs = saved["samples"], saved["terms"], saved["logs"]
        self.latest = state["latest"]
        self.hardest.load_state_dict(state["hardest"])
        for metrics in state["metrics"][self._world.rank :: self._world.size]:
            self._accumulator.merge_metrics(metrics)

    def _gathered_metrics(self) -> list[dict[str, Any]]:
        states = self._accumulator.metric_states()
        return [states] if self._world.size == 1 else self._world.gather(_nest.map_tensors(Tensor.cpu, states))

    def _check(self, step: _Step, entries: list[BatchLosses], step_values: Mapping[str, float]) -> None:
        problems = [
            f"the loss{f' term {name!r}' if name else ''} is {value}"
            for entry in entries
            for name, (value, weight) in entry.terms.items()
            if weight and not math.isfinite(value)
        ]
        is_overflow = step_values.get("skipped") and step_values["loss_scale"] > _SMALLEST_SCALE
        if not math.isfinite(step_values.get("grad_norm", 0)) and not is_overflow:
            problems.append("the gradient is not finite")
        if problems:
            samples = f" Its samples: {self._name_samples(step.indices)}." if len(step.indices) else ""
            error = NonFiniteError(
                f"At step {step.step} {problems[0]}.{samples} Nothing from this step on was saved. "
                "Mend the data or lower the rate, and the run resumes from its last checkpoint."
            )
            error.step = step.step
            raise error
