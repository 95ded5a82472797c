"""Legends: the files in which labelling tools name the classes of masks, such as `classes.txt` or `class_dict.csv`."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.errors import DataError
from treadle.recipes.files import list_folder
from treadle.recipes.tables import Row, Table, column_key, read_text, table_format, table_stem, tidy

from . import codes

_FILE_NAMES = {"classes", "classdict", "classnames", "labelmap", "labelcolors", "labelcolours", "legend", "meta"}
_MOST_BYTES = 1_000_000

_NUMBER = re.compile(r"-?[0-9]+(?:\.0+)?")
_COLOUR = re.compile(r"#[0-9a-fA-F]{6}\b|(?<![\w#])\d{1,3}[,; \t]+\d{1,3}[,; \t]+\d{1,3}\b(?![,; \t]+\d)")
_COLOUR_IN_BRACKETS = re.compile(rf"(?:rgb)?[(\[] ?(?:{_COLOUR.pattern}) ?[)\]]|{_COLOUR.pattern}")
_NUMBER_FIRST = re.compile(
    rf"[\"(\[]?(?P<number>{_NUMBER.pattern})[\"\]]?(?: ?(?:[,;:=)\t]|-?>)|\.(?!\d)| [-\u2013\u2014] | |$)(?P<name>.*)"
)
_NUMBER_LAST = re.compile(rf"(?P<name>.*?)(?:[,;:=\t]| [-\u2013\u2014] ) ?\"?(?P<number>{_NUMBER.pattern})[\",;\t ]*")
_NUMBER_AFTER_SPACE = re.compile(rf"(?P<name>[^\d]+) (?P<number>{_NUMBER.pattern})")
_TITLE = re.compile(
    r"(class(es)?|labels?|legend|category|categories|list of)\b.*|.*\b(classes|labels|categories|names)"
)

# The likeliest first. `class` and `label` may hold either names or values.
_NAME_HEADINGS = ("name", "classname", "labelname", "categoryname", "class", "classes", "label", "title", "category")
_VALUE_HEADINGS = (
    *("value", "pixelvalue", "maskvalue", "labelvalue", "classvalue", "pixel", "classid", "labelid", "categoryid"),
    *("id", "code", "class", "label", "classindex", "index", "idx", "number"),
)
_HEADINGS = {*_NAME_HEADINGS, *_VALUE_HEADINGS, "names", "color", "colour", "rgb", "hex", "description", "unnamed0"}
_ALSO_CLASSES = {"title", "description", "code", "number"}
"""As a line of their own these are classes, such as the parts of a page."""
_BAND_HEADINGS = (("r", "g", "b"), ("red", "green", "blue"))


class _Entry(NamedTuple):
    """A class as a legend lists it."""

    name: str
    colour: str | None = None
    value: str | None = None


def legends_in(data: Path, say: Callable[[str], None]) -> Iterator[tuple[Path, list[dict[str, str]]]]:
    """Yield each legend file, and the ways to read it: by its colours, and by its values or the order of its lines."""
    root = data if data.is_dir() else data.parent
    paths = list_folder(root)
    if (root / "train").is_dir():
        paths += list_folder(root / "train")
    for path in filter(_is_legend_file, paths):
        try:
            classes = _READERS.get(path.suffix.lower(), _from_table)(path)
        except DataError:
            raise
        except (ValueError, RecursionError, TypeError, AttributeError, OverflowError) as error:
            say(f"{path} cannot be read as a list of classes, and is passed over: {error}")
            continue
        if classes and classes[0] == _Entry("__ignore__"):  # labelme's, which stands for -1
            classes = classes[1:]
        by_colour = {entry.colour: tidy(entry.name) for entry in classes if entry.colour}
        by_value = {entry.value or str(index): tidy(entry.name) for index, entry in enumerate(classes)}
        yield path, [legend for legend in (by_colour, by_value) if _is_usable(legend)]


def _is_legend_file(path: Path) -> bool:
    has_reader = path.suffix.lower() in _READERS or table_format(path) is not None
    has_usual_name = has_reader and column_key(table_stem(path)) in _FILE_NAMES
    return has_usual_name and path.is_file() and path.stat().st_size < _MOST_BYTES


def _is_usable(legend: Mapping[str, str]) -> bool:
    """Return whether a legend names two values or colours or more, and nothing else."""
    try:
        return len({codes.parse(key) for key in legend}) > 1 and all(legend.values())
    except ValueError:
        return False


def _from_json(path: Path) -> list[_Entry]:
    """Read a list of names or of objects, or a mapping between names and their values or colours."""
    content = json.loads(read_text(path))
    if isinstance(content, dict) and "classes" in content:
        content = content["classes"]
    if isinstance(content, dict):
        return [_from_json_item(key, item) for key, item in content.items()]
    return [_from_json_object(item if isinstance(item, dict) else {"name": item}) for item in content]


def _from_json_item(key: str, item: object) -> _Entry:
    if isinstance(item, dict):
        return _from_json_object({"id" if _NUMBER.fullmatch(key) else "name": key} | item)
    return _from_cells([key, str(item)])


def _from_json_object(item: Mapping[str, object]) -> _Entry:
    value = next((str(item[key]) for key in ("value", "index", "id") if key in item), "").removesuffix(".0")
    name = str(item.get("name") or item.get("title") or value)
    return _Entry(name, str(item.get("color", "")) or None, value or None)


def _from_table(path: Path) -> list[_Entry]:
    """Read a CSV by its header. Without one, each cell's form tells what it is."""
    rows = [row for row in Table.read(path).rows if not row.cells[0].startswith("# ")]
    if all(len(row.cells) == 1 for row in rows):
        return _from_lines([row.cells[0] for row in rows])
    for index, header in enumerate(rows):
        if _is_header(header, rows[index + 1 : index + 2]):
            return _from_columns(header.cells, Table(path, rows).below(index).rows)
    return _without_titles([_from_cells(row.cells) for row in rows])


def _is_header(row: Row, next_rows: Sequence[Row]) -> bool:
    """Return whether a row has the headings of bands, or is as wide as the next one and has a known heading."""
    keys = {column_key(cell) for cell in row.cells}
    if any(keys >= set(bands) for bands in _BAND_HEADINGS):
        return True
    has_data = any(_NUMBER.fullmatch(cell) or _colour_in(cell) for cell in row.cells)
    is_title = not any(row.cells[1:]) and any(any(next_row.cells[1:]) for next_row in next_rows)
    return bool(keys & _HEADINGS) and not has_data and not is_title


def _from_columns(header: Sequence[str], rows: Sequence[Row]) -> list[_Entry]:
    keys = [column_key(cell) for cell in header]
    bands = next(([keys.index(band) for band in names] for names in _BAND_HEADINGS if set(names) <= set(keys)), [])
    columns = [column for column in range(len(keys)) if column not in bands and any(row.cell(column) for row in rows)]
    numeric = [column for column in columns if all(_NUMBER.fullmatch(row.cell(column) or "0") for row in rows)]
    coloured = [column for column in columns if all(_colour_in(row.cell(column) or "#000000") for row in rows)]
    textual = [column for column in columns if column not in (*numeric, *coloured)]
    # The index that pandas and R save has no heading, and counts only if no other column has numbers.
    numeric.sort(key=lambda column: keys[column] in ("", "unnamed0"))
    name_column = _likeliest_column(textual, keys, _NAME_HEADINGS)
    value_column = _likeliest_column(numeric, keys, _VALUE_HEADINGS)
    classes = []
    for row in rows:
        if bands:
            colour: str | None = " ".join(str(round(float(row.cell(band)))) for band in bands)
        else:
            colour = _colour_in(row.cell(coloured[0])) if coloured else None
        value = row.cell(value_column) or None
        classes.append(_Entry(row.cell(name_column) or value or colour or "", colour, value))
    return classes


def _likeliest_column(columns: Sequence[int], keys: Sequence[str], headings: Sequence[str]) -> int | None:
    with_heading = [column for heading in headings for column in columns if keys[column] == heading]
    return next(iter(with_heading or columns), None)


def _colour_in(cell: str) -> str | None:
    """Return the colour that is all of a cell, without its brackets."""
    match = _COLOUR.search(cell) if _COLOUR_IN_BRACKETS.fullmatch(cell) else None
    return re.sub(r"[;\t]", " ", match[0]) if match else None


def _from_cells(cells: Sequence[str]) -> _Entry:
    """Read cells that have no headings. The last three of several numbers are a colour, and all text is the name."""
    cells = [tidy(cell) for cell in cells if tidy(cell)]
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    colours = [colour for cell in cells if (colour := _colour_in(cell))]
    if len(numbers) >= 3:
        colours.append(" ".join(numbers[-3:]))
        del numbers[-3:]
    name = ", ".join(cell for cell in cells if not _NUMBER.fullmatch(cell) and not _colour_in(cell))
    colour = next(iter(colours), None)
    value = next(iter(numbers), None)
    return _Entry(name or value or colour or "", colour, value)


def _from_text(path: Path) -> list[_Entry]:
    """Read a class from each line, unless the file begins with a table's header."""
    lines = read_text(path).strip().split("\n")
    headings = [column_key(cell) for cell in re.split(r"[,;\t]", lines[0])]
    if len(headings) > 1 and len({*headings} - {*_HEADINGS, *"rgb", ""}) < len(headings) / 2:
        return _from_table(path)
    return _from_lines(lines)


def _from_lines(lines: Sequence[str]) -> list[_Entry]:
    """Read lines such as `disc`, `1. disc`, `disc = 1`, `disc 1` or `60 16 152 disc`."""
    lines = ["\t".join(map(tidy, line.split("\t"))).strip() for line in lines]
    lines = [line for line in lines if line and not line.startswith("# ")]
    while lines and _is_title(lines[0], lines[1:]):
        del lines[0]
    lines = [line for line in lines if re.search(r"\w", line)]  # a title may be underlined
    matches = [match for line in lines if (match := _NUMBER_AFTER_SPACE.fullmatch(line))]
    if len(matches) == len(lines) and len({match["name"] for match in matches}) > 1:  # `box 2`, but not `class 2`
        return [_Entry(_trimmed(match["name"]), value=match["number"]) for match in matches]
    classes = _without_titles([_from_line(line) for line in lines])
    if any(entry.colour for entry in classes) or all(entry.value for entry in classes[1:]):
        return classes
    return [_Entry(_trimmed(line)) for line in lines]  # the number in `2 wheeler` is part of its name


def _is_title(line: str, later_lines: Sequence[str]) -> bool:
    """Return whether a first line is a heading or title, such as `category` or `Class names:`, and not `class A`."""
    if all(column_key(word) in _HEADINGS - _ALSO_CLASSES for word in re.findall(r"\w+", line)):
        return True
    if any(character.isdecimal() for character in line) and not line.endswith(":"):
        return False
    is_like_title = [
        text.endswith(":") or bool(_TITLE.fullmatch(text.casefold())) for text in (line, *later_lines[-1:])
    ]
    return is_like_title == [True, False]


def _from_line(line: str) -> _Entry:
    colour_match = _COLOUR.search(line)
    colour = _colour_in(colour_match[0]) if colour_match else None
    text = _COLOUR_IN_BRACKETS.sub("\t", line).strip()
    value = None
    if match := _NUMBER_FIRST.fullmatch(text) or _NUMBER_LAST.fullmatch(text):
        value = match["number"]
        text = match["name"]
    name = next(filter(None, map(_trimmed, text.split("\t"))), None)
    return _Entry(name or value or colour or "", colour, value)


def _trimmed(name: str) -> str:
    return name.strip(" \"',;:=\t").removeprefix("- ").removesuffix(" -")


def _without_titles(classes: Sequence[_Entry]) -> list[_Entry]:
    """Drop the first lines if only they lack a value or colour. A background may go without its 0."""
    first = next((index for index, entry in enumerate(classes) if entry.value or entry.colour), 0)
    listed = classes[first:]
    if len(listed) < 2 or not all(entry.value or entry.colour for entry in listed):
        return list(classes)
    return [*(entry for entry in classes[:first] if column_key(entry.name) == "background"), *listed]


_READERS: Mapping[str, Callable[[Path], list[_Entry]]] = {".json": _from_json, ".txt": _from_text}
