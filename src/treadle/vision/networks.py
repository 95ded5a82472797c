"""Parts of image networks: timm's backbones, a light decoder, and the description of their input in an export."""

from treadle._recipes.core.export_spec import band_preprocessing, image_input
from treadle._recipes.image.first_layer import with_first_layer
from treadle._vision.networks import (
    Normalize,
    allow_batch_of_one,
    build_or_explain,
    conv_bn_relu,
    current_timm_name,
    timm_config,
    timm_model,
)
from treadle._vision.pyramid import (
    SIZE_MULTIPLE,
    MapNetwork,
    SkipDecoder,
    feature_maps,
    make_backbone,
    require_convolutional,
)

__all__ = [
    "SIZE_MULTIPLE",
    "MapNetwork",
    "Normalize",
    "SkipDecoder",
    "allow_batch_of_one",
    "band_preprocessing",
    "build_or_explain",
    "conv_bn_relu",
    "current_timm_name",
    "feature_maps",
    "image_input",
    "make_backbone",
    "require_convolutional",
    "timm_config",
    "timm_model",
    "with_first_layer",
]
