"""A model's buffers under `invariant=True`, where each micro-batch must start from the same ones.

Running statistics, such as BatchNorm's, move once in a step, by the mean of what each micro-batch would make of them.
Any other buffer, such as a counter or a queue, ends the step as the batch's first micro-batch has left it.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle._data.batch import MicroBatch
from treadle._distributed.world import World
from treadle._step.ema import is_running_statistic


class _Slot(NamedTuple):
    """A buffer, as it was when the step began."""

    module: nn.Module
    key: str
    tensor: Tensor
    values: Tensor


class StepBuffers:
    """Takes each micro-batch's changes out of the buffers, and puts the whole step's into them."""

    def __init__(self, objective: nn.Module) -> None:
        self._statistics: dict[str, _Slot] = {}
        self._others: dict[str, _Slot] = {}
        for module_name, module in objective.named_modules():
            for key, tensor in module._buffers.items():
                if tensor is not None:
                    slots = self._statistics if is_running_statistic(key, tensor) else self._others
                    slots[f"{module_name}.{key}"] = _Slot(module, key, tensor, tensor.detach().clone())
        self._after_first: dict[str, Tensor] = {}

    @property
    def statistics(self) -> list[Tensor]:
        return [slot.tensor for slot in self._statistics.values()]

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """The other buffers' shapes. A cache that grows with the input may have another on each process."""
        return {name: slot.tensor.shape for name, slot in self._others.items()}

    def take_changes(self, micro_batch: MicroBatch) -> list[Tensor]:
        """Put the buffers back, and return how far each running statistic had moved, times the number of samples."""
        changes = []
        for slot in self._statistics.values():
            dtype = torch.promote_types(slot.values.dtype, torch.float32)
            changes.append((_live(slot).to(dtype) - slot.values).mul_(micro_batch.samples))
            _put(slot, slot.values)
        for name, slot in list(self._others.items()):
            live = slot.module._buffers.get(slot.key)
            if live is None or live.shape != slot.values.shape:  # a cache that has grown stays with its process
                del self._others[name]
                continue
            if micro_batch.place == 0:
                self._after_first[name] = live.detach().clone()
            _put(slot, slot.values)
        return changes

    def finish(
        self,
        summed_changes: list[Tensor],
        samples: int,
        shapes_by_rank: Collection[dict[str, torch.Size]],
        world: World,
    ) -> None:
        """Give every process the buffers of the whole step. Every rank must call this."""
        for slot, change in zip(self._statistics.values(), summed_changes, strict=True):
            _put(slot, slot.values + change / samples)
        shared = []
        for name, slot in self._others.items():
            if all(shapes.get(name) == slot.values.shape for shapes in shapes_by_rank):
                if name in self._after_first:  # on rank 0 alone, which always has the first micro-batch
                    _put(slot, self._after_first[name])
                shared.append(slot.tensor)
        world.broadcast_from_main(shared)


def _live(slot: _Slot) -> Tensor:
    return getattr(slot.module, slot.key).detach()


def _put(slot: _Slot, values: Tensor) -> None:
    """A forward pass may have replaced the buffer, or changed it in place."""
    slot.module._buffers[slot.key] = slot.tensor
    slot.tensor.data.copy_(values)
