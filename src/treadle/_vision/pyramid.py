"""Networks that output maps, as for segmentation and heatmaps: a backbone's feature pyramid, and a light decoder."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from treadle._vision.networks import ImageNetwork, Normalize, conv_bn_relu, timm_model
from treadle._vision.transformer import TransformerBackbone
from treadle._vision.transformer_names import is_transformer
from treadle.errors import SettingError


class MapNetwork(ImageNetwork):
    """From uint8 (N, H, W, bands) to maps (N, channels, height, width).

    Args:
        name: The backbone's name in timm, or `small`. It decides the normalisation.
        bands: How many the images have.
        backbone: Takes the normalised images.
        decoder: Turns what the backbone returns into the maps.
    """

    SIZE_MULTIPLE: ClassVar[int] = 32
    """What the sides of an input must be a multiple of."""

    def __init__(self, name: str, bands: int, backbone: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.normalize = Normalize.for_model(name, bands)
        self.backbone = backbone
        self.decoder = decoder
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Return the maps.

        Args:
            images: uint8 of shape (N, H, W, bands).
        """
        with self.allow_batch_of_one(images):
            return self.decoder(self.backbone(self.normalize(images))).contiguous()

    def head(self) -> nn.Module:
        """Return the decoder, and also the first layer if it has to learn other bands than red, green and blue."""
        if isinstance(self.backbone, TransformerPyramid):
            return nn.ModuleList([self.backbone.details, self.decoder])
        first_conv = next(layer for layer in self.backbone.modules() if isinstance(layer, nn.Conv2d))
        return self.decoder if first_conv.in_channels == 3 else nn.ModuleList([first_conv, self.decoder])

    def bare(self) -> nn.Module:
        if isinstance(self.backbone, TransformerPyramid):
            return self.backbone.transformer.model
        return getattr(self.backbone, "model", self.backbone)  # segmentation-models-pytorch wraps it


def make_backbone(name: str, bands: int, image_size: int, *, pretrained: bool) -> tuple[nn.Module, dict[int, int]]:
    """Return a module that gives a list of feature maps, finest first, and the channels of each map by its stride.

    Args:
        name: The name of a convolutional network or a plain vision transformer in timm, or `small`.
        bands: How many the images have.
        image_size: The side of a training crop.
        pretrained: Whether to load the published weights.
    """
    if name == "small":
        return _SmallBackbone(bands), {2 << level: width for level, width in enumerate(_SmallBackbone.WIDTHS)}
    if is_transformer(name):
        pyramid = TransformerPyramid(name, bands, pretrained=pretrained)
        return pyramid, pyramid.levels
    network = timm_model(name, image_size, pretrained=pretrained, features_only=True, in_chans=bands)
    strides = network.feature_info.reduction()
    each_doubles = strides[0] % 2 == 0 and all(coarser == 2 * finer for finer, coarser in pairwise(strides))
    if not each_doubles or not strides[0] <= 4 < strides[-1]:
        raise SettingError(f"model={name} gives maps at the strides {strides}. This recipe needs 4, 8, 16 and so on.")
    return network, dict(zip(strides, network.feature_info.channels(), strict=True))


class TransformerPyramid(nn.Module):
    """A transformer's map at stride 16, and maps at strides 4 and 8 from a few new convolutions, for the fine detail.

    Args:
        name: The transformer's name in timm.
        bands: How many the images have.
        pretrained: Whether to load the published weights.
    """

    def __init__(self, name: str, bands: int, *, pretrained: bool) -> None:
        super().__init__()
        self.transformer = TransformerBackbone(name, bands, pretrained=pretrained, quarters=3, stride=16)
        self.details = nn.ModuleList(
            [
                nn.Sequential(*conv_bn_relu(bands, 16, stride=2), *conv_bn_relu(16, 32, stride=2)),
                nn.Sequential(*conv_bn_relu(32, 48, stride=2)),
            ]
        )
        self.levels = {4: 32, 8: 48, 16: self.transformer.channels}

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the maps, finest first.

        Args:
            images: Normalised, of shape (N, bands, H, W).
        """
        finest = self.details[0](images)
        return [finest, self.details[1](finest), self.transformer(images)]


class SkipDecoder(nn.Module):
    """A decoder with skip connections. From the coarsest map on: upsample, add the backbone's map, and convolve.

    Its attributes `width` and `stride` are the channels and the stride of its output.

    Args:
        levels: The channels of the backbone's maps by their strides, finest first.
        stride: The finest stride to decode to.
        width: The channels at stride 4. Each coarser level has half of this more, and stride 2 has half of it.
    """

    def __init__(self, levels: dict[int, int], stride: int, width: int) -> None:
        super().__init__()
        strides = [level_stride for level_stride in reversed(levels) if level_stride >= stride]
        widths = [_width_at(level_stride, width) for level_stride in strides]
        self.width = widths[-1]
        self.stride = strides[-1]
        self.skips = nn.ModuleList(
            nn.Sequential(*_without_relu(conv_bn_relu(levels[level_stride], level_width, kernel=1)))
            for level_stride, level_width in zip(strides, widths, strict=True)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), *_without_relu(conv_bn_relu(in_channels, out_channels)))
            for in_channels, out_channels in pairwise([*widths, self.width])
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Return the decoded map, of shape (N, `width`, H / `stride`, W / `stride`).

        Args:
            maps: The backbone's, finest first.
        """
        decoded: Tensor | None = None
        for skip, block, features in zip(self.skips, self.blocks, reversed(maps), strict=False):
            joined = skip(features)
            if decoded is not None:
                joined = joined + interpolate(decoded, joined.shape[2:], mode="bilinear")
            decoded = block(joined)
        assert decoded is not None
        return torch.relu(decoded)


def _width_at(stride: int, width_at_stride_4: int) -> int:
    if stride < 4:
        return width_at_stride_4 // 2
    return width_at_stride_4 * stride.bit_length() // 2 - width_at_stride_4 // 2


def _without_relu(layers: list[nn.Module]) -> list[nn.Module]:
    return layers[:-1]


class _SmallBackbone(nn.Module):
    """The backbone of `model=small`. Each stage halves the size."""

    WIDTHS = (16, 24, 48, 64)

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(*conv_bn_relu(in_channels, out_channels, stride=2), *conv_bn_relu(out_channels, out_channels))
            for in_channels, out_channels in pairwise((bands, *self.WIDTHS))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = []
        features = images
        for stage in self.stages:
            features = stage(features)
            maps.append(features)
        return maps
