"""Training a pretrained backbone's first convolution along with the head, for images that are not RGB."""

from torch import nn


def with_first_layer(head: nn.Module, backbone: nn.Module, bands: int) -> nn.Module:
    """Return the layers that are new to a pretrained model: the head, and perhaps the first convolution.

    With other bands than red, green and blue, the first convolution has to learn them, as the head learns its outputs.
    """
    if bands == 3:
        return head
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d):
            return nn.ModuleList([layer, head])
    return head
