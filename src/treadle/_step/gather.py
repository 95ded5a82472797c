"""A differentiable all-gather of the batch's rows, for losses that couple samples, such as contrastive losses."""

from typing import Any

import torch
from torch import Tensor

from treadle._distributed.world import World, current_forward_shard
from treadle.errors import SettingError


@torch.compiler.disable
def gather(rows: Tensor) -> Tensor:
    """Return every process's rows, in the batch's order. Gradients flow back to each process.

    Call it in an objective, on embeddings and labels alike, and compute the loss on the result. With one process,
    and in evaluation, where each process scores whole batches, it returns `rows` unchanged.

    Args:
        rows: This process's rows, along dimension 0. Their number may differ between processes.

    Raises:
        SettingError: If the batch is split into micro-batches.
    """
    shard = current_forward_shard.get()
    if shard is None:
        return rows
    if shard.has_micro_batches:
        raise SettingError(
            "treadle.gather needs the whole batch in one forward pass. Remove micro_batch and invariant."
        )
    world = shard.world
    if world.size == 1:
        return rows

    # Each process puts zeros in place of the others' rows, so that the sum over the processes holds all the rows.
    local_rows = rows if shard.samples else rows[:0]
    row_counts = world.gather(len(local_rows))
    zeros_before = rows.new_zeros(sum(row_counts[: world.rank]), *rows.shape[1:])
    zeros_after = rows.new_zeros(sum(row_counts[world.rank + 1 :]), *rows.shape[1:])
    padded = torch.cat([zeros_before, local_rows, zeros_after])
    if rows.is_floating_point():
        return _AllReduceSum.apply(padded, world)
    return world.sum(padded.long()).to(rows.dtype)


class _AllReduceSum(torch.autograd.Function):
    """The sum over the processes, with a gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, world: World) -> Tensor:
        context.world = world
        return world.sum(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.world.sum(gradients[0].contiguous()), None
