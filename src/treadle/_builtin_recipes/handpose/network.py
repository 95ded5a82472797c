"""TriHorn-Net (Rezaei et al., 2023): an hourglass network that finds a hand's joints in 3D in a depth crop."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from treadle.vision import ImageNetwork
from treadle.vision.networks import conv_bn_relu

WIDTHS = {"narrow": 48, "trihorn": 256}
"""The channels of the hourglass, by the setting `model`."""
_DEPTH_FEATURES = 64


class TriHorn(ImageNetwork):
    """From crops (N, size, size) to joints (N, J, 3), in the crop's pixels and on its scale of depth.

    A joint's u and v are the soft argmax of its `position` map. Its depth comes from `features`, pooled by a blend of
    that map and its `attention` map.

    Args:
        num_joints: How many joints it finds.
        width: The channels of the hourglass.
        size: The crops' side in pixels.
    """

    def __init__(self, num_joints: int, width: int, size: int) -> None:
        super().__init__()
        levels = 4 if size > 32 else 3  # BatchNorm cannot train on one cell of one sample
        stem_width = max(width // 4, 16)
        self.stem = nn.Sequential(
            *conv_bn_relu(1, stem_width, 2, 7), _Bottleneck(stem_width, width // 2), _Bottleneck(width // 2, width)
        )
        self.hourglass = nn.Sequential(_Hourglass(levels, width), nn.BatchNorm2d(width), nn.ReLU())
        self.position = _branch(width, num_joints)
        self.attention = _branch(width, num_joints)
        self.features = _branch(width, _DEPTH_FEATURES)
        self.sharpness = nn.Parameter(torch.ones(num_joints))
        self.blend = nn.Parameter(torch.full((num_joints,), 0.5))
        self.depth = nn.Linear(_DEPTH_FEATURES, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, crops: Tensor) -> Tensor:
        inputs = (crops[..., None] - 1).permute(0, 3, 1, 2)  # the background becomes 0, like the padding
        maps = self.hourglass(self.stem(inputs))
        position = self.position(maps).flatten(2).float()  # (N, J, cells)
        attention = self.attention(maps).flatten(2).float()
        features = self.features(maps).flatten(2).float()
        sharpness = self.sharpness[:, None]
        blend = self.blend[:, None]
        side = maps.shape[2]
        with torch.autocast(crops.device.type, enabled=False):
            heatmaps = _softmax(sharpness * position).unflatten(2, (side, side))
            cell_centres = (torch.arange(side, device=crops.device) + 0.5) * (crops.shape[1] / side) - 0.5
            pooled = _softmax(sharpness * (blend * attention + (1 - blend) * position)) @ features.mT
            u = heatmaps.sum(2) @ cell_centres
            v = heatmaps.sum(3) @ cell_centres
            return torch.stack([u, v, self.depth(pooled)[..., 0]], 2)

    def head(self) -> nn.Module:
        """Return the whole network, which has no pretrained backbone."""
        return self

    def bare(self) -> nn.Module:
        return self


class _Bottleneck(nn.Module):
    """A residual block with the activation before each convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        inner_channels = out_channels // 2
        self.path = nn.Sequential(
            nn.BatchNorm2d(in_channels),
            nn.ReLU(),
            *conv_bn_relu(in_channels, inner_channels, kernel=1),
            *conv_bn_relu(inner_channels, inner_channels),
            nn.Conv2d(inner_channels, out_channels, 1),
        )
        self.skip = nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return self.path(maps) + self.skip(maps)


class _Hourglass(nn.Module):
    """Halves the maps' size `levels` times and doubles it again, with a skip connection at each size."""

    def __init__(self, levels: int, width: int) -> None:
        super().__init__()
        inner = _Hourglass(levels - 1, width) if levels > 1 else _Bottleneck(width, width)
        self.across = _Bottleneck(width, width)
        self.down = nn.Sequential(nn.MaxPool2d(2), _Bottleneck(width, width), inner, _Bottleneck(width, width))

    def forward(self, maps: Tensor) -> Tensor:
        return self.across(maps) + functional.interpolate(self.down(maps), scale_factor=2.0)


def _branch(width: int, out_channels: int) -> nn.Module:
    return nn.Sequential(_Bottleneck(width, width), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, out_channels, 1))


def _softmax(logits: Tensor) -> Tensor:
    """Return a softmax over the cells, without the tiny probabilities that are slow on a CPU."""
    return (logits - logits.detach().amax(2, keepdim=True)).clamp(min=-40).softmax(2)
