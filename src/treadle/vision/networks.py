"""Parts of image networks: timm's backbones, input normalisation and a light decoder."""

from treadle._vision.networks import Normalize, conv_bn_relu, takes_only_squares, timm_model
from treadle._vision.pyramid import MapNetwork, SkipDecoder, make_backbone

__all__ = [
    "MapNetwork",
    "Normalize",
    "SkipDecoder",
    "conv_bn_relu",
    "make_backbone",
    "takes_only_squares",
    "timm_model",
]
