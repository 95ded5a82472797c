"""Values that are written with a unit or a limit, as `72.3 kg`, `160 lb` and `<0.5`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle._recipes.timeseries.cells import Cells
from treadle._recipes.timeseries.durations import SECONDS, unit_named
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.variable_keys import VariableKeys

_PREFIXES = {"": 1, "k": 1e3, "h": 1e2, "d": 1e-1, "c": 1e-2, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12}
_SIZES: dict[str, tuple[str, float]] = {  # a unit's base, and its size in that
    prefix + base: (base, size)
    for base in ("g", "m", "l", "mol", "eq", "pa", "u")
    for prefix, size in _PREFIXES.items()
}
_SIZES |= {"lb": ("g", 453.59237), "oz": ("g", 28.349523125), "in": ("m", 0.0254), "ft": ("m", 0.3048)}
_SIZES |= {"mi": ("m", 1609.344), "mmhg": ("pa", 133.322387), "cmh2o": ("pa", 98.0665), "psi": ("pa", 6894.757)}
_SIZES |= {"bar": ("pa", 1e5), "mbar": ("pa", 100), "": ("", 1)}
_SIZES |= {unit: ("s", seconds) for unit, seconds in SECONDS.items()}
_KELVIN = {"c": (1, 273.15), "f": (5 / 9, 459.67 * 5 / 9), "k": (1, 0)}  # a factor and an offset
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
_FEW = 10


class Quantity(NamedTuple):
    number: str
    unit: str
    """Empty if it has none."""
    limit: str
    is_plainly_measured: bool
    """Whether the unit is a known one, and could not be part of a code such as `2C`."""


class Measured(NamedTuple):
    """A variable's cells."""

    values: np.ndarray
    """NaN unless it is a number."""
    is_text: np.ndarray
    """Whether it is neither a number nor missing."""
    unit: str | None = None


def unit_key(text: str) -> str:
    """The same for `°C` and `deg C`, and for `µg/L` and `mcg/l`."""
    key = re.sub(r"[\s\u00b0]", "", unicodedata.normalize("NFKC", text.replace("\u00ba", ""))).casefold()
    key = key.replace("\u03bc", "u").removesuffix(".")
    return "/".join(_SYNONYMS.get(part) or unit_named(part) or part for part in _SYNONYMS.get(key, key).split("/"))


def conversion(source: str, target: str) -> tuple[float, float] | None:
    """The factor and the offset from one unit's key to another's, if they measure the same."""
    if source == target:
        return 1, 0
    if source in _KELVIN and target in _KELVIN:
        (factor, offset), (target_factor, target_offset) = _KELVIN[source], _KELVIN[target]
        return factor / target_factor, (offset - target_offset) / target_factor
    if source.count("/") != target.count("/"):
        return None
    factor = 1.0
    for place, pair in enumerate(zip(source.split("/"), target.split("/"), strict=True)):
        (base, size), (target_base, target_size) = (_SIZES.get(part, (part, 1)) for part in pair)
        if base != target_base:
            return None
        factor *= target_size / size if place else size / target_size
    return factor, 0


class UnitReader:
    """Brings a table's variables into one unit each."""

    def __init__(self, cells: Cells, settings: TimeseriesSettings, keys: VariableKeys) -> None:
        self._key = keys
        self._cells = cells
        self._beyond_limit = settings.beyond_limit
        given = settings.units if isinstance(settings.units, dict) else {}
        self._given = {self._key(name): unit_key(unit) for name, unit in given.items()}

    def measured(
        self,
        name: str,
        column: str,
        rows: np.ndarray,
        plain: Measured,
        *,
        unit_column: str | None = None,
        is_numeric: bool = False,
    ) -> Measured:
        """`plain` has the bare numbers in these rows of the column, and the unit to bring all into, if one is known.

        It is returned as it is if the texts are categories, which `is_numeric` rules out.
        """
        given = self._given.get(self._key(name))
        has_percent = self._cells.has_percent(column)
        if not (plain.is_text.any() or unit_column or given or has_percent or plain.unit):
            return plain
        values, is_text = plain.values.copy(), plain.is_text.copy()
        units = {"": 0}  # each with its number
        row_units = np.zeros(len(rows), np.int32)
        if unit_column:
            places, texts = self._cells.categories(unit_column, rows)
            keys = ["" if self._cells.is_missing(text) else unit_key(text) for text in texts]
            row_units = np.array([units.setdefault(key, len(units)) for key in keys], np.int32)[places]
        written = np.flatnonzero(is_text | (has_percent & np.isfinite(values)))
        places, texts = self._cells.categories(column, rows[written])
        quantities = [_quantity(text) for text in texts]
        if plain.is_text.any() and not (is_numeric or given or _are_measurements(quantities)):
            return plain
        numbers, is_unread = self._cells.parsed([quantity.number if quantity else "x" for quantity in quantities])
        for place, quantity in enumerate(quantities):
            if quantity and quantity.limit and not is_unread[place]:
                numbers[place] = self._within_limit(numbers[place], quantity.limit)
                is_unread[place] = self._beyond_limit is None
        is_read = ~is_unread[places]
        values[written[is_read]] = numbers[places[is_read]]
        is_text[written[is_read]] = False
        in_cells = [units.setdefault(quantity.unit, len(units)) if quantity else 0 for quantity in quantities]
        cell_units = np.array(in_cells, np.int32)[places]
        row_units[written] = np.where(cell_units, cell_units, row_units[written])
        if is_text.any() or given == "any":  # the caller refuses the text, or takes it all for categories
            return Measured(values, is_text)

        bare_unit = given or _unit_in_heading(name, list(units))
        counts = Counter(dict(zip(units, np.bincount(row_units[np.isfinite(values)]).tolist(), strict=False)))
        named = sorted((unit for unit in counts if unit and counts[unit]), key=lambda unit: (-counts[unit], unit))
        target = plain.unit or bare_unit or next(iter(named), None)
        is_bare = (row_units == 0) & np.isfinite(values) & (values != 0)
        if is_bare.any() and not bare_unit and (named[1:] or cell_units[np.isfinite(values[written])].any()):
            cause = f"has no unit, where others are in {named[0]}. Give its unit, as in {_advice(name, named[0])}"
            raise self._cells.refusal(int(rows[is_bare.argmax()]), column, cause)
        for unit, number in units.items():
            source = unit or bare_unit or next(iter(named), None)
            is_in_unit = (row_units == number) & np.isfinite(values)
            if not source or not target or not is_in_unit.any():
                continue
            if not (line := conversion(source, target)):
                cause = (
                    f"is {name} in {source}, which cannot be converted to {target}. Convert it in the table. "
                    f"If the two are one unit, give {_advice(name, 'any')}; if these are codes, categorical={name!r}"
                )
                raise self._cells.refusal(int(rows[is_in_unit.argmax()]), column, cause)
            values[is_in_unit] = values[is_in_unit].astype(np.float64) * line[0] + line[1]
        return Measured(values, is_text, target)

    def _within_limit(self, number: float, limit: str) -> float:
        if self._beyond_limit == "missing":
            return np.nan
        return number / 2 if self._beyond_limit == "half" and limit[0] in "<\u2264" else number


def is_beyond_limit(text: str) -> bool:
    quantity = _quantity(text)
    return bool(quantity and quantity.limit)


def is_quantity(text: str) -> bool:
    quantity = _quantity(text)
    return bool(quantity and (quantity.is_plainly_measured or not quantity.unit))


def _quantity(text: str) -> Quantity | None:
    if not (match := _QUANTITY.fullmatch(text)):
        return None
    written = match["currency"] or match["unit"] or ""
    unit = unit_key(written)
    is_known = _is_known(unit) and (bool(match["gap"]) or len(written) > 1 or not written.isalpha())
    return Quantity(match["sign"] + match["number"], unit, match["limit"] or "", is_known)


def _is_known(unit: str) -> bool:
    return "/" in unit or unit in _SIZES or unit in _KELVIN or bool(re.fullmatch(f"%|{_CURRENCY}", unit))


def _are_measurements(quantities: Sequence[Quantity | None]) -> bool:
    """As opposed to codes, such as the stages `1a`, `1b` and `2a`."""
    found = [quantity for quantity in quantities if quantity]
    if len(found) <= len(quantities) / 2:
        return False
    units = {quantity.unit for quantity in found}
    has_many_numbers = len({quantity.number for quantity in found}) > _FEW * len(units)
    return has_many_numbers or all(quantity.is_plainly_measured for quantity in found)


def _unit_in_heading(name: str, units: Sequence[str]) -> str | None:
    """That of `Weight (kg)` or `weight_kg`, if some of the values name a unit that it converts to."""
    match = re.search(r"[(\[]([^()\[\]]+)[)\]]$|[_ ]([^_ ]+)$", name)
    unit = unit_key(match[1] or match[2]) if match else ""
    return unit if unit and any(other and conversion(other, unit) for other in units) else None


def _advice(name: str, unit: str) -> str:
    quoted = (text if re.fullmatch(r"\w[\w /]*", text) else f'"{text}"' for text in (name, unit))
    return "units='{{{}: {}}}'".format(*quoted)
