"""The training losses and metrics: recording each step, checking it for NaN and infinity, and logging it.

Steps are flushed in groups, which is far cheaper than one by one. One process on the CPU checks each step at once.
Reading a value from a GPU means a wait, so there a group is copied to the host in the background, and is flushed when
the next group is full. Several processes do the same on any device, since they must flush at the same steps.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from treadle._data.batch import MicroBatch
from treadle._distributed.world import World
from treadle._logging.run_logger import RunLogger
from treadle._scoring.accumulator import MetricAccumulator, RunningMeans, Scores
from treadle._scoring.hardest_samples import HardestSamples
from treadle._scoring.host_copy import HostCopy
from treadle._scoring.metric_merging import MetricsByRank
from treadle._scoring.step_log import LoggedValues, StepLog
from treadle._step.batch_losses import BatchLosses, TensorReader, to_number
from treadle._step.result import ForwardOutput
from treadle._step.skipping import describe_term
from treadle._step.updater import StepValues
from treadle.errors import NonFiniteError

_STEPS_PER_COPY = 10
_FLUSH_EVERY_STEPS = 50
_FLUSH_AFTER_SECONDS = 0.05
"""With one process on the CPU, the steps are flushed when either of these has passed."""
_MIN_LOSS_SCALE = 2.0**-8
"""In fp16, a gradient that is not finite even at this loss scale is an error, and no longer an overflow."""


class _PendingStep(NamedTuple):
    """A step whose values are still on the device."""

    step: int
    batch_indices: Sequence[Any]
    micro_batch_losses: list[BatchLosses]
    step_values: StepValues


class _CopiedSteps(NamedTuple):
    """Closed steps whose values are on their way to the host."""

    steps: list[_PendingStep]
    copy: HostCopy
    training_seconds: float
    """The logger's, when the last of them was closed."""


class TrainMetrics:
    """Accumulates the training losses and metrics between two rows of the history.

    Args:
        accumulator: Holds the running means and the metrics.
        merging: Brings the metrics of several processes into `accumulator`.
        world: The processes whose values are merged.
        logger: Receives each step's values.
        name_samples: Describes a batch's samples, from their indices in the data set, for an error message.
        on_cpu: Whether the training runs on the CPU.
    """

    def __init__(
        self,
        accumulator: MetricAccumulator,
        merging: MetricsByRank,
        world: World,
        logger: RunLogger,
        name_samples: Callable[[Sequence[Any]], str],
        *,
        on_cpu: bool,
    ) -> None:
        self.latest: dict[str, float] = {}
        """The values of the last step that was flushed."""
        self.hardest = HardestSamples()
        self.step_log = StepLog(logger)
        self.metrics = accumulator.metrics
        self._accumulator = accumulator
        self._merging = merging
        self._world = world
        self._logger = logger
        self._name_samples = name_samples
        self._can_read_without_waiting = on_cpu and world.size == 1
        self._last_flush_time = 0.0
        self._current_step_losses: list[BatchLosses] = []
        self._pending: list[_PendingStep] = []
        self._copied: _CopiedSteps | None = None
        """The steps before the pending ones, if they are not flushed yet."""

    def record(self, micro_batch: MicroBatch, forward_output: ForwardOutput, losses: BatchLosses) -> None:
        """Add a micro-batch of the current step."""
        if self.metrics:
            self._merging.update_metrics(micro_batch, forward_output)
        self._current_step_losses.append(losses)

    def end_step(self, step: int, batch_indices: Sequence[Any], step_values: StepValues) -> None:
        """Queue the current step, and flush the queue if that is due."""
        pending_step = _PendingStep(step, batch_indices, self._current_step_losses, step_values)
        self._pending.append(pending_step)
        self._current_step_losses = []
        self._merging.end_step()
        if self._can_read_without_waiting and (step % _FLUSH_EVERY_STEPS == 0 or self._is_urgent(pending_step)):
            self.flush_steps()

    def flush_steps(self) -> None:
        """Flush all steps: read them from the device, check, accumulate and log them. Every rank must call this."""
        self._flush_copied_steps()
        pending = self._pending
        self._pending = []
        self._last_flush_time = time.monotonic()
        if pending or self.step_log.has_closed_steps:
            self._flush(pending, Tensor.tolist, self.step_log.take_logged())

    def close_step(self) -> None:
        """End what `trainer.log` can add to the last step. Every rank must call this.

        One process writes the step now, if it has been flushed.
        """
        self.step_log.open_step = None
        if self._world.size == 1 and not self._pending:
            self.flush_steps()
        elif not self._can_read_without_waiting and len(self._pending) >= _STEPS_PER_COPY:
            self._flush_copied_steps()
            self._copy_pending_steps()

    def end_row(self) -> Scores:
        """Return the scores since the last row of the history, and start afresh."""
        self.flush_steps()
        accumulator = self._accumulator
        self._merging.merge_for_row()
        scores = accumulator.scores()
        accumulator.means = RunningMeans()
        accumulator.reset_metrics()
        return scores

    def state_dict(self) -> dict[str, Any]:
        states_by_rank = [self._accumulator.storable_states(states) for states in self._merging.states_to_save()]
        return {
            "means": self._accumulator.means.state_dict(),
            "latest": self.latest,
            "metrics": states_by_rank,
            "hardest": self.hardest.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._accumulator.means.load_state_dict(state["means"])
        self.latest = state["latest"]
        self.hardest.load_state_dict(state["hardest"])
        self._merging.load_states(state["metrics"])

    def _is_urgent(self, step: _PendingStep) -> bool:
        """Return whether the step is not finite, which should raise at once, or slow, which should show at once."""
        total = float(step.step_values.get("grad_norm", 0))
        for losses in step.micro_batch_losses:
            for value, _ in losses.terms.values():
                total += float(value)
        return not math.isfinite(total) or time.monotonic() - self._last_flush_time > _FLUSH_AFTER_SECONDS

    def _copy_pending_steps(self) -> None:
        tensors = list(self.step_log.tensors())
        for step in self._pending:
            tensors += [value for value in step.step_values.values() if isinstance(value, Tensor)]
            tensors += [tensor for losses in step.micro_batch_losses for tensor in losses.tensors()]
        self._copied = _CopiedSteps(self._pending, HostCopy(tensors), self._logger.training_seconds())
        self._pending = []

    def _flush_copied_steps(self) -> None:
        if self._copied:
            steps, copy, training_seconds = self._copied
            self._copied = None
            self._flush(steps, copy.read, self.step_log.take_logged(copy.read, steps[-1].step), training_seconds)

    def _flush(
        self, steps: list[_PendingStep], read: TensorReader, logged: LoggedValues, training_seconds: float | None = None
    ) -> None:
        """Check, accumulate and log steps, with this process's `logged` values. By default they have ended just now."""
        self._merging.flush()
        local_losses = [[losses.on_host(read) for losses in step.micro_batch_losses] for step in steps]
        by_rank = self._world.gather((local_losses, logged))
        if training_seconds is None:
            training_seconds = self._logger.training_seconds()
        try:
            for index, step in enumerate(steps):
                batch_losses = [losses for rank_losses, _ in by_rank for losses in rank_losses[index]]
                step_values = {name: to_number(value, read) for name, value in step.step_values.items()}
                self._flush_step(step, batch_losses, step_values, training_seconds)
        except NonFiniteError:
            self._pending = []  # no later step may be logged
            raise
        finally:  # the steps before one that is not finite are still written
            self.step_log.write_closed([logged for _, logged in by_rank])

    def _flush_step(
        self, step: _PendingStep, batch_losses: list[BatchLosses], step_values: dict[str, float], seconds: float
    ) -> None:
        """`batch_losses` are those of the step's micro-batches on every rank. All values are on the host."""
        self._check_finite(step, batch_losses, step_values)
        self._accumulator.means.add(batch_losses)
        for losses in batch_losses:
            self.hardest.add(step.batch_indices, losses)

        step_means = RunningMeans(batch_losses)
        values = step_means.values(reserved_names=["step", *step_values]) | step_values
        self.latest = {name: value for name, value in values.items() if math.isfinite(value)}
        self._logger.count_step(step_means.samples, self.latest, seconds)
        self.step_log.add_step(step.step, self.latest)
        if step_values.get("skipped") and "loss_scale" in step_values:
            self._logger.log_to_file(f"Step {step.step} overflowed in fp16 and was skipped; the loss scale is halved.")

    def _check_finite(
        self, step: _PendingStep, batch_losses: list[BatchLosses], step_values: Mapping[str, float]
    ) -> None:
        """Raise `NonFiniteError` if a loss term or the gradient is NaN or infinite."""
        problem = _describe_non_finite(batch_losses, step_values)
        if problem is None:
            return
        samples = f" Its samples: {self._name_samples(step.batch_indices)}." if len(step.batch_indices) else ""
        error = NonFiniteError(
            f"At step {step.step} {problem}.{samples} Nothing from this step on was saved. "
            "Fix the data or lower the learning rate, and the run resumes from its last checkpoint. To go past a few "
            "bad batches, raise skip_nonfinite, the most steps that the whole run may skip."
        )
        error.step = step.step
        raise error


def _describe_non_finite(batch_losses: list[BatchLosses], step_values: Mapping[str, float]) -> str | None:
    """Return the first of a step's values that is not finite, in words, or None if all are."""
    for losses in batch_losses:
        for name, (value, weight) in losses.terms.items():
            if weight and not math.isfinite(value):
                return describe_term(name, value)
    is_fp16_overflow = step_values.get("skipped") and step_values.get("loss_scale", 0) > _MIN_LOSS_SCALE
    if not math.isfinite(step_values.get("grad_norm", 0)) and not is_fp16_overflow:
        return "the gradient is not finite"
    return None
