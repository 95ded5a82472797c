"""The wide model and the narrow one, side by side."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from treadle._step.model_calls import Call, flops_of, sample_latencies


@torch.no_grad()
def costs(models: Sequence[nn.Module], batch: Call, samples: int) -> list[dict[str, float]]:
    """Of one sample; or if the model cannot take one alone, its share of a batch's."""
    call, is_one = batch.or_fewer(1, models[0])
    seconds = sample_latencies([model.eval() for model in models], batch, samples)
    return [
        {
            "parameters": sum(own.numel() for own in model.parameters()),
            "flops": flops_of(partial(call.on, model)) // (1 if is_one else samples),
            "bytes": sum(own.nbytes for own in model.state_dict().values() if isinstance(own, Tensor)),
            "latency_s": latency,
        }
        for model, latency in zip(models, seconds, strict=True)
    ]


def widths(wide: nn.Module, narrow: nn.Module) -> dict[str, str]:
    """The shapes of the weights that have changed."""
    return {
        name: " -> ".join("x".join(map(str, own.shape)) for own in (before, after))
        for (name, before), after in zip(wide.named_parameters(), narrow.parameters(), strict=True)
        if before.shape != after.shape and before.ndim > 1
    }
