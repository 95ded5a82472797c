"""Comparing a model before and after pruning: parameters, FLOPs, size, latency and the layers' widths."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from treadle._step.model_calls import ModelCall, count_flops, per_sample_latencies


@torch.no_grad()
def costs(models: Sequence[nn.Module], batch: ModelCall, num_samples: int) -> list[dict[str, float]]:
    """Return each model's costs for one sample. If it cannot take one alone, a batch's are divided by its size."""
    call, is_single_sample = batch.resized_if_accepted(1, models[0])
    samples_in_call = 1 if is_single_sample else num_samples
    latencies = per_sample_latencies([model.eval() for model in models], batch, num_samples)
    return [
        {
            "parameters": sum(param.numel() for param in model.parameters()),
            "flops": count_flops(partial(call.run_on, model)) // samples_in_call,
            "bytes": sum(value.nbytes for value in model.state_dict().values() if isinstance(value, Tensor)),
            "latency_s": latency,
        }
        for model, latency in zip(models, latencies, strict=True)
    ]


def changed_shapes(wide: nn.Module, narrow: nn.Module) -> dict[str, str]:
    """Return a text such as `64x32x3x3 -> 48x16x3x3` for each weight that was pruned."""
    return {
        name: f"{_shape_text(before)} -> {_shape_text(after)}"
        for (name, before), after in zip(wide.named_parameters(), narrow.parameters(), strict=True)
        if before.shape != after.shape and before.ndim > 1
    }


def _shape_text(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))
