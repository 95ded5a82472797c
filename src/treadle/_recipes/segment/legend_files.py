"""The files in which labelling tools name their classes."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from treadle._formats.labels import tidy
from treadle._formats.tables import column_key, read_rows, read_text
from treadle._recipes.image.samples import Say
from treadle._recipes.segment import codes
from treadle._vision.files import entries

_NAMES = {"classes", "classdict", "classnames", "labelmap", "labelcolors", "labelcolours", "legend", "meta"}
_LARGEST = 1_000_000
_COLOUR = re.compile(r"#[0-9a-fA-F]{6}\b|(?<![\w#])\d{1,3}[,; \t]+\d{1,3}[,; \t]+\d{1,3}\b(?![,; \t]+\d)")
_NUMBER = re.compile(r"-?[0-9]+(\.0+)?")
_HEADINGS = {"name", "class", "classes", "label", "classname", "id", "index", "value", "pixelvalue", "color", "colour"}


class _Entry(NamedTuple):
    name: str
    colour: str | None = None
    number: str | None = None


def legends_in(data: Path, say: Say) -> Iterator[tuple[Path, list[dict[str, str]]]]:
    """Each such file, and the ways to read it: by its colours, and by its numbers or the order of its lines."""
    root = data if data.is_dir() else data.parent
    for path in [*entries(root), *(entries(root / "train") if (root / "train").is_dir() else ())]:
        read = _READERS.get(path.suffix.lower())
        if read and column_key(path.stem) in _NAMES and path.is_file() and path.stat().st_size < _LARGEST:
            try:
                found = read(path)
            except (ValueError, RecursionError, TypeError, AttributeError, OverflowError) as error:
                say(f"{path} cannot be read as a list of classes, and is passed over: {error}")
                continue
            by_colour = {entry.colour: tidy(entry.name) for entry in found if entry.colour}
            by_number = {entry.number or str(place): tidy(entry.name) for place, entry in enumerate(found)}
            yield path, [legend for legend in (by_colour, by_number) if _is_sound(legend)]


def _from_json(path: Path) -> list[_Entry]:
    content: Any = json.loads(read_text(path))
    items = content["classes"] if isinstance(content, dict) and "classes" in content else content
    if isinstance(items, dict):  # names with their colours or numbers, or the other way round
        return _from_lines([f"{key},{str(item).strip('[]')}" for key, item in items.items()])
    items = [item if isinstance(item, dict) else {"name": item} for item in items]
    numbers = [next((str(item[key]) for key in ("value", "index", "id") if key in item), "") for item in items]
    numbers = [number.removesuffix(".0") for number in numbers]
    return [
        _Entry(str(item.get("name") or item.get("title") or number), str(item.get("color", "")) or None, number or None)
        for item, number in zip(items, numbers, strict=True)
    ]


def _from_table(path: Path) -> list[_Entry]:
    rows = read_rows(path)
    for place, header in enumerate(rows):
        keys = [column_key(cell) for cell in header.cells]
        for bands in (("r", "g", "b"), ("red", "green", "blue")):
            if set(bands) <= set(keys):
                columns = [*(n for n, key in enumerate(keys) if key not in bands), *map(keys.index, bands)]
                cells = [[row.cell(n) for n in columns] for row in rows[place + 1 :] if row.cells != header.cells]
                return [_entry(own[:-3], " ".join(str(round(float(level))) for level in own[-3:])) for own in cells]
    return _from_lines([",".join(row.cells) for row in rows])


def _from_lines(lines: Sequence[str]) -> list[_Entry]:
    lines = ["\t".join(map(tidy, line.split("\t"))) for line in lines]
    found = []
    numbered = [re.fullmatch(r"([^\d,;:]+) (-?\d+(?:\.0+)?)", line.strip()) for line in lines if line.strip()]
    if all(numbered) and len({match[1] for match in numbered if match}) > 1:  # `box 2`, but not `class 2`
        return [_Entry(match[1], None, match[2]) for match in numbered if match]
    for line in lines:
        if not (line.startswith("# ") or set(map(column_key, re.split(r"[,;\t]", line))) <= _HEADINGS | {""}):
            colour = _COLOUR.search(line)
            cells = re.split(r"[,;:\t]", re.sub(rf"^({_NUMBER.pattern}) ", r"\1,", _COLOUR.sub(",", line)))
            found.append(_entry([cell.strip(" \"'") for cell in cells], colour and re.sub(r"[;\t]", " ", colour[0])))
    return found


def _entry(cells: Sequence[str], colour: str | None) -> _Entry:
    number = next((cell for cell in cells if _NUMBER.fullmatch(cell)), None)
    return _Entry(
        next((cell for cell in cells if cell and not _NUMBER.fullmatch(cell)), number or colour or ""), colour, number
    )


def _is_sound(legend: dict[str, str]) -> bool:
    try:
        return len({codes.parse(key) for key in legend}) > 1 and all(legend.values())
    except ValueError:
        return False


_READERS = {".json": _from_json, ".csv": _from_table, ".txt": lambda path: _from_lines(read_text(path).split("\n"))}
