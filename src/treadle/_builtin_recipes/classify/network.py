"""The classifier: a linear layer on a transformer, a timm model, or a small network that needs no download."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from treadle.vision import ImageNetwork
from treadle.vision.networks import ClosedForm, Normalize, TransformerBackbone, conv_bn_relu, fit_classifier, timm_model

from .settings import ClassifySettings

_PROBE_GAIN = 0.02
"""Adam moves each of the probe's many weights alike. This keeps a step from undoing the closed-form fit."""
_MAX_IMAGES_TO_FIT = 20_000
_LEAST_RELATIVE_STD = 0.05
_LEAST_SMOOTHING_TO_FIT = 0.02
"""Without any, a fit that parts its classes would be scaled without bound."""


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


class LinearProbe(ImageNetwork):
    """A vision transformer, and a linear layer on its standardised features. It maps images as `Classifier` does.

    Args:
        settings: Name the transformer, and give the label smoothing.
        num_classes: The number of logits.
        bands: The input's channels.
        pretrained: Whether to load the transformer's pretrained weights.
    """

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, settings: ClassifySettings, num_classes: int, bands: int, *, pretrained: bool) -> None:
        super().__init__()
        self._label_smoothing = settings.label_smoothing
        self.normalize = Normalize.for_model(settings.model, bands)
        self.backbone = TransformerBackbone(settings.model, bands, pretrained=pretrained, quarters=2)
        self.register_buffer("feature_mean", torch.zeros(self.backbone.channels))
        self.register_buffer("feature_std", torch.ones(self.backbone.channels))
        self.classifier = nn.Linear(self.backbone.channels, num_classes)
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(self.normalize(images)).float()
        with torch.autocast(features.device.type, enabled=False):
            return self.classifier((features - self.feature_mean) / self.feature_std) * _PROBE_GAIN

    def head(self) -> nn.Module:
        return self.classifier

    def bare(self) -> nn.Module:
        return self.backbone.model

    def closed_form(self) -> ClosedForm | None:
        """Return the fit of a ridge regression to the labels."""
        return ClosedForm(
            lambda model, batch: (model.backbone(model.normalize(batch[0])), batch[1]),
            self._fit,
            _MAX_IMAGES_TO_FIT,
            has_weights=bool(self.classifier.weight.any()),
        )

    def _fit(self, features: Tensor, labels: Tensor) -> None:
        mean = features.mean(0)
        std = features.std(0)
        std = (std + _LEAST_RELATIVE_STD * std.mean()).clamp(min=1e-3)
        self.feature_mean.copy_(mean)
        self.feature_std.copy_(std)
        smoothing = max(self._label_smoothing, _LEAST_SMOOTHING_TO_FIT)

        def loss(logits: Tensor, targets: Tensor) -> Tensor:
            if labels.ndim == 1:
                return cross_entropy(logits, targets, label_smoothing=smoothing)
            return binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / 2)

        targets = one_hot(labels, self.classifier.out_features) if labels.ndim == 1 else labels
        fit_classifier(self.classifier, (features - mean) / std, targets.float(), loss, _PROBE_GAIN)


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
