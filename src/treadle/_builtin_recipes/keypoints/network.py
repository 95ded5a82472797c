"""The pose network: a timm backbone with a light decoder, deconvolutions, or FastPose's pixel shuffles."""

from torch import Tensor, nn

from treadle.errors import SettingError
from treadle.vision.networks import MapNetwork, SkipDecoder, conv_bn_relu, make_backbone

from .heatmaps import STRIDE
from .settings import KeypointsSettings

_DECONV_CHANNELS = 256


class PoseNetwork(MapNetwork):
    """From crops (N, height, width, bands) to a map for each joint, (N, J, height / 4, width / 4).

    Args:
        settings: Name the backbone and the decoder.
        num_joints: The output channels.
        bands: The input channels.
        pretrained: Whether to load the backbone's pretrained weights.
    """

    def __init__(self, settings: KeypointsSettings, num_joints: int, bands: int, *, pretrained: bool) -> None:
        backbone, levels = make_backbone(settings.model, bands, settings.image_size, pretrained=pretrained)
        stride, channels = max(levels.items())  # of the coarsest feature map
        decoder: nn.Module
        if settings.decoder == "light":
            decoder = SkipDecoder(levels, STRIDE, settings.width)
            output_layer = nn.Conv2d(settings.width, num_joints, 1)
        elif settings.decoder == "deconv":
            decoder = _deconv_decoder(stride, channels)
            output_layer = nn.Conv2d(_DECONV_CHANNELS, num_joints, 1)
        else:
            decoder, out_channels = _fastpose_decoder(stride, channels)
            output_layer = nn.Conv2d(out_channels, num_joints, 3, padding=1)
        if settings.loss == "mse":  # most of a target is 0
            nn.init.normal_(output_layer.weight, std=0.001)
            nn.init.zeros_(output_layer.get_parameter("bias"))
        super().__init__(settings.model, bands, backbone, nn.Sequential(decoder, output_layer))


class _Coarsest(nn.Module):
    """Takes the last of the backbone's feature maps."""

    def forward(self, maps: list[Tensor]) -> Tensor:
        return maps[-1]


def _deconv_decoder(stride: int, channels: int) -> nn.Module:
    """Return transposed convolutions, each of which doubles the size, from `stride` to that of the heatmaps."""
    if stride > MapNetwork.SIZE_MULTIPLE:
        raise SettingError("decoder=deconv needs a backbone that ends by stride 32, such as model=resnet18.")
    num_doublings = max(1, (stride // STRIDE).bit_length() - 1)
    layers: list[nn.Module] = [_Coarsest()]
    for _ in range(num_doublings):
        deconvolution = nn.ConvTranspose2d(channels, _DECONV_CHANNELS, 4, stride=2, padding=1, bias=False)
        layers += [deconvolution, nn.BatchNorm2d(_DECONV_CHANNELS), nn.ReLU()]
        channels = _DECONV_CHANNELS
    return nn.Sequential(*layers)


def _fastpose_decoder(stride: int, channels: int) -> tuple[nn.Module, int]:
    """Return the decoder and its output channels. Each pixel shuffle doubles the size and quarters the channels."""
    if stride != 32 or channels % 4:
        raise SettingError("decoder=fastpose needs a backbone that ends at stride 32, such as model=resnet18.")
    stage_channels = (1024, 512) if channels > 512 else (640, 320)
    layers: list[nn.Module] = [_Coarsest(), nn.PixelShuffle(2)]
    for out_channels in stage_channels:
        layers += [*conv_bn_relu(channels // 4, out_channels), nn.PixelShuffle(2)]
        channels = out_channels
    return nn.Sequential(*layers), channels // 4
