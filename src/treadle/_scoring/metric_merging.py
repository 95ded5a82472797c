"""Merging the training metrics of several processes: rank by rank, or for `invariant=True` in a fixed order."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle import _nest
from treadle._data.batch import MicroBatch
from treadle._distributed.fixed_order import Subtree, TreeSum
from treadle._distributed.world import World
from treadle._scoring.accumulator import MetricAccumulator, MetricStates
from treadle._step.result import ForwardOutput


class MetricsByRank:
    """The usual way: each process adds its own micro-batches to its metrics, and those are merged for a row."""

    def __init__(self, accumulator: MetricAccumulator, world: World) -> None:
        self._accumulator = accumulator
        self._world = world

    def update_metrics(self, micro_batch: MicroBatch, forward_output: ForwardOutput) -> None:
        self._accumulator.update_metrics(micro_batch, forward_output)

    def end_step(self) -> None:
        """Note that all of a step's micro-batches have been added."""

    def flush(self) -> None:
        """Bring the ended steps into the accumulator. Every rank must call this."""

    def merge_for_row(self) -> None:
        """Make the accumulator's metrics those of all the processes. Every rank must call this."""
        self._accumulator.merge_over_ranks(self._world)

    def states_to_save(self) -> list[MetricStates]:
        """Each rank's stay apart: merging them here would make their sums depend on when the run saves."""
        return self._accumulator.metric_states_by_rank(self._world)

    def load_states(self, saved: list[Mapping[str, Any]]) -> None:
        for states in saved[self._world.rank :: self._world.size]:  # the number of ranks may have changed
            self._accumulator.merge_metrics(dict(states))


class MetricsInFixedOrder(MetricsByRank):
    """Every process holds the metrics of all of them, added up in an order that their number does not change.

    Args:
        accumulator: Holds the metrics since the last row of the history.
        world: The processes.
        scratch: Another accumulator of the same metrics, which holds one micro-batch or one merge at a time.
    """

    def __init__(self, accumulator: MetricAccumulator, world: World, scratch: MetricAccumulator) -> None:
        super().__init__(accumulator, world)
        self._scratch = scratch
        self._tree: TreeSum[MetricStates] = TreeSum(self._merged)
        self._partial_sums_by_step: list[list[tuple[Subtree, MetricStates]]] = []

    def update_metrics(self, micro_batch: MicroBatch, forward_output: ForwardOutput) -> None:
        self._scratch.update_metrics(micro_batch, forward_output)
        self._accumulator.note_micro_batch(micro_batch)
        if states := self._scratch.take_metric_states():
            self._tree.push(Subtree(micro_batch.place, 1), states)

    def end_step(self) -> None:
        self._partial_sums_by_step.append(self._tree.partial_sums)
        self._tree = TreeSum(self._merged)

    def flush(self) -> None:
        local_steps = self._partial_sums_by_step
        self._partial_sums_by_step = []
        if not local_steps or not self._accumulator.metrics:
            return
        for partial_sums_by_rank in zip(*self._world.gather(_nest.map_tensors(Tensor.cpu, local_steps)), strict=True):
            tree: TreeSum[MetricStates] = TreeSum(self._merged)
            for partial_sums in partial_sums_by_rank:
                tree.extend(partial_sums)
            if tree.partial_sums:
                self._accumulator.merge_metrics(tree.pop_total())

    def merge_for_row(self) -> None:
        """They are merged already."""

    def states_to_save(self) -> list[MetricStates]:
        return [self._accumulator.metric_states()]

    def load_states(self, saved: list[Mapping[str, Any]]) -> None:
        for states in saved:
            self._accumulator.merge_metrics(dict(states))

    def _merged(self, left: MetricStates, right: MetricStates) -> MetricStates:
        self._scratch.merge_metrics(left)
        self._scratch.merge_metrics(right)
        return self._scratch.take_metric_states()
