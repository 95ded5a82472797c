"""Freezing a backbone's layers for fine-tuning, and making sure that none is frozen at random weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from treadle import callbacks
from treadle._recipes.core.settings import Settings
from treadle._recipes.image.settings import ImageSettings
from treadle._vision.transformer import TransformerBackbone
from treadle.errors import SettingError

_BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def freeze_callbacks(model: nn.Module, head: nn.Module, settings: ImageSettings) -> list[callbacks.Freeze]:
    """Return the callbacks that carry out the settings `freeze`, `freeze_bn` and `freeze_epochs`."""
    layer_names = list(_backbone_layers(model, head))
    frozen_names = layer_names[: round(settings.freeze * len(layer_names))]
    if transformers := transformers_in(model):
        frozen_names = _frozen_transformer_parts(transformers, settings.freeze)
    freezes = []
    if frozen_names:
        freezes.append(callbacks.Freeze(*frozen_names, epochs=settings.freeze_epochs))
    if settings.freeze_bn and layer_names:
        freezes.append(callbacks.Freeze(*layer_names, batchnorm_only=True, epochs=settings.freeze_epochs))
    return freezes


def transformers_in(model: nn.Module) -> dict[str, TransformerBackbone]:
    """Return a model's transformer backbones, by their names."""
    return {name: module for name, module in model.named_modules() if isinstance(module, TransformerBackbone)}


def _frozen_transformer_parts(transformers: Mapping[str, TransformerBackbone], share: float) -> list[str]:
    return [f"{name}.{part}" for name, backbone in transformers.items() for part in backbone.frozen_parts(share)]


@contextmanager
def requiring_weights_for_frozen_layers(model: nn.Module, head: nn.Module, settings: Settings) -> Iterator[None]:
    """Wrap the loading of `init_from`, and raise `SettingError` unless it gives weights to every frozen layer."""
    frozen = _frozen_layers(model, head, settings)
    for layer in frozen.values():
        for tensor in _learned_tensors(layer):
            tensor.detach().fill_(torch.nan)  # a loaded value may equal the initial one, but not this
    yield
    unloaded = [name for name, layer in frozen.items() if _has_nan(layer)]
    if unloaded:
        assert isinstance(settings, ImageSettings)
        raise SettingError(
            f"init_from={settings.init_from} has no weights that fit {len(unloaded)} of the {len(frozen)} frozen "
            f"layers of model={settings.model}, such as {unloaded[0]}, so they would stay random. Give the model and "
            "the recipe that those weights were trained with, or train every layer with freeze=0 freeze_bn=false."
        )


def _frozen_layers(model: nn.Module, head: nn.Module, settings: Settings) -> dict[str, nn.Module]:
    if not isinstance(settings, ImageSettings) or settings.freeze_epochs == 0:
        return {}
    layers = _backbone_layers(model, head)
    if transformers := transformers_in(model):
        prefixes = tuple(f"{part}." for part in _frozen_transformer_parts(transformers, settings.freeze))
        return {name: layer for name, layer in layers.items() if f"{name}.weight.".startswith(prefixes)}
    num_frozen = round(settings.freeze * len(layers))
    frozen = {}
    for index, (name, layer) in enumerate(layers.items()):
        if index < num_frozen or (settings.freeze_bn and isinstance(layer, _BATCHNORMS)):
            frozen[name] = layer
    return frozen


def _backbone_layers(model: nn.Module, head: nn.Module) -> dict[str, nn.Module]:
    """Return the layers outside the head that have parameters, and none in their children, from the input on."""
    in_head = set(head.modules())
    layers = {}
    for name, layer in model.named_modules():
        num_direct = len(list(layer.parameters(recurse=False)))
        if layer not in in_head and num_direct > 0 and num_direct == len(list(layer.parameters())):
            layers[name] = layer
    return layers


def _learned_tensors(layer: nn.Module) -> list[Tensor]:
    statistics = [buffer for name, buffer in layer.named_buffers(recurse=False) if name.startswith("running_")]
    return [*layer.parameters(), *statistics]


def _has_nan(layer: nn.Module) -> bool:
    return any(tensor.isnan().any() for tensor in _learned_tensors(layer))
