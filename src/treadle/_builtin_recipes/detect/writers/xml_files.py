"""Writing the XML of Pascal VOC and of CVAT."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from .export import Export, Files

_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def voc_files(export: Export) -> Files:
    """Corners are whole pixels, counted from 1, and both belong to the box."""
    for image in export.images():
        root = Element("annotation")
        _add_texts(root, folder=image.path.parent.name, filename=image.path.name)
        _add_texts(
            SubElement(root, "size"), width=image.size[0], height=image.size[1], depth=export.facts.get("bands", 3)
        )
        for detection in image.detections:
            left, top, right, bottom = map(round, detection.bounds)
            element = SubElement(root, "object")
            _add_texts(element, name=detection.label, pose="Unspecified", truncated=0, difficult=0)
            corners = {"xmin": left + 1, "ymin": top + 1, "xmax": max(right, left + 1), "ymax": max(bottom, top + 1)}
            _add_texts(SubElement(element, "bndbox"), **corners)
        yield f"{image.stem}.xml", [_encoded(root)]


def cvat_files(export: Export) -> Files:
    """Write CVAT for images 1.1."""

    def pieces() -> Iterator[bytes]:
        yield b'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        meta = Element("meta")
        labels = SubElement(SubElement(meta, "task"), "labels")
        for name in export.facts["classes"]:
            _add_texts(SubElement(labels, "label"), name=name, type="rectangle")
        yield _encoded(meta)
        for index, image in enumerate(export.images()):
            width, height = map(str, image.size)
            element = Element("image", id=str(index), name=image.name, width=width, height=height)
            for detection in image.detections:
                corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, detection.bounds), strict=True))
                SubElement(element, "box", {"label": detection.label, "source": "auto", "occluded": "0", **corners})
            yield _encoded(element)
        yield b"</annotations>\n"

    yield "annotations.xml", pieces()


def _add_texts(parent: Element, **texts: object) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)


def _encoded(element: Element) -> bytes:
    indent(element)
    return _NOT_IN_XML.sub("\ufffd", tostring(element, encoding="unicode") + "\n").encode()
