"""Networks that answer with maps: a backbone's features at each stride, and a light decoder that joins them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from treadle._vision.networks import ImageNetwork, Normalize, convolution, sparing_batchnorm, timm_config, timm_model
from treadle.errors import SettingError

MULTIPLE = 32
"""What the sides of an input must be a multiple of."""


class MapNetwork(ImageNetwork):
    """From uint8 (N, H, W, bands) to maps (N, channels, height, width)."""

    def __init__(self, name: str, bands: int, backbone: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.normalize, self.backbone, self.decoder = Normalize.for_model(name, bands), backbone, decoder
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        with sparing_batchnorm(self, images):
            return self.decoder(self.backbone(self.normalize(images))).contiguous()

    def head(self) -> nn.Module:
        """With other bands than red, green and blue, the first layer has to learn them."""
        first = next(layer for layer in self.backbone.modules() if isinstance(layer, nn.Conv2d))
        return self.decoder if first.in_channels == 3 else nn.ModuleList([first, self.decoder])

    def bare(self) -> nn.Module:
        return getattr(self.backbone, "model", self.backbone)  # segmentation-models-pytorch wraps it


def backbone(name: str, bands: int, image_size: int, *, pretrained: bool) -> tuple[nn.Module, dict[int, int]]:
    """A module that gives a list of maps, finest first; and the stride and width of each."""
    if name == "small":
        return _Small(bands), {2 << level: width for level, width in enumerate(_Small.WIDTHS)}
    network = feature_maps(name, image_size, pretrained=pretrained, in_chans=bands)
    strides = network.feature_info.reduction()
    if strides != [2 * stride for stride in [strides[0] // 2, *strides[:-1]]] or not strides[0] <= 4 < strides[-1]:
        raise SettingError(f"model={name} gives maps at the strides {strides}. This recipe needs 4, 8, 16 and so on.")
    return network, dict(zip(strides, network.feature_info.channels(), strict=True))


def feature_maps(name: str, image_size: int, *, pretrained: bool, **options: Any) -> Any:
    """A timm model that gives a list of maps, each (N, channels, height, width)."""
    require_convolutional(name)
    network = timm_model(name, image_size, pretrained=pretrained, features_only=True, **options)
    if getattr(network, "output_fmt", None) == "NHWC":
        raise SettingError(f"model={name} gives its maps with the channels last. Choose another, such as resnet34.")
    return network


def require_convolutional(name: str) -> None:
    if getattr(timm_config(name), "fixed_input_size", False):
        raise SettingError(f"model={name} takes images of one size only. Choose a convolutional one, such as resnet34.")


class SkipDecoder(nn.Module):
    """From the coarsest map up to `stride`: enlarge, add the backbone's map of that size, and convolve."""

    def __init__(self, levels: dict[int, int], stride: int, width: int) -> None:
        """`width` is that at stride 4. It grows by half with each coarser level, and halves at stride 2."""
        super().__init__()
        strides = [each for each in reversed(levels) if each >= stride]
        widths = [width // 2 if each < 4 else width * each.bit_length() // 2 - width // 2 for each in strides]
        inner = [*widths[1:], widths[-1]]
        self.width, self.stride = widths[-1], strides[-1]
        self.skips = nn.ModuleList(
            nn.Sequential(*convolution(levels[each], own, kernel=1)[:2])
            for each, own in zip(strides, widths, strict=True)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), *convolution(own, after)[:2]) for own, after in zip(widths, inner, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        above: Any = None
        for skip, block, features in zip(self.skips, self.blocks, reversed(maps), strict=False):
            joined = skip(features)
            if above is not None:
                joined = joined + interpolate(above, joined.shape[2:], mode="bilinear")
            above = block(joined)
        return torch.relu(above)


class _Small(nn.Module):
    WIDTHS = (16, 24, 48, 64)

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(*convolution(before, after, 2), *convolution(after, after))
            for before, after in zip((bands, *self.WIDTHS), self.WIDTHS, strict=False)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]
