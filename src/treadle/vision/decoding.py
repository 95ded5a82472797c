"""Reading image files: decoders for the cache, sizes, raw bands, and no-data."""

from treadle._recipes.image.samples import describe_bands, median_aspect, photo_decoder
from treadle._vision.bands import MaxSizeDecoder
from treadle._vision.cache import Decoder
from treadle._vision.decoding import declared_no_data, first_three_bands, no_data_pixels, read_bands, upright_size
from treadle._vision.own_type_readers import PillowPhotoDecoder
from treadle._vision.parallel import map_catching_data_errors
from treadle._vision.pillow_files import JPEG_FORMATS, load_upright, open_picture
from treadle._vision.raster import in_native_byte_order
from treadle._vision.tiff_files import (
    GDAL_NODATA_TAG,
    GEO_KEYS_TAG,
    ONE_ALPHA_BAND,
    RGB,
    declared_no_data_pixels,
    is_tiff,
    read_single_band,
)

__all__ = [
    "GDAL_NODATA_TAG",
    "GEO_KEYS_TAG",
    "JPEG_FORMATS",
    "ONE_ALPHA_BAND",
    "RGB",
    "Decoder",
    "MaxSizeDecoder",
    "PillowPhotoDecoder",
    "declared_no_data",
    "declared_no_data_pixels",
    "describe_bands",
    "first_three_bands",
    "in_native_byte_order",
    "is_tiff",
    "load_upright",
    "map_catching_data_errors",
    "median_aspect",
    "no_data_pixels",
    "open_picture",
    "photo_decoder",
    "read_bands",
    "read_single_band",
    "upright_size",
]
