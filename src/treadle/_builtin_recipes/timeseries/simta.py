"""SimTA (Yang et al., 2020): attention that depends on nothing but the time between two steps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_CHUNK_STEPS = 64
_NUM_FREQUENCIES = 8


def decayed_mean(vectors: Tensor, times: Tensor, is_step: Tensor, decay_rate: Tensor) -> Tensor:
    """Return, at each step, the mean of the vectors so far, weighted by exp(-decay_rate x their age).

    Steps are compared in pairs only within a chunk, which hands on its sums. So time and memory grow linearly with T.

    Args:
        vectors: (N, T, D).
        times: (N, T), in rising order.
        is_step: (N, T), false where a vector does not count.
        decay_rate: A scalar that is not negative.
    """
    ones = torch.ones_like(vectors[..., :1])  # this feature sums the weights
    terms = torch.cat([vectors, ones], 2) * is_step[..., None]
    carried_sum = torch.zeros_like(terms[:, :1])
    carried_time = times[:, :1]
    if torch.compiler.is_exporting():  # a loop would fix the number of steps
        chunks = [(terms, times)]
    else:
        chunks = list(zip(terms.split(_CHUNK_STEPS, 1), times.split(_CHUNK_STEPS, 1), strict=True))
    sums = []
    for chunk_terms, chunk_times in chunks:
        ages = (chunk_times[:, :, None] - torch.cat([carried_time, chunk_times], 1)[:, None]).clamp(min=0)
        weights = torch.exp((-decay_rate * ages).clamp(min=-40)).tril(1)  # floats much smaller are slow on a CPU
        sums.append(weights @ torch.cat([carried_sum, chunk_terms], 1))
        carried_sum = sums[-1][:, -1:]
        carried_time = chunk_times[:, -1:]
    total = torch.cat(sums, 1)
    return total[..., :-1] / total[..., -1:].clamp(min=1e-30)


class _SimTALayer(nn.Module):
    """A linear layer and an ELU at each step, and then a running mean that decays at a learned `rate`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)
        self.rate = nn.Parameter(torch.ones(()))

    def forward(self, hidden: Tensor, times: Tensor, is_step: Tensor) -> Tensor:
        return decayed_mean(nn.functional.elu(self.linear(hidden)).float(), times, is_step, self.rate.relu())


class SimTA(nn.Module):
    """Summarises each modality at its own last step, together with the time from there to the assessment.

    Args:
        modalities: For each modality, the indices of its channels.
        width: The size of each layer.
        num_layers: The number of layers for each modality.
    """

    def __init__(self, modalities: Sequence[Sequence[int]], width: int, num_layers: int) -> None:
        super().__init__()
        self.modalities = [list(channels) for channels in modalities]
        self.width = len(modalities) * (width + 2 * _NUM_FREQUENCIES)
        self.stacks = nn.ModuleList()
        for channels in modalities:
            num_inputs = 2 * len(channels) + 2 * _NUM_FREQUENCIES
            sizes = [num_inputs] + [width] * (num_layers - 1)
            self.stacks.append(nn.ModuleList(_SimTALayer(size, width) for size in sizes))

    def forward(self, ages: Tensor, values: Tensor) -> Tensor:
        summaries = []
        for channels, stack in zip(self.modalities, self.stacks.children(), strict=True):
            inputs = values[..., channels]
            is_step = ~inputs.isnan().all(2)
            hidden = torch.cat([inputs.nan_to_num(), ~inputs.isnan(), _age_encoding(ages)], 2)
            for layer in stack.children():
                hidden = layer(hidden, -ages, is_step)
            is_last = is_step & (is_step.flip(1).cumsum(1).flip(1) == 1)
            summaries.append((torch.cat([hidden, _age_encoding(ages)], 2) * is_last[..., None]).sum(1))
        return torch.cat([ages[:, :0], *summaries], 1)  # the empty tensor is for data without any modality


def _age_encoding(ages: Tensor) -> Tensor:
    """Return sines and cosines of the ages, with periods from about one mean gap to a hundred."""
    angles = ages[..., None] * 2.0 ** (3 - torch.arange(_NUM_FREQUENCIES, device=ages.device))
    return torch.cat([angles.sin(), angles.cos()], -1)
