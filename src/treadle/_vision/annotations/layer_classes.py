"""Finding the classes of a map's polygons among their attributes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from treadle._formats.labels import label_key
from treadle._formats.tables import column_key
from treadle._vision.annotations.entries import colour_of
from treadle._vision.annotations.map_layers import MapLayer
from treadle._vision.annotations.shapes import Colour
from treadle.errors import DataError, SettingError, did_you_mean

_Column = Sequence[str | None]

_CLASS_FIELDS = (
    *("class", "classname", "classes", "label", "labelname", "classlabel", "category", "cname", "landcover", "lulc"),
    *("lc", "lcclass", "lctype", "cover", "covertype", "landuse", "crop", "croptype", "species", "habitat"),
    *("classid", "classvalue", "classcode", "labelid", "categoryid", "cid", "gridcode", "dn"),
)
"""The likeliest first. Each may hold names or numbers."""
_VAGUE_FIELDS = ("type", "name", "code", "value", "id")
"""These hold classes only if every feature has a value, and the values repeat."""
_OTHER_FIELDS = {"split", "subset", "color", "colour", "fill", "stroke", "red", "green", "blue"}
_MAX_CLASSES = 254
_MIN_AGREEMENT = 0.8


@dataclass(frozen=True)
class LayerClasses:
    """The classes of the features of some layers.

    Args:
        attribute: The one that gives them, or None if none does.
        labels: For each layer that has that attribute, its features' classes. None stands for an empty one.
        ids: The classes' numbers by their names, if they have numbers.
        colours: Their red, green and blue, if the attributes give them.
        conflict: A sentence on the features whose number and name disagree, if there are any.
    """

    attribute: str | None = None
    labels: Mapping[MapLayer, _Column] = field(default_factory=dict)
    ids: Mapping[str, int] = field(default_factory=dict)
    colours: Mapping[str, Colour] = field(default_factory=dict)
    conflict: str | None = None


def layer_classes(layers: Sequence[MapLayer], class_field: str = "auto") -> LayerClasses:
    """Return the classes of the layers' features. Numbers in one attribute take their names from another.

    Args:
        layers: Those of one data set.
        class_field: The attribute's name, `none`, or `auto`. With `auto`, a `DataError` is raised if an attribute of
            an unknown name may hold classes.
    """
    if class_field.lower() == "none":
        return LayerClasses()
    is_chosen = class_field.lower() != "auto"
    columns = _joined_columns(layers)
    headings = {column_key(name): name for layer in layers for name in layer.fields}
    if is_chosen and column_key(class_field) not in columns:
        raise SettingError(
            f"class_field={class_field} is no attribute of {layers[0].path}, which has "
            f"{', '.join(list(headings.values())[:20]) or 'none'}.{did_you_mean(class_field, list(headings.values()))}"
        )
    key = column_key(class_field) if is_chosen else next(iter(_likely_fields(columns)), None)
    if key is None:
        _refuse_unknown_fields(columns, headings, layers[0])
        return LayerClasses()

    layers = [layer for layer in layers if key in map(column_key, layer.fields)]
    columns = _joined_columns(layers)
    labels = columns[key]
    ids = {label: int(label) for label in labels if label} if _holds_numbers(labels) else {}
    conflict = None
    if partner := _partner_of(key, columns):
        number_key, name_key = (key, partner) if ids else (partner, key)
        name_of = _names_of_numbers(columns[number_key], columns[name_key])
        named = [name_of.get(number) if number else name for number, name in _rows(columns, number_key, name_key)]
        differing = [
            index + 1
            for index, (label, name) in enumerate(zip(named, columns[name_key], strict=True))
            if label and name and label_key(label) != label_key(name)
        ]
        if not (differing and is_chosen and key == name_key):
            key, labels = number_key, named
        ids = {name: int(number) for number, name in name_of.items() if number}
        if differing and not is_chosen:
            conflict = (
                f"{headings[number_key]} and {headings[name_key]} disagree for {len(differing):,} feature(s) of "
                f"{layers[0].path.name} (number {', '.join(map(str, differing[:8]))}). {headings[number_key]} is "
                f"followed; class_field={headings[name_key]} follows the names."
            )
    ends = np.cumsum([_num_features(layer) for layer in layers]).tolist()
    by_layer = {layer: labels[start:end] for layer, start, end in zip(layers, [0, *ends], ends, strict=False)}
    return LayerClasses(headings[key], by_layer, ids, _colours(labels, columns), conflict)


def _num_features(layer: MapLayer) -> int:
    return len(next(iter(layer.fields.values()), ()))


def _joined_columns(layers: Sequence[MapLayer]) -> dict[str, list[str | None]]:
    """Return the attributes of all layers' features, one layer after another, by the keys of their names."""
    keyed = [{column_key(name): values for name, values in layer.fields.items()} for layer in layers]
    columns: dict[str, list[str | None]] = {key: [] for fields in keyed for key in fields}
    for layer, fields in zip(layers, keyed, strict=True):
        for key, column in columns.items():
            column += fields.get(key) or [None] * _num_features(layer)
    return columns


def _rows(columns: Mapping[str, _Column], first: str, second: str) -> list[tuple[str | None, str | None]]:
    return list(zip(columns[first], columns[second], strict=True))


def _likely_fields(columns: Mapping[str, _Column]) -> list[str]:
    known = [key for key in _CLASS_FIELDS if any(columns.get(key, ()))]
    return known + [key for key in _VAGUE_FIELDS if key in columns and _looks_like_classes(columns[key])]


def _looks_like_classes(column: _Column) -> bool:
    return all(column) and 2 <= len(set(column)) <= min(len(column) * 2 / 3, _MAX_CLASSES)


def _holds_numbers(column: _Column) -> bool:
    return all(re.fullmatch("[0-9]{1,9}", value) for value in set(column) if value)


def _refuse_unknown_fields(columns: Mapping[str, _Column], headings: Mapping[str, str], layer: MapLayer) -> None:
    """Raise if an attribute may hold classes. Flags and measurements do not."""
    choices = []
    for key, column in columns.items():
        values = sorted(filter(None, set(column)))
        is_measurement = any(re.fullmatch(r"-?[0-9]*\.[0-9]+(e.*)?|-[0-9]+", value) for value in values)
        is_flag = values in (["0", "1"], ["False", "True"])
        if key not in _OTHER_FIELDS and _looks_like_classes(column) and not (is_measurement or is_flag):
            choices.append(f"  class_field={headings[key]!r}  # {', '.join(values[:5])[:80]}")
    if choices:
        raise DataError(
            f"Say which attribute of {layer.path} holds the classes, with one of:\n"
            + "\n".join([*choices[:10], "  class_field=none  # all polygons are of one class"])
        )


def _partner_of(key: str, columns: Mapping[str, _Column]) -> str | None:
    """Return the attribute that names the numbers in `key`, or numbers its names, in nearly every feature."""
    is_numbered = _holds_numbers(columns[key])
    codes = [other for other in ("code", "value") if other in columns]  # with a polygon for each class, none repeats
    for other in [*_likely_fields(columns), *codes]:
        if _holds_numbers(columns[other]) == is_numbered:
            continue
        number_key, name_key = (key, other) if is_numbered else (other, key)
        name_of = _names_of_numbers(columns[number_key], columns[name_key])
        pairs = [(number, name) for number, name in _rows(columns, number_key, name_key) if number and name]
        num_agreeing = sum(label_key(name_of.get(number, "")) == label_key(name) for number, name in pairs)
        if name_of and num_agreeing >= _MIN_AGREEMENT * len(pairs):
            return other
    return None


def _names_of_numbers(numbers: _Column, names: _Column) -> dict[str | None, str]:
    """Give each number a name of its own, so that most features agree. Empty if there are not as many of each."""
    from scipy.optimize import linear_sum_assignment

    spellings = {label_key(name): name for name, _ in Counter(filter(None, names)).most_common()[::-1]}
    distinct_numbers = sorted(set(filter(None, numbers)))
    if not 0 < len(distinct_numbers) == len(spellings) <= _MAX_CLASSES:
        return {}
    keys = sorted(spellings)
    counts = Counter((number, label_key(name)) for number, name in zip(numbers, names, strict=True) if name)
    table = [[counts[number, key] for key in keys] for number in distinct_numbers]
    rows, columns = linear_sum_assignment(table, maximize=True)
    return {distinct_numbers[row]: spellings[keys[column]] for row, column in zip(rows, columns, strict=True)}


def _colours(labels: _Column, columns: Mapping[str, _Column]) -> dict[str, Colour]:
    """Return each class's colour, from `#3c1098` in one attribute or from three, as ArcGIS writes them."""
    colours: dict[str, Colour] = {}
    for label, index in {label: index for index, label in enumerate(labels) if label}.items():
        row = {key: column[index] for key, column in columns.items()}
        levels = [row.get(band) or "" for band in ("red", "green", "blue")]
        if colour := colour_of(row.get("color") or row.get("colour") or row.get("fill")):
            colours[label] = colour
        elif all(re.fullmatch("[0-9]{1,3}", level) and int(level) < 256 for level in levels):
            red, green, blue = map(int, levels)
            colours[label] = red, green, blue
    return colours
