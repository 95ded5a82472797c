"""The wide model and the narrow one, side by side."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from treadle import _nest
from treadle._latency import latencies
from treadle._slim.structure import Call


@torch.no_grad()
def costs(models: Sequence[nn.Module], batch: Call, samples: int) -> list[dict[str, float]]:
    """Of one sample; or if the model cannot take one alone, its share of a batch's."""
    call, is_one = batch.or_fewer(1, models[0])
    samples = 1 if is_one else samples

    def run(model: nn.Module) -> None:
        for output in _nest.leaves(call.on(model))[:1]:
            _nest.map_tensors(Tensor.cpu, output)  # waits for a GPU

    found = []
    for model, seconds in zip(models, latencies([partial(run, m.eval()) for m in models]), strict=True):
        with FlopCounterMode(display=False) as counter:
            call.on(model)
        sizes = [own.nbytes for own in model.state_dict().values() if isinstance(own, Tensor)]
        parameters = sum(own.numel() for own in model.parameters())
        found.append(
            {
                "parameters": parameters,
                "flops": counter.get_total_flops() // samples,
                "bytes": sum(sizes),
                "latency_s": seconds / samples,
            }
        )
    return found


def widths(wide: nn.Module, narrow: nn.Module) -> dict[str, str]:
    """The shapes of the weights that have changed."""
    return {
        name: " -> ".join("x".join(map(str, own.shape)) for own in (before, after))
        for (name, before), after in zip(wide.named_parameters(), narrow.parameters(), strict=True)
        if before.shape != after.shape and before.ndim > 1
    }
