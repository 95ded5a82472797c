"""Listing and finding files. Hidden files, and Treadle's runs and outputs, are passed over."""

from treadle._formats.file_names import normalized_name
from treadle._recipes.image.samples import images_to_predict
from treadle._vision.files import (
    FileFinder,
    exists,
    files_under,
    folder_above,
    folders_of_images,
    images_under,
    is_image,
    list_folder,
    locate,
    name_within,
    natural_order,
)

__all__ = [
    "FileFinder",
    "exists",
    "files_under",
    "folder_above",
    "folders_of_images",
    "images_to_predict",
    "images_under",
    "is_image",
    "list_folder",
    "locate",
    "name_within",
    "natural_order",
    "normalized_name",
]
