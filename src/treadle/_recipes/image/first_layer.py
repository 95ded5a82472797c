"""The layer that meets the image's bands."""

from torch import nn


def with_first_layer(head: nn.Module, backbone: nn.Module, bands: int) -> nn.Module:
    """With other bands than red, green and blue, the first layer has to learn them, as the head does."""
    first = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    return head if first is None or bands == 3 else nn.ModuleList([first, head])
