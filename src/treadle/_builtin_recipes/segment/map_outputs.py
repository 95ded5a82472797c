"""What tells a GIS about a predicted mask: its classes' names and colours, and its place on the map."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

from treadle.vision.drawing import Colour
from treadle.vision.maps import Place

from . import codes
from .class_names import means_background
from .facts import SegmentFacts
from .masks import Legend


def class_values(facts: SegmentFacts) -> list[str]:
    """Return each class's value or colour in a predicted mask."""
    legend = Legend.from_facts(facts)
    class_codes = map(legend.code_of, range(len(facts["classes"])))
    return [codes.format_code(code, as_colour=legend.is_coloured) for code in class_codes]


def polygon_properties(facts: SegmentFacts, colours: Mapping[str, Colour]) -> dict[int, dict[str, object]]:
    """Return the properties of the polygons of each class but the background."""
    properties: dict[int, dict[str, object]] = {}
    for index, (name, value) in enumerate(zip(facts["classes"], class_values(facts), strict=True)):
        if not means_background(name) and index != facts.get("outside"):
            number = int(value) if value.removeprefix("-").isdecimal() else None
            properties[index] = {"class": name, "value": number, "fill": f"#{bytes(colours[name]).hex()}"}
    return properties


def gdal_metadata(facts: SegmentFacts) -> str:
    """Return the text of the TIFF tag from which GDAL reads a band's metadata, with an item for each class."""
    root = Element("GDALMetadata")
    for name, value in zip(facts["classes"], class_values(facts), strict=True):
        SubElement(root, "Item", name=f"CLASS_{value.removeprefix('#')}", sample="0").text = name
    return tostring(root).decode("ascii")


def aux_xml(facts: SegmentFacts, place: Place | None) -> bytes:
    """Return the `.aux.xml` from which a GIS takes the classes' names, and the `place` of a PNG."""
    root = Element("PAMDataset")
    if place:
        a, b, c, d, e, f = place.transform
        SubElement(root, "SRS").text = place.crs
        SubElement(root, "GeoTransform").text = ", ".join(map(repr, (c, a, b, f, d, e)))
    values = class_values(facts)
    names = {int(value): name for value, name in zip(values, facts["classes"], strict=True) if value.isdecimal()}
    if names:
        categories = SubElement(SubElement(root, "PAMRasterBand", band="1"), "CategoryNames")
        for value in range(max(names) + 1):
            SubElement(categories, "Category").text = names.get(value)
    return tostring(root, "utf-8")
