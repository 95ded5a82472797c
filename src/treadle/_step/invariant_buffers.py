"""A model's buffers under `invariant=True`, where each micro-batch must start from the same ones.

Running statistics, such as BatchNorm's, move once in a step, by the mean of what each micro-batch would make of them.
Any other buffer, such as a counter or a queue, ends the step as the batch's first micro-batch has left it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle._data.batch import MicroBatch
from treadle._distributed.world import World
from treadle._step.ema import is_running_statistic
from treadle._step.writable import is_writable
from treadle.errors import SettingError


class _Slot(NamedTuple):
    """A buffer, as it was when the step began."""

    module: nn.Module
    key: str
    tensor: Tensor
    values: Tensor


class StepBuffers:
    """Takes each micro-batch's changes out of the buffers, and puts the whole step's into them."""

    def __init__(self, objective: nn.Module) -> None:
        self._objective = objective
        self._shapes = _buffer_shapes(objective)
        self._statistics: list[_Slot] = []
        self._others: list[_Slot] = []
        for module in objective.modules():
            for key, tensor in module._buffers.items():
                if tensor is not None and is_writable(tensor):
                    slots = self._statistics if is_running_statistic(key, tensor) else self._others
                    slots.append(_Slot(module, key, tensor, tensor.detach().clone()))
        self._after_first: list[Tensor] | None = None

    @property
    def statistics(self) -> list[Tensor]:
        return [slot.tensor for slot in self._statistics]

    def take_changes(self, micro_batch: MicroBatch) -> list[Tensor]:
        """Put the buffers back, and return how far each running statistic had moved, times the number of samples."""
        self._require_same_shapes()
        changes = []
        for slot in self._statistics:
            dtype = torch.promote_types(slot.values.dtype, torch.float32)
            changes.append((_live(slot).to(dtype) - slot.values).mul_(micro_batch.samples))
        if micro_batch.place == 0:
            self._after_first = [_live(slot).clone() for slot in self._others]
        for slot in (*self._statistics, *self._others):
            _put(slot, slot.values)
        return changes

    def finish(self, summed_changes: list[Tensor], samples: int, world: World) -> None:
        """Give every process the buffers of the whole step. Every rank must call this."""
        for slot, change in zip(self._statistics, summed_changes, strict=True):
            _put(slot, slot.values + change / samples)
        if self._after_first is not None:  # on rank 0 alone, which always has the first micro-batch
            for slot, values in zip(self._others, self._after_first, strict=True):
                _put(slot, values)
        world.broadcast_from_main([slot.tensor for slot in self._others])

    def _require_same_shapes(self) -> None:
        """A buffer that a forward pass makes or resizes would depend on which micro-batches its process has had."""
        for name, shape in _buffer_shapes(self._objective).items():
            if shape != self._shapes.get(name):
                raise SettingError(
                    f"invariant=True needs buffers of a fixed shape, and a forward pass has made or resized {name}. "
                    "Before fit, run the model once in training mode, on the longest input."
                )


def _buffer_shapes(objective: nn.Module) -> dict[str, torch.Size]:
    return {name: buffer.shape for name, buffer in objective.named_buffers(remove_duplicate=False)}


def _live(slot: _Slot) -> Tensor:
    return getattr(slot.module, slot.key).detach()


def _put(slot: _Slot, values: Tensor) -> None:
    """A forward pass may have replaced the buffer, or changed it in place."""
    slot.module._buffers[slot.key] = slot.tensor
    slot.tensor.data.copy_(values)
