"""Unit conversion for values that are written with a unit or a limit, such as `72.3 kg`, `160 lb` and `<0.5`."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .cells import Cells
from .durations import SECONDS, time_unit_named
from .settings import TimeseriesSettings
from .variable_keys import VariableKeys

_PREFIXES = {"": 1, "k": 1e3, "h": 1e2, "d": 1e-1, "c": 1e-2, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12}
_BASE_AND_SIZE: dict[str, tuple[str, float]] = {  # a unit's base, and its size in that
    prefix + base: (base, size)
    for base in ("g", "m", "l", "mol", "eq", "pa", "u")
    for prefix, size in _PREFIXES.items()
}
_BASE_AND_SIZE |= {"lb": ("g", 453.59237), "oz": ("g", 28.349523125), "in": ("m", 0.0254), "ft": ("m", 0.3048)}
_BASE_AND_SIZE |= {"mi": ("m", 1609.344), "mmhg": ("pa", 133.322387), "cmh2o": ("pa", 98.0665), "psi": ("pa", 6894.757)}
_BASE_AND_SIZE |= {"bar": ("pa", 1e5), "mbar": ("pa", 100), "": ("", 1)}
_BASE_AND_SIZE |= {unit: ("s", seconds) for unit, seconds in SECONDS.items()}
_TO_KELVIN = {"c": (1, 273.15), "f": (5 / 9, 459.67 * 5 / 9), "k": (1, 0)}  # a factor and an offset
_SYNONYMS = {"kgs": "kg", "kilogram": "kg", "kilograms": "kg", "gram": "g", "grams": "g", "mcg": "ug", "cc": "ml"}
_SYNONYMS |= {"lbs": "lb", "pound": "lb", "pounds": "lb", "inch": "in", "inches": "in", "feet": "ft", "iu": "u"}
_SYNONYMS |= {"celsius": "c", "fahrenheit": "f", "degc": "c", "degf": "f", "bpm": "/min", "beats/min": "/min"}
_SYNONYMS |= {"mph": "mi/h", "kph": "km/h", "percent": "%"}

_CURRENCY = "[$\u20ac\u00a3\u00a5]"
_QUANTITY = re.compile(
    rf"(?P<limit>[<>]=?|[\u2264\u2265])?\s?(?P<sign>-?)(?P<currency>{_CURRENCY})?\s?"
    r"(?P<number>[+\u2212-]?[.,]?\d(?:[\d.,'\u2019]|\s(?=\d{3}))*(?:[eE][+-]?\d+)?)(?P<gap>\s?)"
    rf"(?P<unit>(?:\u00b0 |(?i:deg |mm ))?"
    rf"(?:[^\W\d_]|[%\u00b0\u2103\u2109]|/(?!\d)|(?<=\s)x?10[\^*]|{_CURRENCY})\S{{0,15}})?"
)
_MAX_CODES_PER_SUFFIX = 10  # texts such as 1a, 2a and 3a with more numbers than this are measurements


class Quantity(NamedTuple):
    """The parts of a cell such as `<0.5 mg/L`."""

    number: str
    unit: str
    """Its `unit_key`, or empty if it has none."""
    limit: str
    """A sign such as `<`, or empty."""
    has_known_unit: bool
    """Whether the unit is a known one, and could not be part of a code such as `2C`."""


class VariableCells(NamedTuple):
    """Where a variable stands in a table: a whole column, or some rows of a long table's values."""

    cells: Cells
    heading: str
    rows: np.ndarray
    values: np.ndarray
    """What `Cells.numbers` gives for these rows, as is `is_text`."""
    is_text: np.ndarray
    unit_column: str | None = None


class Measurements(NamedTuple):
    """A variable's cells as numbers in one unit."""

    values: np.ndarray
    """NaN where the cell is no number."""
    is_text: np.ndarray
    """Whether the cell is neither a number nor missing."""
    unit: str | None = None


class _UnitsByRow(NamedTuple):
    """The unit in which each of a variable's values is written."""

    units: list[str]
    """The first is the empty one."""
    codes: np.ndarray
    """For each row, an index into `units`."""
    are_in_cells: bool
    """Whether some value has its unit in its own cell, and not only in a column of units."""


def unit_key(text: str) -> str:
    """Return the same for `°C` and `deg C`, and for `µg/L` and `mcg/l`."""
    key = re.sub(r"[\s\u00b0]", "", unicodedata.normalize("NFKC", text.replace("\u00ba", ""))).casefold()
    key = key.replace("\u03bc", "u").removesuffix(".")
    return "/".join(_SYNONYMS.get(part) or time_unit_named(part) or part for part in _SYNONYMS.get(key, key).split("/"))


def conversion(source: str, target: str) -> tuple[float, float] | None:
    """Return the factor and the offset from one unit's key to another's, or `None` if they measure other things."""
    if source == target:
        return 1, 0
    if source in _TO_KELVIN and target in _TO_KELVIN:
        factor, offset = _TO_KELVIN[source]
        target_factor, target_offset = _TO_KELVIN[target]
        return factor / target_factor, (offset - target_offset) / target_factor
    if source.count("/") != target.count("/"):
        return None
    factor = 1.0
    for index, (part, target_part) in enumerate(zip(source.split("/"), target.split("/"), strict=True)):
        base, size = _BASE_AND_SIZE.get(part, (part, 1))
        target_base, target_size = _BASE_AND_SIZE.get(target_part, (target_part, 1))
        if base != target_base:
            return None
        is_denominator = index > 0
        factor *= target_size / size if is_denominator else size / target_size
    return factor, 0


class UnitReader:
    """Reads the units and limits in a variable's cells, and converts its values to one unit."""

    def __init__(self, settings: TimeseriesSettings, keys: VariableKeys) -> None:
        self._key = keys
        self._beyond_limit = settings.beyond_limit
        self._user_units = {keys(name): unit_key(unit) for name, unit in settings.named_units().items()}

    def read(self, name: str, column: VariableCells, target: str | None, *, is_numeric: bool) -> Measurements:
        """Return the variable's values in one unit. If its texts are categories, they stay text.

        Args:
            name: The variable's name.
            column: Its cells, with the bare numbers already parsed.
            target: The unit to convert to, if an earlier table or the run has fixed one.
            is_numeric: Whether it is known not to be categorical.
        """
        cells = column.cells
        unchanged = Measurements(column.values, column.is_text, target)
        user_unit = self._user_units.get(self._key(name))
        has_percent = cells.has_percent(column.heading)
        if not (column.is_text.any() or column.unit_column or user_unit or has_percent or target):
            return unchanged

        # A percentage has been parsed as a number, but its unit is still to be read.
        unparsed = np.flatnonzero(column.is_text | (has_percent & np.isfinite(column.values)))
        codes, texts = cells.categories(column.heading, column.rows[unparsed])
        quantities = [_parse_quantity(text) for text in texts]
        if column.is_text.any() and not (is_numeric or user_unit or _are_measurements(quantities)):
            return unchanged

        numbers, is_unreadable = self._numbers_of(quantities, cells)
        is_read = ~is_unreadable[codes]
        values = column.values.copy()
        is_text = column.is_text.copy()
        values[unparsed[is_read]] = numbers[codes[is_read]]
        is_text[unparsed[is_read]] = False
        if is_text.any() or user_unit == "any":  # the caller refuses the text, or takes it all for categories
            return Measurements(values, is_text)

        units, unit_codes = _units_in_column(column)
        quantity_units = [units.setdefault(quantity.unit, len(units)) if quantity else 0 for quantity in quantities]
        cell_codes = np.array(quantity_units, np.int32)[codes]
        unit_codes[unparsed] = np.where(cell_codes, cell_codes, unit_codes[unparsed])
        are_in_cells = bool(cell_codes[np.isfinite(values[unparsed])].any())
        by_row = _UnitsByRow(list(units), unit_codes, are_in_cells)
        bare_unit = user_unit or _unit_in_heading(name, by_row.units)
        return Measurements(values, is_text, _convert_in_place(values, name, column, by_row, bare_unit, target))

    def _numbers_of(self, quantities: Sequence[Quantity | None], cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Return each quantity's value, and which have none: other text, and limits without `beyond_limit`."""
        numbers, is_unreadable = cells.parse_numbers([quantity.number if quantity else "x" for quantity in quantities])
        for index, quantity in enumerate(quantities):
            if quantity and quantity.limit and not is_unreadable[index]:
                if self._beyond_limit is None:
                    is_unreadable[index] = True
                elif self._beyond_limit == "missing":
                    numbers[index] = np.nan
                elif self._beyond_limit == "half" and quantity.limit[0] in "<\u2264":
                    numbers[index] /= 2
        return numbers, is_unreadable


def is_beyond_limit(text: str) -> bool:
    """Return whether the text is a limit of detection, such as `<0.5`."""
    quantity = _parse_quantity(text)
    return bool(quantity and quantity.limit)


def is_quantity(text: str) -> bool:
    """Return whether the text is a number with a known unit or with none."""
    quantity = _parse_quantity(text)
    return bool(quantity and (quantity.has_known_unit or not quantity.unit))


def _units_in_column(column: VariableCells) -> tuple[dict[str, int], np.ndarray]:
    """Return a code for each unit in the variable's column of units, and each row's code. 0 stands for no unit."""
    units = {"": 0}
    if not column.unit_column:
        return units, np.zeros(len(column.rows), np.int32)
    codes, texts = column.cells.categories(column.unit_column, column.rows)
    keys = ["" if column.cells.is_missing(text) else unit_key(text) for text in texts]
    return units, np.array([units.setdefault(key, len(units)) for key in keys], np.int32)[codes]


def _convert_in_place(
    values: np.ndarray, name: str, column: VariableCells, by_row: _UnitsByRow, bare_unit: str | None, target: str | None
) -> str | None:
    """Convert the values to `target`, or else to the unit of bare numbers, or else to the commonest. Return that."""
    is_number = np.isfinite(values)
    counts = dict(zip(by_row.units, np.bincount(by_row.codes[is_number]).tolist(), strict=False))
    used_units = sorted((unit for unit in counts if unit and counts[unit]), key=lambda unit: (-counts[unit], unit))

    is_bare = (by_row.codes == 0) & is_number & (values != 0)
    if is_bare.any() and not bare_unit and (len(used_units) > 1 or by_row.are_in_cells):
        cause = f"has no unit, where others are in {used_units[0]}. Give its unit, as in {_advice(name, used_units[0])}"
        raise column.cells.error(int(column.rows[is_bare.argmax()]), column.heading, cause)

    default_unit = bare_unit or next(iter(used_units), None)
    target = target or default_unit
    for code, unit in enumerate(by_row.units):
        source = unit or default_unit
        is_in_unit = (by_row.codes == code) & np.isfinite(values)
        if not source or not target or not is_in_unit.any():
            continue
        if not (factor_and_offset := conversion(source, target)):
            cause = (
                f"is {name} in {source}, which cannot be converted to {target}. Convert it in the table. "
                f"If the two are one unit, give {_advice(name, 'any')}; if these are codes, categorical={name!r}"
            )
            raise column.cells.error(int(column.rows[is_in_unit.argmax()]), column.heading, cause)
        factor, offset = factor_and_offset
        values[is_in_unit] = values[is_in_unit].astype(np.float64) * factor + offset
    return target


def _parse_quantity(text: str) -> Quantity | None:
    if not (match := _QUANTITY.fullmatch(text)):
        return None
    suffix = match["currency"] or match["unit"] or ""
    unit = unit_key(suffix)
    may_be_code = len(suffix) == 1 and suffix.isalpha() and not match["gap"]
    return Quantity(match["sign"] + match["number"], unit, match["limit"] or "", _is_known(unit) and not may_be_code)


def _is_known(unit: str) -> bool:
    return "/" in unit or unit in _BASE_AND_SIZE or unit in _TO_KELVIN or bool(re.fullmatch(f"%|{_CURRENCY}", unit))


def _are_measurements(quantities: Sequence[Quantity | None]) -> bool:
    """Return whether a column's distinct texts are measurements, and no codes such as the stages `1a` and `2b`."""
    parsed = [quantity for quantity in quantities if quantity]
    if len(parsed) <= len(quantities) / 2:
        return False
    units = {quantity.unit for quantity in parsed}
    has_many_numbers = len({quantity.number for quantity in parsed}) > _MAX_CODES_PER_SUFFIX * len(units)
    return has_many_numbers or all(quantity.has_known_unit for quantity in parsed)


def _unit_in_heading(name: str, units: Sequence[str]) -> str | None:
    """Return the unit of `Weight (kg)` or `weight_kg`, if some of the values name a unit that it converts to."""
    match = re.search(r"[(\[]([^()\[\]]+)[)\]]$|[_ ]([^_ ]+)$", name)
    unit = unit_key(match[1] or match[2]) if match else ""
    return unit if unit and any(other and conversion(other, unit) for other in units) else None


def _advice(name: str, unit: str) -> str:
    """Return the setting that gives a variable this unit, as it is typed in a shell."""
    quoted = (text if re.fullmatch(r"\w[\w /]*", text) else f'"{text}"' for text in (name, unit))
    return "units='{{{}: {}}}'".format(*quoted)
