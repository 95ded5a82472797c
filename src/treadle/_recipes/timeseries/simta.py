"""SimTA (Yang et al., 2020): attention that depends on nothing but the time between two steps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_CHUNK, _FREQUENCIES = 64, 8


def decayed_mean(vectors: Tensor, times: Tensor, is_step: Tensor, rate: Tensor) -> Tensor:
    """At each step, the mean of (N, T, D) over the steps so far, weighted by exp(-rate x their age).

    Chunks are weighed pair by pair and hand on their sums, so time and memory grow with T and not with its square.
    """
    counted = (
        torch.cat([vectors, torch.ones_like(vectors[..., :1])], 2) * is_step[..., None]
    )  # the last sums the weights
    sums, carried, then = [], torch.zeros_like(counted[:, :1]), times[:, :1]
    # In an exported file it is all one chunk, as a loop would fix the number of steps.
    chunks = ([own] if torch.compiler.is_exporting() else own.split(_CHUNK, 1) for own in (counted, times))
    for chunk, now in zip(*chunks, strict=True):
        ages = (now[:, :, None] - torch.cat([then, now], 1)[:, None]).clamp(min=0)
        weights = torch.exp((-rate * ages).clamp(min=-40)).tril(1)  # floats much smaller are slow on a CPU
        sums.append(weights @ torch.cat([carried, chunk], 1))
        carried, then = sums[-1][:, -1:], now[:, -1:]
    total = torch.cat(sums, 1)
    return total[..., :-1] / total[..., -1:].clamp(min=1e-30)


class _Layer(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        self.linear, self.rate = nn.Linear(before, width), nn.Parameter(torch.ones(()))

    def forward(self, steps: Tensor, times: Tensor, is_step: Tensor) -> Tensor:
        return decayed_mean(nn.functional.elu(self.linear(steps)).float(), times, is_step, self.rate.relu())


class SimTA(nn.Module):
    """Summarises each modality, a list of channels, at its own last step, with the time until the assessment."""

    def __init__(self, modalities: Sequence[Sequence[int]], width: int, layers: int) -> None:
        super().__init__()
        self.modalities, self.width = [list(own) for own in modalities], len(modalities) * (width + 2 * _FREQUENCIES)
        self.stacks = nn.ModuleList(
            nn.ModuleList(
                _Layer(before, width) for before in [2 * len(own) + 2 * _FREQUENCIES, *[width] * (layers - 1)]
            )
            for own in modalities
        )

    def forward(self, ages: Tensor, values: Tensor) -> Tensor:
        summaries = []
        for channels, stack in zip(self.modalities, self.stacks.children(), strict=True):
            own = values[..., channels]
            is_step = ~own.isnan().all(2)
            steps = torch.cat([own.nan_to_num(), ~own.isnan(), _waves(ages)], 2)
            for layer in stack.children():
                steps = layer(steps, -ages, is_step)
            is_last = is_step & (is_step.flip(1).cumsum(1).flip(1) == 1)
            summaries.append((torch.cat([steps, _waves(ages)], 2) * is_last[..., None]).sum(1))
        return torch.cat([ages[:, :0], *summaries], 1)


def _waves(ages: Tensor) -> Tensor:
    """From a period of about one mean gap to one of a hundred."""
    angles = ages[..., None] * 2.0 ** (3 - torch.arange(_FREQUENCIES, device=ages.device))
    return torch.cat([angles.sin(), angles.cos()], -1)
