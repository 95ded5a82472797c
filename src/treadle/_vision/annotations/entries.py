"""What the readers share: the limit on a file, JSON, XML, single fields, and errors that name the entry."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from treadle._formats.labels import is_missing, tidy
from treadle._vision.annotations.geometry import Size, checked_numbers
from treadle._vision.annotations.shapes import Colour
from treadle._vision.read_errors import as_data_errors
from treadle.errors import DataError

JsonObject = dict[str, Any]

MAX_FILE_BYTES = 2**30
"""Over twice COCO's training set. Parsed, a file takes several times its size."""

_XML_HEAD_BYTES = 4096


def check_length(path: Path) -> None:
    """Raise a `DataError` if a file cannot be found, or is over `MAX_FILE_BYTES`."""
    try:
        length = path.stat().st_size
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    if length > MAX_FILE_BYTES:
        raise DataError(f"{path} has {length:,} bytes, over the limit of {MAX_FILE_BYTES:,}. Export it in parts.")


def parse_json(text: str, path: Path) -> object:
    """Return the content of a JSON file's text. Raise a `DataError` that says where it is broken."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise DataError(f"{path} is nested too deeply, or holds a number too long to read.") from None


class _TreeWithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, name: str, public_id: str, system_id: str) -> None:
        raise ValueError("it has a DOCTYPE, which labelling tools do not write")


def parse_xml(path: Path) -> ElementTree.Element | None:
    """Return the root of an XML file, or None if no `<annotation>` or `<annotations>` is near its start."""
    with as_data_errors(path), path.open("rb") as stream:
        if b"<annotation" not in stream.read(_XML_HEAD_BYTES).replace(b"\0", b""):  # which UTF-16 has between letters
            return None
        stream.seek(0)
        return ElementTree.parse(stream, ElementTree.XMLParser(target=_TreeWithoutEntities())).getroot()


@contextmanager
def entry_errors(path: Path, entry: str) -> Iterator[None]:
    """Turn an error in reading one entry of a file into a `DataError` that names the entry."""
    try:
        yield
    except DataError:
        raise
    except KeyError as error:
        raise DataError(f"{path}, {entry}: it has no {error}.") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(f"{path}, {entry}: {str(error)[:300].rstrip('.')}.") from None


def text_of(value: object) -> str | None:
    """Return a label or an id as text, so that `7`, `"7"` and `7.0` are one. None if it is empty."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or is_missing(str(value)):
        return None
    return tidy(str(value))


def image_name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{value!r} is no image's name")
    return value.strip()


def whole_number(value: object) -> int:
    return round(float(checked_numbers(value)))


def is_true(value: object) -> bool:
    """Return whether a flag is set, be it `true`, `1` or either in quotes."""
    return (text_of(value) or "").lower() in ("1", "true")


def stated_size(width: object, height: object) -> Size | None:
    """Return an image's size. None if the file leaves it out, or gives 0 or -1."""
    size = whole_number(width or 0), whole_number(height or 0)
    return size if min(size) > 0 else None


def colour_of(text: object) -> Colour | None:
    """Return the colour of `#3c1098`, or None for anything else."""
    if not isinstance(text, str) or not re.fullmatch("#[0-9a-fA-F]{6}", text.strip()):
        return None
    red, green, blue = bytes.fromhex(text.strip()[1:])
    return red, green, blue
