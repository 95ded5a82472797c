"""TriHorn-Net (Rezaei et al., 2023), and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import treadle
from treadle._recipes.handpose.dataset import Crop
from treadle._vision.networks import ImageNetwork, convolution

WIDTHS = {"narrow": 48, "trihorn": 256}
_DEPTH_FEATURES = 64


class TriHorn(ImageNetwork):
    """From crops (N, S, S) to joints (N, J, 3), in the crop's pixels and its scale of depth."""

    def __init__(self, joints: int, width: int, size: int) -> None:
        super().__init__()
        levels = 4 if size > 32 else 3  # BatchNorm cannot train on one cell of one sample
        quarter = max(width // 4, 16)
        self.stem = nn.Sequential(
            *convolution(1, quarter, 2, 7), _Bottleneck(quarter, width // 2), _Bottleneck(width // 2, width)
        )
        self.hourglass = nn.Sequential(_Hourglass(levels, width), nn.BatchNorm2d(width), nn.ReLU())
        self.position, self.attention, self.features = (
            nn.Sequential(_Bottleneck(width, width), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, count, 1))
            for count in (joints, joints, _DEPTH_FEATURES)
        )
        self.sharpness, self.blend = nn.Parameter(torch.ones(joints)), nn.Parameter(torch.full((joints,), 0.5))
        self.depth = nn.Linear(_DEPTH_FEATURES, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, crops: Tensor) -> Tensor:
        maps = self.hourglass(self.stem((crops[..., None] - 1).permute(0, 3, 1, 2)))  # the background pads as 0
        position, attention, features = (
            branch(maps).flatten(2).float() for branch in (self.position, self.attention, self.features)
        )
        sharpness, blend, side = self.sharpness[:, None], self.blend[:, None], maps.shape[2]
        with torch.autocast(crops.device.type, enabled=False):
            shares = _softmax(sharpness * position).unflatten(2, (side, side))
            pixels = (torch.arange(side, device=crops.device) + 0.5) * (crops.shape[1] / side) - 0.5
            pooled = _softmax(sharpness * (blend * attention + (1 - blend) * position)) @ features.mT
            return torch.stack([shares.sum(2) @ pixels, shares.sum(3) @ pixels, self.depth(pooled)[..., 0]], 2)

    def head(self) -> nn.Module:
        return self

    def bare(self) -> nn.Module:
        return self


class _Bottleneck(nn.Module):
    """With the activation before each convolution."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        inner = after // 2
        self.path = nn.Sequential(
            nn.BatchNorm2d(before),
            nn.ReLU(),
            *convolution(before, inner, kernel=1),
            *convolution(inner, inner),
            nn.Conv2d(inner, after, 1),
        )
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return self.path(maps) + self.skip(maps)


class _Hourglass(nn.Module):
    def __init__(self, levels: int, width: int) -> None:
        super().__init__()
        inner = _Hourglass(levels - 1, width) if levels > 1 else _Bottleneck(width, width)
        self.across = _Bottleneck(width, width)
        self.down = nn.Sequential(nn.MaxPool2d(2), _Bottleneck(width, width), inner, _Bottleneck(width, width))

    def forward(self, maps: Tensor) -> Tensor:
        return self.across(maps) + functional.interpolate(self.down(maps), scale_factor=2.0)


def _softmax(logits: Tensor) -> Tensor:
    return (logits - logits.detach().amax(2, keepdim=True)).clamp(min=-40).softmax(2)  # tinier shares are slow on a CPU


def objective(model: nn.Module, batch: Crop) -> treadle.Result:
    """The mean absolute error: u and v in the crop's pixels, and d in millimetres."""
    joints, is_known = model(batch.depth), ~batch.joints.isnan()
    errors = (joints - batch.joints.nan_to_num()).abs() * is_known
    total = errors[..., :2].sum() + (errors[..., 2] * batch.back[:, 2, 2:3]).sum()
    found = to_xyz(uncropped(joints.detach(), batch), batch.camera)
    each = errors.detach()[..., :2].sum((1, 2)) + (errors.detach()[..., 2] * batch.back[:, 2, 2:3]).sum(1)
    each = each / is_known.sum((1, 2)).clamp(min=1)
    return treadle.Result(total / is_known.sum().clamp(min=1), found, batch.truth, is_known.sum(), per_sample=each)


def uncropped(joints: Tensor, batch: Crop) -> Tensor:
    return (joints[:, :, None] * batch.back[:, None, :, :3]).sum(3) + batch.back[:, None, :, 3]


def to_xyz(uvd: Tensor, cameras: Tensor) -> Tensor:
    return torch.cat([(uvd[..., :2] - cameras[:, None, 2:]) * uvd[..., 2:] / cameras[:, None, :2], uvd[..., 2:]], 2)


def joints_of(model: nn.Module, batch: Crop) -> Tensor:
    """(N, J, 9): u, v and d in the frame, x, y and z, and the same in the crop."""
    joints = model(batch.depth)
    uvd = uncropped(joints, batch)
    return torch.cat([uvd, to_xyz(uvd, batch.camera), joints], 2)
