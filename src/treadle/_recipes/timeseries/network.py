"""The networks: a summary of the series, joined with the static channels, under several predictors."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import treadle
from treadle._recipes.timeseries.dataset import Series
from treadle._recipes.timeseries.encoding import channel_names
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.simta import SimTA
from treadle._recipes.timeseries.variable_keys import VariableKeys
from treadle.errors import SettingError, nearest


class Attention(nn.Module):
    """Heads attend over each channel's observations, by their values and their ages.

    They start as the mean, the highest, the lowest, the last, the recent and the first, and learn from there.
    """

    _STARTS = ((0, 0), (4, 0), (-4, 0), (0, -30), (0, -2), (0, 10))

    def __init__(self, channels: int, clock: Mapping[str, float]) -> None:
        super().__init__()
        self.starts: Tensor
        self.register_buffer("starts", torch.tensor(self._STARTS, dtype=torch.float32).T[:, None], persistent=False)
        self.changes = nn.Parameter(torch.zeros(2, channels, len(self._STARTS)))
        self.width = channels * (len(self._STARTS) + 3)
        self._spreads_in_a_gap = clock["gap"] / (clock.get("age") or clock["spread"] or 1)

    def forward(self, ages: Tensor, values: Tensor) -> Tensor:
        is_seen = ~values.isnan().mT  # (N, channels, steps)
        values, ages = values.nan_to_num().mT, (ages * self._spreads_in_a_gap)[:, None].expand_as(is_seen)
        by_value, by_age = (self.starts + self.changes)[..., None]
        logits = by_value * values[:, :, None] + by_age * ages[:, :, None]
        logits = logits.masked_fill(~is_seen[:, :, None], -1e9)
        weights = (logits - logits.detach().amax(3, keepdim=True)).clamp(min=-40).softmax(3)
        counts = is_seen.sum(2, keepdim=True)
        silence = ages.masked_fill(~is_seen, 4).amin(2, keepdim=True).clamp(max=4)
        pooled = (weights * values[:, :, None]).sum(3)
        return torch.cat([pooled, counts.log1p() / 2, counts.clamp(max=1) - 0.5, silence / 2 - 1], 2).flatten(1)


class SeriesNetwork(nn.Module):
    """Gives each member's logits, or its values on the targets' standard scale: (N, members, outputs)."""

    def __init__(self, settings: TimeseriesSettings, facts: Mapping[str, Any]) -> None:
        super().__init__()
        keys = channel_names(facts["variables"], static=False)
        self.summary: Attention | SimTA
        if settings.model == "simta":
            self.summary, layers = (
                SimTA(_modalities(facts["variables"], settings.modalities or {}), settings.width, settings.layers),
                1,
            )
        else:
            self.summary, layers = Attention(len(keys), facts["clock"]), settings.layers
        width = self.summary.width + 2 * (len(channel_names(facts["variables"], static=True)) + 1 + settings.waves)
        sizes = [width, *[settings.width] * layers, len(facts["classes"] or facts["label"])]
        self.members, self.dropout, self.waves = settings.members, settings.dropout, settings.waves
        self.layers = nn.ModuleList(_Linears(settings.members, *pair) for pair in pairwise(sizes))
        for layer in self.layers.children() if settings.init != "default" else ():
            _, before, after = (weight := layer.get_parameter("weight")).shape
            nn.init.normal_(weight, std=(2 / (before + after * (settings.init == "xavier"))) ** 0.5)

    def forward(self, ages: Tensor, values: Tensor, static: Tensor) -> Tensor:
        with torch.autocast(ages.device.type, enabled=False):  # times need their digits
            angles = static[:, -1:] * torch.arange(1, self.waves + 1, device=ages.device)
            known = static.nan_to_num(), static.isnan(), angles.sin(), angles.cos()
            features = torch.cat([self.summary(ages, values), *known], 1)
        hidden = features.expand(self.members, -1, -1)
        for place, layer in enumerate(self.layers):
            hidden = layer(
                functional.dropout(functional.gelu(hidden) if place else hidden, self.dropout, self.training)
            )
        return hidden.transpose(0, 1).float()


class _Linears(nn.Module):
    """A linear layer for each member, in one product."""

    def __init__(self, members: int, before: int, after: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, before, after).uniform_(-1, 1) / before**0.5)
        self.bias = nn.Parameter(torch.zeros(members * after))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.view(inputs.shape[0], 1, -1), inputs, self.weight)


class Objective:
    """Members learn each by itself, and are scored together."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._scales = None if facts["classes"] else torch.tensor(facts["target_scales"])

    def __call__(self, model: nn.Module, batch: Series) -> treadle.Result:
        outputs = model(batch.ages, batch.values, batch.static)
        answers = self._answers(outputs.detach())
        if self._scales is None:
            own = outputs.log_softmax(2).gather(2, batch.target[:, None, None].expand(-1, outputs.shape[1], 1))
            loss = -own.mean() if model.training else (math.log(own.shape[1]) - own.logsumexp(1)).mean()
            return treadle.Result(loss, answers, batch.target, per_sample=-own.detach().mean((1, 2)))
        target, is_known = (batch.target - self._scales[0]) / self._scales[1], ~batch.target.isnan()
        errors = (
            (outputs if model.training else outputs.mean(1, keepdim=True)) - target.nan_to_num()[:, None]
        ).square()
        errors, count = errors.mean(1) * is_known, is_known.sum()
        each = errors.detach().sum(1) / is_known.sum(1).clamp(min=1)
        return treadle.Result(errors.sum() / count.clamp(min=1), answers, batch.target, count, per_sample=each)

    def answer(self, model: nn.Module, batch: Series) -> Tensor:
        """The classes' probabilities, or the values."""
        return self._answers(model(batch.ages, batch.values, batch.static))

    def _answers(self, outputs: Tensor) -> Tensor:
        if self._scales is None:
            return outputs.softmax(2).mean(1)
        self._scales = self._scales.to(outputs.device)
        return outputs.mean(1) * self._scales[1] + self._scales[0]


def _modalities(variables: Mapping[str, Any], named: Mapping[str, Sequence[str]]) -> list[list[int]]:
    """Channels that are in none make one more."""
    keys = channel_names(variables, static=False)
    key_of = VariableKeys({key: entry["name"] for key, entry in variables.items()})
    for name in (name for own in named.values() for name in own if key_of(name) not in keys):
        raise SettingError(f"modalities names {name!r}, which is no variable that changes.{nearest(name, keys)}")
    groups = [[n for n, key in enumerate(keys) if key in map(key_of, own)] for own in named.values()]
    rest = [n for n in range(len(keys)) if not any(n in group for group in groups)]
    return [group for group in [*groups, rest] if group]
