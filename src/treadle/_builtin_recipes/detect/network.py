"""The detector: a timm backbone and an anchor-free head, which predicts a box and class scores at every cell."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate

from treadle.vision.networks import ClosedForm, MapNetwork, Whitening, conv_bn_relu, make_backbone

from .settings import DetectSettings

STRIDE = 8
"""The side of a cell, in the pixels of the model's input."""
NUM_SIDES = 4
OBJECTNESS = 4
FIRST_CLASS = 5

_CROPS_TO_FIT = 128
_TOKEN_STEP = 3
_WHITENING_SHRINKAGE = 1
_FIRST_CONFIDENCE = 0.01
_FIRST_DISTANCE_IN_CELLS = 2.5
_FIRST_BRANCH_GAIN = 0.1
"""The side branches start weak, so that their random outputs do not hide the pretrained features."""


class Detector(MapNetwork):
    """From uint8 (N, H, W, bands) to maps (N, 5 + classes, H / 8, W / 8).

    The first four channels place the left, top, right and bottom of the cell's box, as `decoding.boxes_at` reads them.
    The fifth is the logit of its being an object, and the others are those of a softmax over the classes. So all
    classes learn together where objects are, which helps the rare ones.

    Args:
        settings: Name the backbone, and give the head's width.
        num_classes: Without one for the background.
        bands: The input channels.
        pretrained: Whether to load the backbone's pretrained weights.
    """

    def __init__(self, settings: DetectSettings, num_classes: int, bands: int, *, pretrained: bool) -> None:
        backbone, levels = make_backbone(settings.model, bands, settings.image_size, pretrained=pretrained)
        super().__init__(settings.model, bands, backbone, _Head(levels, num_classes, settings))

    def closed_form(self) -> ClosedForm | None:
        """Return the fit of the whitening, unless there is none or the head has been trained with another."""
        layer = self.decoder.get_submodule("skips.0.0")
        if not isinstance(layer, _WhitenedConv) or layer.whitening.damping.any():
            return None

        def features(model: Detector, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
            tokens = model.backbone(model.normalize(batch[0]))[-1].flatten(2).mT
            return tokens[:, ::_TOKEN_STEP], tokens.new_zeros(len(tokens))

        return ClosedForm(features, lambda tokens, _: layer.fit(tokens.flatten(0, 1)), _CROPS_TO_FIT, has_weights=False)


class _Head(nn.Module):
    """Joins the backbone's maps from the coarsest to stride 8, and predicts there."""

    def __init__(self, levels: dict[int, int], num_classes: int, settings: DetectSettings) -> None:
        super().__init__()
        channels = [count for stride, count in reversed(levels.items()) if stride >= STRIDE]
        widths = [2 * settings.width] * (len(channels) - 1) + [settings.width]
        self.skips = nn.ModuleList(_linear(count, width) for count, width in zip(channels, widths, strict=True))
        if settings.uses_transformer():
            self.skips[0] = nn.Sequential(_WhitenedConv(channels[0], widths[0]), nn.BatchNorm2d(widths[0]))
        self.context = _Context(widths[0])
        self.blocks = nn.ModuleList(_Residual(width) for width in widths)
        self.upsamplers = nn.ModuleList(_Upsampler(coarse, fine) for coarse, fine in pairwise(widths))
        for branch in (self.context, self.skips[-1], *self.blocks):
            *_, last_weight, _ = branch.parameters()  # of the BatchNorm that ends it
            nn.init.constant_(last_weight, _FIRST_BRANCH_GAIN)
        self.output = nn.Conv2d(settings.width, FIRST_CLASS + num_classes, 1)
        nn.init.normal_(self.output.weight, std=0.01)
        bias = self.output.get_parameter("bias")
        nn.init.constant_(bias[:NUM_SIDES], math.log(_FIRST_DISTANCE_IN_CELLS))
        nn.init.constant_(bias[OBJECTNESS], math.log(_FIRST_CONFIDENCE))
        nn.init.zeros_(bias[FIRST_CLASS:])

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        coarsest, *finer = reversed(maps)
        features = self.blocks[0](self.context(self.skips[0](coarsest)))
        for index, upsampler in enumerate(self.upsamplers, 1):
            features = self.blocks[index](upsampler(features) + self.skips[index](finer[index - 1]))
        with torch.autocast(features.device.type, enabled=False):  # bf16 would round the boxes and tie the scores
            return self.output(features.float())


class _WhitenedConv(nn.Module):
    """A 1 x 1 convolution of whitened features. A BatchNorm must follow, since they are not centred.

    A transformer's features vary far more in a few directions than in the rest, and those would drown the rest in
    training. The whitening is applied to the weights, which is the same and costs less.
    """

    deviations: Tensor

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels) / math.sqrt(3 * in_channels))
        self.whitening = Whitening(in_channels, _WHITENING_SHRINKAGE)
        self.register_buffer("deviations", torch.ones(in_channels))

    def forward(self, features: Tensor) -> Tensor:
        return conv2d(features, (self.whitening(self.weight) / self.deviations)[..., None, None])

    def fit(self, features: Tensor) -> None:
        """Learn the whitening from features of shape (samples, channels)."""
        deviations = features.std(0, correction=0)
        deviations = deviations.clamp(min=0.1 * float(deviations.mean()) or 1)
        self.deviations.copy_(deviations)
        self.whitening.fit((features - features.mean(0)) / deviations, torch.zeros(len(features)))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(), *conv_bn_relu(width, width), *conv_bn_relu(width, width)[:-1])

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(features + self.layers(features))


class _Context(nn.Module):
    """Adds what dilated convolutions see at half the size, so that a cell knows where a large object ends."""

    def __init__(self, width: int) -> None:
        super().__init__()
        layers = [nn.ReLU(), *conv_bn_relu(width, width, stride=2)]
        for dilation in (1, 2, 2):
            convolution = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, features: Tensor) -> Tensor:
        return features + interpolate(self.layers(features), features.shape[2:], mode="bilinear")


class _Upsampler(nn.Sequential):
    """Doubles the size. Each quarter of a cell has weights of its own, so it can tell where in the cell a thing is."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(nn.ConvTranspose2d(in_channels, out_channels, 2, 2, bias=False), nn.BatchNorm2d(out_channels))


def _linear(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(*conv_bn_relu(in_channels, out_channels, kernel=1)[:-1])
