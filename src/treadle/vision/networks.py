"""Parts of image networks: timm's backbones, input normalisation, a light decoder and closed-form fits."""

from treadle._vision.closed_form import ClosedForm, Whitening, fit_classifier
from treadle._vision.networks import Normalize, conv_bn_relu, takes_only_squares, timm_model
from treadle._vision.pyramid import MapNetwork, SkipDecoder, make_backbone
from treadle._vision.transformer import TransformerBackbone

__all__ = [
    "ClosedForm",
    "MapNetwork",
    "Normalize",
    "SkipDecoder",
    "TransformerBackbone",
    "Whitening",
    "conv_bn_relu",
    "fit_classifier",
    "make_backbone",
    "takes_only_squares",
    "timm_model",
]
