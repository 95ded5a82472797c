"""Reading shapes that people drew: COCO, LabelMe, CVAT, Label Studio, VOC, GeoJSON, shapefiles and GeoPackages."""

from treadle._recipes.image.label_files import find_annotated, fits_pattern, split_lists, split_of_folders
from treadle._vision.annotations.geometry import Box, Polygon, RunLengths
from treadle._vision.annotations.layer_classes import LayerClasses, layer_classes
from treadle._vision.annotations.map_layers import MapLayer
from treadle._vision.annotations.reading import ANNOTATION_SUFFIXES, read_annotations
from treadle._vision.annotations.shapes import AnnotatedImage, Annotations, Shape

__all__ = [
    "ANNOTATION_SUFFIXES",
    "AnnotatedImage",
    "Annotations",
    "Box",
    "LayerClasses",
    "MapLayer",
    "Polygon",
    "RunLengths",
    "Shape",
    "find_annotated",
    "fits_pattern",
    "layer_classes",
    "read_annotations",
    "split_lists",
    "split_of_folders",
]
