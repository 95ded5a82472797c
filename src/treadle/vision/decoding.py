"""Reading image files as they are stored: sizes, bands, masks and no-data. `ImageDecoder` reads them for a model."""

from treadle._vision.decoding import declared_no_data, no_data_pixels, read_bands, upright_size
from treadle._vision.mask_files import MaskFile
from treadle._vision.parallel import map_catching_data_errors

__all__ = ["MaskFile", "declared_no_data", "map_catching_data_errors", "no_data_pixels", "read_bands", "upright_size"]
