"""The classifier: a timm model, or a small network that needs no download."""

from typing import Any

import torch
from torch import Tensor, nn

from treadle.vision import ImageNetwork
from treadle.vision.networks import Normalize, conv_bn_relu, timm_model


class Classifier(ImageNetwork):
    """Maps uint8 images of shape (batch, height, width, bands) to logits of shape (batch, classes).

    Args:
        name: A timm model's name, or `small`.
        num_classes: The number of logits.
        image_size: The input's shorter side.
        bands: The input's channels.
        pretrained: Whether to load the timm model's pretrained weights.
    """

    def __init__(self, name: str, num_classes: int, image_size: int, bands: int = 3, *, pretrained: bool) -> None:
        super().__init__()
        network: Any  # timm's models share `get_classifier`, but no base class
        if name == "small":
            network = _Small(num_classes, image_size, bands)
        else:
            network = timm_model(name, image_size, pretrained=pretrained, num_classes=num_classes, in_chans=bands)
        self.normalize = Normalize.for_model(name, bands)
        self.network = network.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        with self.allow_batch_of_one(images):
            return self.network(self.normalize(images))

    def head(self) -> nn.Module:
        """Return the layers that pretrained weights do not cover."""
        head = self.network.get_classifier()
        if isinstance(head, tuple):  # a distilled model has two classifiers
            head = nn.ModuleList(head)
        return self.with_first_layer(head, bands=len(self.normalize.mean))

    def bare(self) -> nn.Module:
        """Return the network without the normalisation, whose keys are those of a timm checkpoint."""
        return self.network


class _Small(nn.Module):
    """Pairs of convolutions that halve the image until about 4 pixels are left."""

    def __init__(self, num_classes: int, image_size: int, bands: int) -> None:
        super().__init__()
        num_halvings = (image_size // 4).bit_length() - 1
        num_stages = min(max(num_halvings, 1), 5)
        channels = 16
        layers = conv_bn_relu(bands, channels, stride=1)
        for _ in range(num_stages):
            out_channels = min(2 * channels, 256)
            layers += conv_bn_relu(channels, out_channels, stride=2)
            layers += conv_bn_relu(out_channels, out_channels, stride=1)
            channels = out_channels
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(channels, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.features(images).mean((2, 3))
        return self.classifier(pooled)

    def get_classifier(self) -> nn.Module:
        return self.classifier
