"""Gradient clipping by the global norm, as in `clip_grad_norm_`, also for sparse gradients and FSDP's shards."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle._checkpoint.shards import local_shard, place_of
from treadle._distributed.world import World


def clip_gradients(
    parameters: Sequence[Tensor], max_norm: float | None, world: World, device: torch.device
) -> Tensor | float:
    """Scale the gradients down to a norm of at most `max_norm`, and return their norm before clipping.

    If `max_norm` is None, the norm is only measured.
    """
    gradients = [gradient for param in parameters if (gradient := param.grad) is not None]
    if not gradients:
        return torch.zeros((), device=device)

    local_gradients = [local_shard(gradient) for gradient in gradients] if world.size > 1 else gradients
    dense_values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in local_gradients]
    if max_norm is None and world.size == 1 and device.type == "cpu":
        return math.hypot(*map(Tensor.item, map(torch.linalg.vector_norm, dense_values)))

    norms = torch._foreach_norm(dense_values)
    total_norm = torch.linalg.vector_norm(torch.stack(norms))  # a third of `get_total_norm`'s time
    is_sharded = local_gradients[0] is not gradients[0]
    if is_sharded:
        num_replicas = world.size // place_of(gradients[0]).num_shards
        total_norm = (world.sum(total_norm.square()) / num_replicas).sqrt()
    if max_norm is not None:
        clip_factor = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_(local_gradients, clip_factor)
    return total_norm
