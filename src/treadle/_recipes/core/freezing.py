"""Which of a backbone's layers are held still, and that none of them is held at random weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from treadle import callbacks
from treadle._recipes.core.settings import Settings
from treadle._recipes.image.settings import ImageSettings
from treadle.errors import SettingError

_BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def freezes(model: nn.Module, head: nn.Module, settings: ImageSettings) -> list[callbacks.Freeze]:
    layers = list(_backbone_layers(model, head))
    found = []
    if frozen := layers[: round(settings.freeze * len(layers))]:
        found.append(callbacks.Freeze(*frozen, epochs=settings.freeze_epochs))
    if settings.freeze_bn and layers:
        found.append(callbacks.Freeze(*layers, batchnorm_only=True, epochs=settings.freeze_epochs))
    return found


@contextmanager
def filling_frozen_layers(model: nn.Module, head: nn.Module, settings: Settings) -> Iterator[None]:
    """Around the loading of `init_from`, which is refused unless it gives weights to every layer that is frozen."""
    frozen = _frozen_layers(model, head, settings)
    for layer in frozen.values():
        for tensor in _learned(layer):
            tensor.detach().fill_(torch.nan)  # a loaded value may equal the initial one, but not this
    yield
    left = [name for name, layer in frozen.items() if any(tensor.isnan().any() for tensor in _learned(layer))]
    if left:
        assert isinstance(settings, ImageSettings)
        raise SettingError(
            f"init_from={settings.init_from} has no weights that fit {len(left)} of the {len(frozen)} frozen layers of "
            f"model={settings.model}, such as {left[0]}, so they would stay random. Give the model and the recipe that "
            "those weights were trained with, or train every layer with freeze=0 freeze_bn=false."
        )


def _frozen_layers(model: nn.Module, head: nn.Module, settings: Settings) -> dict[str, nn.Module]:
    if not isinstance(settings, ImageSettings) or settings.freeze_epochs == 0:
        return {}
    layers = _backbone_layers(model, head)
    count = round(settings.freeze * len(layers))
    return {
        name: layer
        for place, (name, layer) in enumerate(layers.items())
        if place < count or (settings.freeze_bn and isinstance(layer, _BATCHNORMS))
    }


def _backbone_layers(model: nn.Module, head: nn.Module) -> dict[str, nn.Module]:
    """Those with weights of their own and none in their children, from the input on."""
    in_head = set(head.modules())
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer not in in_head and len(list(layer.parameters())) == len(list(layer.parameters(recurse=False))) > 0
    }


def _learned(layer: nn.Module) -> list[Tensor]:
    statistics = [buffer for name, buffer in layer.named_buffers(recurse=False) if name.startswith("running_")]
    return [*layer.parameters(), *statistics]
