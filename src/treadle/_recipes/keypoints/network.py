"""The pose network: a timm backbone under one of three decoders."""

from torch import Tensor, nn

from treadle._recipes.keypoints.heatmaps import STRIDE
from treadle._recipes.keypoints.settings import KeypointsSettings
from treadle._vision import pyramid
from treadle._vision.networks import convolution
from treadle.errors import SettingError


class PoseNetwork(pyramid.MapNetwork):
    """Gives a map for each joint, of a quarter of the input's height and width."""

    def __init__(self, settings: KeypointsSettings, joints: int, bands: int, *, pretrained: bool) -> None:
        backbone, levels = pyramid.backbone(settings.model, bands, settings.image_size, pretrained=pretrained)
        stride, width = max(levels.items())
        decoder: nn.Module
        if settings.decoder == "light":
            decoder, width = pyramid.SkipDecoder(levels, STRIDE, settings.width), settings.width
        elif settings.decoder == "deconv":
            if stride > pyramid.MULTIPLE:
                raise SettingError("decoder=deconv needs a backbone that ends by stride 32, such as model=resnet18.")
            decoder, width = _deconvolutions(width, (stride // STRIDE).bit_length() - 1), 256
        elif stride != 32 or width % 4:
            raise SettingError("decoder=fastpose needs a backbone that ends at stride 32, such as model=resnet18.")
        else:
            first, second = (1024, 512) if width > 512 else (640, 320)
            decoder, width = _shuffles(width, first, second), second // 4
        last = nn.Conv2d(width, joints, 3, padding=1) if settings.decoder == "fastpose" else nn.Conv2d(width, joints, 1)
        if settings.loss == "mse":  # most of a target is 0
            nn.init.normal_(last.weight, std=0.001)
            nn.init.zeros_(last.get_parameter("bias"))
        super().__init__(settings.model, bands, backbone, nn.Sequential(decoder, last))


class _Coarsest(nn.Module):
    def forward(self, maps: list[Tensor]) -> Tensor:
        return maps[-1]


def _deconvolutions(width: int, count: int) -> nn.Module:
    layers: list[nn.Module] = [_Coarsest()]
    for before in [width, *[256] * (count - 1)]:
        layers += [nn.ConvTranspose2d(before, 256, 4, 2, 1, bias=False), nn.BatchNorm2d(256), nn.ReLU()]
    return nn.Sequential(*layers)


def _shuffles(width: int, first: int, second: int) -> nn.Module:
    layers: list[nn.Module] = [_Coarsest(), nn.PixelShuffle(2)]
    for before, after in ((width, first), (first, second)):
        layers += [*convolution(before // 4, after), nn.PixelShuffle(2)]
    return nn.Sequential(*layers)
