"""`skip_nonfinite=`: leaving out the update of a step whose loss or gradient is NaN or infinite."""

import math
from collections.abc import Sequence

from torch import Tensor

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._step.batch_losses import BatchLosses, batch_losses
from treadle._step.gradient_clipping import clip_gradients
from treadle._step.model_calls import snapshot_vars
from treadle._step.result import ForwardOutput
from treadle._step.updater import NonFiniteStep, StepValues, UpdateHooks, Updater

_ForwardPass = tuple[MicroBatch, ForwardOutput, BatchLosses]


class SkippingUpdater(Updater):
    """Skips a step that is not finite. The weights, buffers, optimizers, EMA and metrics stay as they were before it.

    The decision needs the step's loss on the host, so on a GPU every step waits for the device.
    """

    def _backward_and_step(
        self, micro_batches: list[MicroBatch], seed_key: _seeding.Key, hooks: UpdateHooks, step_values: StepValues
    ) -> None:
        if self.num_skipped >= self.max_skips or self._objective.is_trial:
            super()._backward_and_step(micro_batches, seed_key, hooks, step_values)
            return
        restore_buffers = self._objective.snapshot_buffers()  # a NaN gets into BatchNorm's running statistics
        restore_attributes = snapshot_vars(self._objective.modules(), ())  # or into a running mean that is no buffer
        forward_passes = []
        for micro_batch, forward_output in self._forward_passes(micro_batches, seed_key):
            losses = batch_losses(micro_batch, forward_output, is_sum=self._objective.is_sum)
            hooks.observe(micro_batch, forward_output, losses)
            if not hooks.records_outputs:  # those of all the micro-batches would be in memory at once
                forward_output = forward_output._replace(output=None)
            forward_passes.append((micro_batch, forward_output, losses))

        problem = next(filter(None, self._world.gather(_describe_non_finite_loss(forward_passes))), None)
        is_left_to_loss_scaling = self.scaler.is_enabled()
        if problem is None and not is_left_to_loss_scaling and not self._is_gradient_finite():
            problem = "the gradient is not finite"
        if problem is None:
            for forward_pass in forward_passes:
                hooks.record(*forward_pass)
            self._finish_gradients(seed_key, hooks, step_values)
            self._step_optimizers(step_values)
            return

        self._reseed_all_ranks_alike(seed_key)
        restore_attributes()
        restore_buffers()
        self._zero_gradients()
        step_values["skipped"] = 1
        self.last_skip = NonFiniteStep(problem, self._find_suspects(forward_passes))

    def _has_updated_weights(self, step_values: StepValues) -> bool:
        return self.last_skip is None and super()._has_updated_weights(step_values)

    def _count_updates(self, step: int) -> int:
        return step - self.num_skipped

    def _is_gradient_finite(self) -> bool:
        return math.isfinite(
            clip_gradients(self.optimizers.parameters, None, self._gradient_world, self._objective.device)
        )

    def _find_suspects(self, forward_passes: Sequence[_ForwardPass]) -> list[int]:
        """Prefer the samples whose data is not finite, since BatchNorm spreads one's NaN over every sample's loss."""
        by_data: list[int] = []
        by_loss: list[int] = []
        for micro_batch, forward_output, _ in forward_passes:
            by_data += _non_finite_positions(micro_batch, micro_batch.data)
            by_loss += _non_finite_positions(micro_batch, forward_output.per_sample)
        by_rank = self._world.gather((by_data, by_loss))
        by_data = [position for positions, _ in by_rank for position in positions]
        by_loss = [position for _, positions in by_rank for position in positions]
        return sorted(by_data or by_loss)


def _describe_non_finite_loss(forward_passes: Sequence[_ForwardPass]) -> str | None:
    for _, forward_output, _ in forward_passes:
        for name, term in forward_output.terms.items():
            value = term.item()
            if not math.isfinite(value) and forward_output.weights[name]:
                return describe_term(name, value)
    return None


def describe_term(name: str, value: float) -> str:
    """Return the value of a loss term in words. A bare loss has the empty name."""
    return f"the loss term {name!r} is {value}" if name else f"the loss is {value}"


def _non_finite_positions(micro_batch: MicroBatch, values: object) -> set[int]:
    """Return the positions in the batch of the samples that have a NaN or an infinity in a tensor within `values`."""
    positions = micro_batch.sample_positions()
    non_finite: set[int] = set()
    for leaf in _nest.leaves(values):
        is_dense_float = isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.is_sparse
        if is_dense_float and leaf.numel() and leaf.shape[:1] == (len(positions),):
            finite_rows = leaf.isfinite().reshape(len(positions), -1).all(1).tolist()
            non_finite.update(
                position for position, is_finite in zip(positions, finite_rows, strict=True) if not is_finite
            )
    return non_finite
