"""The segmenter: a timm backbone under our light decoder, or under one of segmentation-models-pytorch."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import interpolate

from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision import pyramid
from treadle._vision.networks import built, current_name
from treadle.errors import SettingError


class Segmenter(pyramid.MapNetwork):
    """Gives logits of the input's height and width, which are multiples of 32."""

    def __init__(self, settings: SegmentSettings, classes: int, bands: int, *, pretrained: bool) -> None:
        if settings.decoder == "light":
            backbone, levels = pyramid.backbone(settings.model, bands, settings.image_size, pretrained=pretrained)
            decoder = pyramid.SkipDecoder(levels, 4, settings.width)
            layers = [decoder, nn.Conv2d(decoder.width, classes, 1)]
        else:
            whole = _by_name(settings, classes, bands, pretrained=pretrained)
            backbone, layers = whole.encoder, [whole.decoder, whole.segmentation_head]
        super().__init__(settings.model, bands, backbone, nn.Sequential(*layers))

    def forward(self, images: Tensor) -> Tensor:
        logits, size = super().forward(images), images.shape[1:3]
        return logits if logits.shape[2:] == size else interpolate(logits, size, mode="bilinear")


def _by_name(settings: SegmentSettings, classes: int, bands: int, *, pretrained: bool) -> Any:
    import segmentation_models_pytorch as smp

    if settings.model == "small":
        raise SettingError(f"decoder={settings.decoder} needs one of timm's models, such as model=resnet18.")
    pyramid.require_convolutional(settings.model)

    def make(weights: bool) -> Any:
        return smp.create_model(settings.decoder, f"tu-{current_name(settings.model)}", weights or None, bands, classes)

    return built(make, settings.model, settings.image_size, pretrained)
