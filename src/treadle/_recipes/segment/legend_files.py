"""The files in which labelling tools name their classes."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle._recipes.segment import codes
from treadle._tables import column_key, read_text
from treadle._vision.files import entries
from treadle.errors import DataError

_NAMES = {"classes", "classdict", "classnames", "labelmap", "labelcolors", "labelcolours", "legend", "meta"}
_LARGEST = 1_000_000
_COLOUR = re.compile(r"#[0-9a-fA-F]{6}\b|(?<![\w#])\d{1,3}[,; \t]+\d{1,3}[,; \t]+\d{1,3}\b(?![,; \t]+\d)")
_HEADINGS = {"name", "class", "classes", "label", "classname", "r", "g", "b", "id", "pixelvalue", "color", "colour"}


def legends_in(data: Path) -> Iterator[tuple[Path, list[dict[str, str]]]]:
    """Each such file, and the ways to read it: by its colours, and by its numbers or the order of its lines."""
    for path in entries(data if data.is_dir() else data.parent):
        if column_key(path.stem) in _NAMES and path.suffix.lower() in (".json", ".txt", ".csv") and path.is_file():
            rows: list[tuple[str, str | None, str | None]] = []
            with suppress(DataError, ValueError, RecursionError, TypeError, AttributeError):
                text = read_text(path) if path.stat().st_size < _LARGEST else ""
                rows = _from_json(json.loads(text)) if path.suffix.lower() == ".json" else _from_lines(text)
            by_colour = {colour: name for name, colour, _ in rows if colour}
            by_number = {number or str(place): name for place, (name, _, number) in enumerate(rows)}
            if rows:
                yield path, [legend for legend in (by_colour, by_number) if legend and _is_sound(legend)]


def _from_json(value: Any) -> list[tuple[str, str | None, str | None]]:
    items = value["classes"] if isinstance(value, dict) and "classes" in value else value
    if isinstance(items, dict):  # names with their colours or numbers, or the other way round
        return _from_lines("\n".join(f"{key},{re.sub(r'[][]', '', str(item))}" for key, item in items.items()))
    items = [item if isinstance(item, dict) else {"name": item} for item in items]
    return [(str(item.get("name") or item.get("title")), str(item.get("color", "")) or None, None) for item in items]


def _from_lines(text: str) -> list[tuple[str, str | None, str | None]]:
    rows = []
    for line in text.splitlines():
        words = {column_key(cell) for cell in re.split(r"[,;\t]", line)}
        if words <= _HEADINGS | {""} or re.match(r"# ", line):
            continue
        colour = _COLOUR.search(line)
        cells = [cell.strip(" \"'") for cell in re.split(r"[,;:\t]|(?<=^\d) |(?<=^\d\d) ", _COLOUR.sub(",", line))]
        if name := next((cell for cell in cells if cell and not cell.isdecimal()), None):
            number = next((cell for cell in cells if cell.isdecimal()), None)
            rows.append((name, colour and re.sub(r"[;\t]", " ", colour[0]), number))
    return rows


def _is_sound(legend: dict[str, str]) -> bool:
    try:
        return len({codes.parse(key) for key in legend}) > 1
    except ValueError:
        return False
