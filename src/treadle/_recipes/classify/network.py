"""The classifier: a timm model, or a small network that needs no download."""

from typing import Any

import torch
from torch import Tensor, nn

from treadle._recipes.image.first_layer import with_first_layer
from treadle._vision.networks import ImageNetwork, Normalize, convolution, sparing_batchnorm, timm_config, timm_model


class Classifier(ImageNetwork):
    def __init__(self, name: str, classes: int, image_size: int, bands: int = 3, *, pretrained: bool) -> None:
        super().__init__()
        network: Any
        if name == "small":
            network = _Small(classes, image_size, bands)
        else:
            network = timm_model(name, image_size, pretrained=pretrained, num_classes=classes, in_chans=bands)
        self.normalize = Normalize.for_model(name, bands)
        self.network = network.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        with sparing_batchnorm(self, images):
            return self.network(self.normalize(images))

    def head(self) -> nn.Module:
        head = self.network.get_classifier()
        head = nn.ModuleList(head) if isinstance(head, tuple) else head
        return with_first_layer(head, self.network, len(self.normalize.mean))

    def bare(self) -> nn.Module:
        return self.network


def takes_only_squares(name: str) -> bool:
    """A model such as a vision transformer is built for one size."""
    return name != "small" and getattr(timm_config(name), "fixed_input_size", False)


class _Small(nn.Module):
    """Pairs of convolutions that halve the image until about 4 pixels are left."""

    def __init__(self, classes: int, image_size: int, bands: int) -> None:
        super().__init__()
        layers, width = convolution(bands, 16, 1), 16
        for _ in range(min(max((image_size // 4).bit_length() - 1, 1), 5)):
            wider = min(2 * width, 256)
            layers += convolution(width, wider, 2) + convolution(wider, wider, 1)
            width = wider
        self.features, self.classifier = nn.Sequential(*layers), nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images).mean((2, 3)))

    def get_classifier(self) -> nn.Module:
        return self.classifier
