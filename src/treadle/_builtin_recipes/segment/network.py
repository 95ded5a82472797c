"""The segmentation network: a timm backbone with a light decoder, or with one of segmentation-models-pytorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cross_entropy, interpolate

from treadle.errors import SettingError
from treadle.vision import ImageNetwork
from treadle.vision.networks import (
    ClosedForm,
    MapNetwork,
    Normalize,
    SkipDecoder,
    fit_classifier,
    make_backbone,
    timm_model,
)

from .settings import SegmentSettings

_LIGHT_DECODER_STRIDE = 4
_PATCH_STRIDE = 16
_PATCHES_PER_CROP = 100
_GOLDEN_RATIO = 1.618034
_MAX_CROPS_TO_FIT = 300
_PROBE_GAIN = 0.05
"""Adam moves each of the probe's many weights alike. This keeps a step from undoing the closed-form fit."""


class Segmenter(MapNetwork):
    """From images (N, height, width, bands) to logits (N, classes, height, width). The sides are multiples of 32.

    Args:
        settings: Name the backbone and the decoder.
        num_classes: The output channels.
        bands: The input channels.
        pretrained: Whether to load the backbone's pretrained weights.
    """

    def __init__(self, settings: SegmentSettings, num_classes: int, bands: int, *, pretrained: bool) -> None:
        if settings.decoder == "light":
            backbone, levels = make_backbone(settings.model, bands, settings.image_size, pretrained=pretrained)
            decoder = SkipDecoder(levels, _LIGHT_DECODER_STRIDE, settings.width)
            head: nn.Module = nn.Sequential(decoder, nn.Conv2d(decoder.width, num_classes, 1))
            if settings.uses_transformer():
                head = _ProbeAndDecoder(levels[_PATCH_STRIDE], decoder, num_classes)
        else:
            smp_model = _build_smp_model(settings, num_classes, bands, pretrained=pretrained)
            backbone = smp_model.encoder
            head = nn.Sequential(smp_model.decoder, smp_model.segmentation_head)
        super().__init__(settings.model, bands, backbone, head)

    def forward(self, images: Tensor) -> Tensor:
        logits = super().forward(images)
        size = images.shape[1:3]
        return logits if logits.shape[2:] == size else interpolate(logits, size, mode="bilinear")

    def closed_form(self) -> ClosedForm | None:
        """Return the fit of each patch's shares of the classes to its token."""
        if not isinstance(self.decoder, _ProbeAndDecoder):
            return None
        probe = self.decoder.probe
        correction = self.decoder.correction

        def features(model: Segmenter, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
            images, classes = batch
            tokens = model.backbone(model.normalize(images))[-1]
            is_class = classes[:, None] == torch.arange(probe.out_channels, device=classes.device)[:, None, None]
            shares = avg_pool2d(is_class.float(), _PATCH_STRIDE).flatten(2).mT  # (crops, patches, classes)
            scattered = torch.arange(shares.shape[1], device=shares.device) * _GOLDEN_RATIO % 1
            priorities = (shares.sum(2) > 0) + scattered  # the labelled patches first
            chosen = priorities.topk(min(_PATCHES_PER_CROP, shares.shape[1])).indices[..., None]
            return tokens.flatten(2).mT.take_along_dim(chosen, 1), shares.take_along_dim(chosen, 1)

        def fit(tokens: Tensor, shares: Tensor) -> None:
            for param in correction.parameters():
                nn.init.zeros_(param)
            labelled = shares.sum(2)
            if (is_used := labelled > 0).any():
                fit_classifier(
                    probe, tokens[is_used], shares[is_used] / labelled[is_used][:, None], cross_entropy, _PROBE_GAIN
                )

        return ClosedForm(features, fit, _MAX_CROPS_TO_FIT, has_weights=bool(probe.weight.any()))


class PixelClassifier(ImageNetwork):
    """A perceptron on each pixel's bands. Of tiny samples, a network that saw more would learn the surroundings.

    Args:
        num_classes: The output channels.
        bands: The input channels.
        width: The channels of its two hidden layers.
    """

    def __init__(self, num_classes: int, bands: int, width: int) -> None:
        super().__init__()
        self.normalize = Normalize.for_model("small", bands)
        self.layers = nn.Sequential(
            nn.Conv2d(bands, width, 1),
            nn.ReLU(),
            nn.Conv2d(width, width, 1),
            nn.ReLU(),
            nn.Conv2d(width, num_classes, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(self.normalize(images)).contiguous()

    def head(self) -> nn.Module:
        return self

    def bare(self) -> nn.Module:
        return self


class _ProbeAndDecoder(nn.Module):
    """A linear classifier of a transformer's patches, and a decoder that learns to correct and sharpen its logits."""

    def __init__(self, channels: int, decoder: SkipDecoder, num_classes: int) -> None:
        super().__init__()
        self.probe = nn.Conv2d(channels, num_classes, 1)
        self.decoder = decoder
        self.correction = nn.Conv2d(decoder.width, num_classes, 1)
        for param in (*self.probe.parameters(), *self.correction.parameters()):
            nn.init.zeros_(param)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        correction = self.correction(self.decoder(maps))
        coarse = self.probe(maps[-1]).float() * _PROBE_GAIN
        return correction + interpolate(coarse, correction.shape[2:], mode="bilinear")


def _build_smp_model(settings: SegmentSettings, num_classes: int, bands: int, *, pretrained: bool) -> Any:
    """Return a model of segmentation-models-pytorch, which has no type hints, with a timm backbone as its encoder."""
    import segmentation_models_pytorch as smp

    if settings.model == "small":
        raise SettingError(f"decoder={settings.decoder} needs one of timm's models, such as model=resnet18.")

    def create(name: str, *, pretrained: bool, **_: object) -> nn.Module:
        return smp.create_model(settings.decoder, f"tu-{name}", pretrained or None, bands, num_classes)

    return timm_model(settings.model, settings.image_size, pretrained=pretrained, create=create, features_only=True)
