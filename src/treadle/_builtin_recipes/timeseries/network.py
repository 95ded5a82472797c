"""The model: attention pooling or SimTA summarises the series, and an ensemble of small MLPs predicts from it."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.errors import SettingError, did_you_mean

from .encoding import channel_names
from .facts import Encodings, TimeseriesFacts
from .settings import TimeseriesSettings
from .simta import SimTA
from .variable_keys import VariableKeys

_INITIAL_HEADS = (  # the weight of an observation's value and of its age in the head's logit
    (0, 0),  # the mean
    (4, 0),  # the highest
    (-4, 0),  # the lowest
    (0, -30),  # the last
    (0, -2),  # the recent
    (0, 10),  # the first
)
_NUM_COUNT_FEATURES = 3  # how often a channel was observed, whether it was, and how long ago
_MAX_AGE = 4  # in standard deviations of the times


class AttentionPooling(nn.Module):
    """Summarises each channel by heads that attend over its observations, by their values and their ages.

    The heads start as the mean, the highest, the lowest, the last, the recent and the first, and learn from there.

    Args:
        num_channels: The number of time-varying channels.
        time_scales: The fact `clock`, by which ages are standardised.
    """

    def __init__(self, num_channels: int, time_scales: Mapping[str, float]) -> None:
        super().__init__()
        self.initial_weights: Tensor
        initial_weights = torch.tensor(_INITIAL_HEADS, dtype=torch.float32).T[:, None]  # (2, 1, heads)
        self.register_buffer("initial_weights", initial_weights, persistent=False)
        self.changes = nn.Parameter(torch.zeros(2, num_channels, len(_INITIAL_HEADS)))  # added to the initial weights
        self.width = num_channels * (len(_INITIAL_HEADS) + _NUM_COUNT_FEATURES)
        self._age_scale = time_scales["gap"] / (time_scales.get("age") or time_scales["spread"] or 1)

    def forward(self, ages: Tensor, values: Tensor) -> Tensor:
        is_observed = ~values.isnan().mT  # (N, channels, steps)
        values = values.nan_to_num().mT
        ages = (ages * self._age_scale)[:, None].expand_as(is_observed)
        value_weights, age_weights = (self.initial_weights + self.changes)[..., None]
        logits = value_weights * values[:, :, None] + age_weights * ages[:, :, None]  # (N, channels, heads, steps)
        logits = logits.masked_fill(~is_observed[:, :, None], -1e9)
        attention = (logits - logits.detach().amax(3, keepdim=True)).clamp(min=-40).softmax(3)
        counts = is_observed.sum(2, keepdim=True)
        last_age = ages.masked_fill(~is_observed, _MAX_AGE).amin(2, keepdim=True).clamp(max=_MAX_AGE)
        pooled = (attention * values[:, :, None]).sum(3)
        return torch.cat([pooled, counts.log1p() / 2, counts.clamp(max=1) - 0.5, last_age / 2 - 1], 2).flatten(1)


class SeriesNetwork(nn.Module):
    """Joins a summary of the series with the static channels, and feeds them to an ensemble of MLPs.

    It returns (N, members, outputs): each member's logits, or its predictions of the standardised targets.
    """

    def __init__(self, settings: TimeseriesSettings, facts: TimeseriesFacts) -> None:
        super().__init__()
        encodings = facts["variables"]
        self.num_members = settings.members
        self.dropout = settings.dropout
        self.num_waves = settings.waves
        self.summary: AttentionPooling | SimTA
        if settings.model == "simta":
            modalities = _channels_by_modality(encodings, settings.modalities or {})
            self.summary = SimTA(modalities, settings.width, settings.layers)
            num_hidden_layers = 1
        else:
            self.summary = AttentionPooling(len(channel_names(encodings, static=False)), facts["clock"])
            num_hidden_layers = settings.layers

        num_static = len(channel_names(encodings, static=True)) + 1  # with the time of the assessment
        num_features = self.summary.width + 2 * (num_static + settings.waves)
        num_outputs = len(facts["classes"] or facts["label"])
        sizes = [num_features, *[settings.width] * num_hidden_layers, num_outputs]
        layers = [_EnsembleLinear(settings.members, *in_and_out) for in_and_out in pairwise(sizes)]
        if settings.init != "default":
            for layer in layers:
                _, in_features, out_features = layer.weight.shape
                fan = in_features + out_features if settings.init == "xavier" else in_features
                nn.init.normal_(layer.weight, std=(2 / fan) ** 0.5)
        self.layers = nn.ModuleList(layers)

    def forward(self, ages: Tensor, values: Tensor, static: Tensor) -> Tensor:
        with torch.autocast(ages.device.type, enabled=False):  # times need float32's digits
            angles = static[:, -1:] * torch.arange(1, self.num_waves + 1, device=ages.device)
            static_features = [static.nan_to_num(), static.isnan(), angles.sin(), angles.cos()]
            features = torch.cat([self.summary(ages, values), *static_features], 1)
        hidden = features.expand(self.num_members, -1, -1)
        for index, layer in enumerate(self.layers):
            if index > 0:
                hidden = functional.gelu(hidden)
            hidden = layer(functional.dropout(hidden, self.dropout, self.training))
        return hidden.transpose(0, 1).float()


class _EnsembleLinear(nn.Module):
    """A linear layer for each member of the ensemble, in one batched product on (members, N, features)."""

    def __init__(self, num_members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        weight = torch.empty(num_members, in_features, out_features).uniform_(-1, 1) / in_features**0.5
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(num_members * out_features))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.view(inputs.shape[0], 1, -1), inputs, self.weight)


def _channels_by_modality(encodings: Encodings, modalities: Mapping[str, Sequence[str]]) -> list[list[int]]:
    """Return the indices of each modality's channels. Channels that are in none make one more modality."""
    channel_keys = channel_names(encodings, static=False)
    variable_key = VariableKeys({key: encoding["name"] for key, encoding in encodings.items()})
    groups = []
    for names in modalities.values():
        for name in names:
            if variable_key(name) not in channel_keys:
                suggestion = did_you_mean(name, [encodings[key]["name"] for key in channel_keys])
                raise SettingError(f"modalities names {name!r}, which is no variable that changes.{suggestion}")
        keys = set(map(variable_key, names))
        groups.append([channel for channel, key in enumerate(channel_keys) if key in keys])
    rest = [channel for channel in range(len(channel_keys)) if not any(channel in group for group in groups)]
    return [group for group in [*groups, rest] if group]
