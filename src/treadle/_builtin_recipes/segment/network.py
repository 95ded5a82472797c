"""The segmentation network: a timm backbone with a light decoder, or with one of segmentation-models-pytorch."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import interpolate

from treadle.errors import SettingError
from treadle.vision.networks import MapNetwork, SkipDecoder, make_backbone, timm_model

from .settings import SegmentSettings

_LIGHT_DECODER_STRIDE = 4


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
            head = nn.Sequential(decoder, nn.Conv2d(decoder.width, num_classes, 1))
        else:
            smp_model = _build_smp_model(settings, num_classes, bands, pretrained=pretrained)
            backbone = smp_model.encoder
            head = nn.Sequential(smp_model.decoder, smp_model.segmentation_head)
        super().__init__(settings.model, bands, backbone, head)

    def forward(self, images: Tensor) -> Tensor:
        logits = super().forward(images)
        size = images.shape[1:3]
        return logits if logits.shape[2:] == size else interpolate(logits, size, mode="bilinear")


def _build_smp_model(settings: SegmentSettings, num_classes: int, bands: int, *, pretrained: bool) -> Any:
    """Return a model of segmentation-models-pytorch, which has no type hints, with a timm backbone as its encoder."""
    import segmentation_models_pytorch as smp

    if settings.model == "small":
        raise SettingError(f"decoder={settings.decoder} needs one of timm's models, such as model=resnet18.")

    def create(name: str, *, pretrained: bool, **_: object) -> nn.Module:
        return smp.create_model(settings.decoder, f"tu-{name}", pretrained or None, bands, num_classes)

    return timm_model(settings.model, settings.image_size, pretrained=pretrained, create=create, features_only=True)
