"""The step that is being trained, as callbacks see it: `trainer.batch`, `trainer.loss` and `trainer.outputs`."""

from typing import Any, NamedTuple

import torch

from treadle import _nest
from treadle._data.batch import Batch, MicroBatch
from treadle._distributed.world import World
from treadle._engine.malloc_tuning import release_holes
from treadle._scoring.accumulator import RunningMeans
from treadle._step.batch_losses import BatchLosses
from treadle._step.result import ForwardOutput
from treadle.errors import SettingError

_MICRO_BATCHES_BETWEEN_RELEASES = 12


class _ForwardPass(NamedTuple):
    micro_batch: MicroBatch
    losses: BatchLosses
    output: Any


class CurrentStep:
    """Holds a step's batch and forward passes until the next step begins. Nothing is joined unless it is asked for.

    Args:
        world: The processes over which the loss is averaged.
        device: Where the batch is shown.
        keeps_split_outputs: Whether to hold the outputs of a batch that is split into micro-batches.
    """

    def __init__(self, world: World, device: torch.device, *, keeps_split_outputs: bool) -> None:
        self.number = 0
        self.loaded: Batch | None = None
        """The batch as the feed gave it. A stream could not give it again for a diagnosis."""
        self._world = world
        self._device = device
        self._keeps_split_outputs = keeps_split_outputs
        self._keeps_outputs = True
        self._passes: list[_ForwardPass] = []
        self._loss: float | None = None

    def begin(self, number: int, batch: Batch) -> None:
        """Let go of the last step, and show this batch."""
        self.number = number
        self.loaded = batch
        self._keeps_outputs = self._keeps_split_outputs or len(batch.micro_batches) == 1
        self._passes = []
        self._loss = None

    def observe(self, micro_batch: MicroBatch, forward_output: ForwardOutput, losses: BatchLosses) -> None:
        """Keep a forward pass's losses and outputs, but not its graph."""
        output = forward_output.output if self._keeps_outputs else None  # micro-batches are there to save memory
        self._passes.append(_ForwardPass(micro_batch, losses, output))
        self._loss = None
        if len(self._passes) % _MICRO_BATCHES_BETWEEN_RELEASES == 0 and self._device.type == "cpu":
            release_holes()

    def share_loss(self) -> None:
        """Work out the whole batch's loss, so that a callback can read it on one rank alone. Every rank must call."""
        local_losses = [forward_pass.losses.on_host() for forward_pass in self._passes]
        all_losses = [losses for rank_losses in self._world.gather(local_losses) for losses in rank_losses]
        self._loss = RunningMeans(all_losses).values()["loss"]

    @property
    def batch(self) -> Any:
        if self.loaded is None:
            raise SettingError("trainer.batch exists from the first on_batch on, and this fit has had no step yet.")
        micro_batches = [micro_batch for micro_batch in self.loaded.micro_batches if micro_batch.samples]
        joined = _join([micro_batch.data for micro_batch in micro_batches], micro_batches, "batch")
        # A copy, as the joined micro-batches are: a change in place must not reach some steps and miss others.
        return _nest.to_device(_nest.map_tensors(torch.Tensor.clone, joined), self._device)

    @property
    def loss(self) -> float:
        if self._loss is None and self._world.size == 1 and self._passes:
            self.share_loss()
        if self._loss is None:
            raise SettingError("trainer.loss exists once the step's loss does: in on_gradients and on_step.")
        return self._loss

    @property
    def outputs(self) -> Any:
        if self._loss is None and not self._passes:
            raise SettingError("trainer.outputs exist after the step's forward pass: in on_gradients and on_step.")
        if not self._keeps_outputs:
            raise SettingError(
                "The outputs of micro-batches are not kept, to save memory. To read trainer.outputs, give the "
                "callback's class `needs_outputs = True`."
            )
        micro_batches = [forward_pass.micro_batch for forward_pass in self._passes]
        return _join([forward_pass.output for forward_pass in self._passes], micro_batches, "output")


def _join(nests: list[Any], micro_batches: list[MicroBatch], name: str) -> Any:
    """Return the micro-batches' nests as one, or None for a process that has no sample of this batch."""
    if len(nests) <= 1:
        return nests[0] if nests else None
    return _nest.concatenate(nests, [micro_batch.samples for micro_batch in micro_batches], name=name)
