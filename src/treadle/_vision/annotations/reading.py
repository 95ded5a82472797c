"""Telling the format of a file of annotations, and reading it."""

import re
from pathlib import Path

from treadle._formats.tables import read_text
from treadle._vision.annotations.coco import is_coco, read_coco
from treadle._vision.annotations.cvat import read_cvat
from treadle._vision.annotations.entries import check_length, parse_json, parse_xml
from treadle._vision.annotations.label_studio import is_label_studio, read_label_studio
from treadle._vision.annotations.labelme import is_labelme, read_labelme
from treadle._vision.annotations.map_layers import MapLayer, read_geojson, read_gis_file
from treadle._vision.annotations.shapes import Annotations
from treadle._vision.annotations.voc import is_voc, read_voc

ANNOTATION_SUFFIXES = (".json", ".xml", ".geojson", ".shp", ".gpkg")
"""Those of the files that may hold annotations."""

_TELLING_KEYS = re.compile(r'"(annotations|annotation_id|completions|categories|shapes|Feature|FeatureCollection)"')


def read_annotations(path: Path) -> list[Annotations | MapLayer]:
    """Return what a file holds: the `Annotations` of a labelling tool, a map's layers, or nothing for any other file.

    Args:
        path: COCO, LabelMe, CVAT, Label Studio, VOC, GeoJSON, a shapefile or a GeoPackage. A `DataError` names the
            entry that is wrong. The last three need the extra `geo`.
    """
    suffix = path.suffix.lower()
    if suffix not in ANNOTATION_SUFFIXES:
        return []
    check_length(path)
    if suffix in (".shp", ".gpkg"):
        return [*read_gis_file(path)]
    if suffix == ".xml":
        root = parse_xml(path)
        if root is not None and root.tag == "annotations":
            return [read_cvat(path, root)]
        return [read_voc(path, root)] if root is not None and is_voc(root) else []
    text = read_text(path)
    if suffix == ".json" and not _TELLING_KEYS.search(text):
        return []
    content = parse_json(text, path)
    del text
    if suffix == ".geojson":
        return [read_geojson(path, content)]
    if isinstance(content, list):
        return [read_label_studio(path, content)] if is_label_studio(content) else []
    if not isinstance(content, dict):
        return []
    if content.get("type") in ("Feature", "FeatureCollection"):
        return [read_geojson(path, content)]
    if is_coco(content):
        return [read_coco(path, content)]
    if is_labelme(content):
        return [read_labelme(path, content)]
    return [read_label_studio(path, [content])] if is_label_studio([content]) else []
