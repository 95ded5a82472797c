"""The whole batch's rows on every process, for losses that couple samples."""

from typing import Any

import torch
from torch import Tensor

from treadle._distributed.world import World, current_share
from treadle.errors import SettingError


@torch.compiler.disable
def gather(rows: Tensor) -> Tensor:
    """Every process's rows, in the batch's order. Gradients flow back to each.

    Call it in an objective, on embeddings and labels alike, and compute the loss on the result. With one process,
    and in evaluation, where each process scores whole batches, it gives `rows` back.
    """
    share = current_share.get()
    if share is None:
        return rows
    if share.is_cut:
        raise SettingError("treadle.gather needs the whole batch in one forward pass. Remove micro_batch.")
    world = share.world
    if world.size == 1:
        return rows
    own = rows if share.samples else rows[:0]
    counts = world.gather(len(own))
    before, after = (
        rows.new_zeros(sum(part), *rows.shape[1:]) for part in (counts[: world.rank], counts[world.rank + 1 :])
    )
    placed = torch.cat([before, own, after])
    return _Sum.apply(placed, world) if rows.is_floating_point() else world.sum(placed.long()).to(rows.dtype)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, world: World) -> Tensor:
        context.world = world
        return world.sum(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.world.sum(gradients[0].contiguous()), None
