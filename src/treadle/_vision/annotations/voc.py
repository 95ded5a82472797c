"""Reading Pascal VOC's XML, which is a file for each image."""

from pathlib import Path
from xml.etree.ElementTree import Element

from treadle._vision.annotations.entries import entry_errors, is_true, stated_size, text_of
from treadle._vision.annotations.geometry import Size, box_around, checked_numbers
from treadle._vision.annotations.shapes import AnnotatedImage, Annotations, Shape

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def is_voc(root: Element) -> bool:
    return root.tag == "annotation" and any(child.tag in ("filename", "size", "object") for child in root)


def read_voc(path: Path, root: Element) -> Annotations:
    """Return the file's one image. Corners are as written, since one file cannot tell whether they count from 1.

    An object's parts, such as a person's hands, are no objects.
    """
    annotations = Annotations(path, "VOC")
    image = AnnotatedImage(text_of(root.findtext("filename")) or path.stem, _size(root))
    for number, element in enumerate(root.iterfind("object"), 1):
        with entry_errors(path, f"object {number}"):
            box = element.find("bndbox")
            if box is None:
                raise KeyError("bndbox")
            fields = {child.tag: (child.text or "").replace(",", ".") for child in box}
            corners = checked_numbers([fields[corner] for corner in _CORNERS]).reshape(2, 2)
            label = text_of(element.findtext("name"))
            is_difficult = is_true(element.findtext("difficult"))
            image.shapes.append(Shape(label, (), box_around(corners), is_difficult=is_difficult))
    annotations.images.append(image)
    return annotations


def _size(root: Element) -> Size | None:
    """Return the stated size. Tools write anything there, such as `Unspecified`."""
    try:
        return stated_size(root.findtext("size/width"), root.findtext("size/height"))
    except ValueError:
        return None
