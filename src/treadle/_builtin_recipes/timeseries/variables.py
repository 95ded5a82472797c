"""Reading a variable's cells, in one table or several, as numbers in one unit or as categories."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from treadle.errors import DataError

from .cells import Cells, looks_numeric
from .facts import Encodings, TimeseriesFacts
from .records import Variable, canonical_names
from .settings import TimeseriesSettings
from .units import Measurements, UnitReader, VariableCells, is_beyond_limit, is_quantity
from .variable_keys import VariableKeys

_MAX_CLASSES = 10
_MAX_CODES = 20
_MINUS_GRADES = ("-", "--", "\u2013")
_PLUS_GRADE = re.compile(r"\++|\d\+|\+/?-|\u00b1")


class VariableReader:
    """Collects the variables of all tables. Those of a stored run keep their type and their unit."""

    def __init__(self, settings: TimeseriesSettings, facts: TimeseriesFacts, keys: VariableKeys) -> None:
        self._settings = settings
        self._key = keys
        self._unit_reader = UnitReader(settings, keys)
        self._stored: Encodings = facts.get("variables", {})
        self._stored_classes = None if settings.positive else facts.get("classes")
        self._is_categorical = {key: "levels" in encoding for key, encoding in self._stored.items()}
        self._is_categorical |= dict.fromkeys(map(keys, settings.categorical), True)
        self._is_regression = facts["classes"] is None if "classes" in facts else settings.task == "regress"
        self._is_classification = bool(facts.get("classes") or settings.positive or settings.task == "classify")
        self._variables: dict[str, Variable] = {}
        self.units: dict[str, str] = dict(facts.get("units", {}))

    def add(self, name: str, subjects: np.ndarray, times: np.ndarray, column: VariableCells) -> None:
        """Add one table's observations of a variable. Missing values and rows with an infinite time are dropped."""
        key = self._key(name)
        earlier = self._variables.get(key)
        is_categorical = self._is_known_categorical(name, column)
        values = None if is_categorical else self._read_numbers(name, column, is_numeric=is_categorical is False)
        levels = None
        if values is None:
            earlier_levels = earlier.levels if earlier else None
            values, levels = _read_categories(column, earlier_levels or (), self._stored_levels(key))
        variable = Variable(name, subjects, times, values, levels).where(np.isfinite(values) & ~np.isinf(times))
        if earlier:
            variable = Variable(
                earlier.name,
                np.concatenate([earlier.subjects, variable.subjects]),
                np.concatenate([earlier.times, variable.times]),
                np.concatenate([earlier.values, variable.values]),
                levels,
            )
        self._variables[key] = variable

    def read_label(self, name: str, column: VariableCells) -> Measurements:
        """Return a label's cells. A few distinct quantities, such as doses, stay the names of classes."""
        codes, texts = column.cells.categories(column.heading, column.rows)
        is_classification = self._is_classification or (len(texts) <= _MAX_CLASSES and not self._is_regression)
        if not is_classification:
            return self._read_with_units(name, column, is_numeric=self._is_regression)
        if self._stored_classes and not set(self._stored_classes) & set(_MINUS_GRADES):
            return Measurements(column.values, column.is_text)
        is_minus = _are_minus_grades(column.cells, texts, self._stored_classes or self._settings.positive or ())
        return Measurements(column.values, column.is_text | is_minus[codes])

    def variables(self) -> dict[str, Variable]:
        """Return the variables in the order of their keys, each with one spelling of its levels."""
        return {key: self._with_canonical_levels(key) for key in sorted(self._variables)}

    def _is_known_categorical(self, name: str, column: VariableCells) -> bool | None:
        """Return what the run, the settings, an earlier table or the file's type say, or `None` if none tells."""
        key = self._key(name)
        if key in self._is_categorical:
            return self._is_categorical[key]
        earlier = self._variables.get(key)
        if earlier and len(earlier.values):
            return earlier.levels is not None
        if name == column.heading and column.cells.table.declared_types(name) == {"categories"}:
            return True
        return None

    def _stored_levels(self, key: str) -> Sequence[str]:
        return self._stored[key].get("levels", ()) if key in self._stored else ()

    def _read_with_units(self, name: str, column: VariableCells, *, is_numeric: bool) -> Measurements:
        key = self._key(name)
        if self._settings.units == "text":
            return Measurements(column.values, column.is_text, self.units.get(key))
        measurements = self._unit_reader.read(name, column, self.units.get(key), is_numeric=is_numeric)
        if measurements.unit:
            self.units[key] = measurements.unit
        return measurements

    def _read_numbers(self, name: str, column: VariableCells, *, is_numeric: bool) -> np.ndarray | None:
        """Return the values, or `None` if the cells hold categories. Raise a `DataError` for text among numbers."""
        codes, texts = column.cells.categories(column.heading, column.rows[column.is_text])
        is_text = column.is_text.copy()  # among numbers, `None` is a missing value
        is_text[column.is_text] = np.array([text.casefold() != "none" for text in texts], bool)[codes]
        measurements = self._read_with_units(name, column._replace(is_text=is_text), is_numeric=is_numeric)
        text_rows = column.rows[measurements.is_text]
        texts = column.cells.categories(column.heading, text_rows)[1]
        if not texts:
            return measurements.values

        # Distinct cells are counted, not rows.
        num_almost_numbers = sum(looks_numeric(text) or is_quantity(text) for text in texts)
        num_numbers = len(np.unique(measurements.values[np.isfinite(measurements.values)][:999]))
        num_words = len(texts) - num_almost_numbers
        if is_numeric or num_words <= num_numbers + num_almost_numbers:
            raise _not_a_number_error(name, column, int(text_rows[0]), texts[0])
        if _hold_several_numbers(texts):
            cause = f"is not one number. Give each number a column, or give exclude={name!r} or categorical={name!r}"
            raise column.cells.error(int(text_rows[0]), column.heading, cause)
        return None

    def _with_canonical_levels(self, key: str) -> Variable:
        """Return the variable with its levels sorted, the spellings of each merged, and unused ones dropped."""
        variable = self._variables[key]
        if variable.levels is None:
            return variable
        counts = np.bincount(variable.values.astype(int), minlength=len(variable.levels)).tolist()
        used = Counter({level: count for level, count in zip(variable.levels, counts, strict=True) if count})
        names = canonical_names(used, self._stored_levels(key), self._settings.spelling, f"values of {variable.name}")
        level_codes = {level: code for code, level in enumerate(sorted(set(names.values())))}
        new_codes = np.array(
            [level_codes[names[text]] if text in names else -1 for text in variable.levels], np.float32
        )
        return variable._replace(values=new_codes[variable.values.astype(int)], levels=list(level_codes))


def _read_categories(
    column: VariableCells, earlier_levels: Sequence[str], stored_levels: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """Return each cell's index among the levels, or NaN if it is missing; and the levels, the earlier ones first."""
    codes, texts = column.cells.categories(column.heading, column.rows)
    levels = list(dict.fromkeys([*earlier_levels, *texts]))
    level_codes = {level: code for code, level in enumerate(levels)}
    is_present = np.isfinite(column.values) | column.is_text
    is_present |= _are_minus_grades(column.cells, texts, [*earlier_levels, *stored_levels])[codes]
    values = np.array([level_codes[text] for text in texts], np.float32)[codes]
    return np.where(is_present, values, np.nan), levels


def _are_minus_grades(cells: Cells, texts: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Return which texts are a `-` that means negative, not missing: the texts or the `known` levels include a `+`."""
    is_graded = any(map(_PLUS_GRADE.fullmatch, [*texts, *known]))
    return np.array([is_graded and text in _MINUS_GRADES and text not in cells.user_markers for text in texts], bool)


def _hold_several_numbers(texts: Sequence[str]) -> bool:
    """Return whether many texts, of a few shapes, are short numbers such as `120/80`. Dates and ids are longer."""
    numeric = [text for text in texts if re.match(r"\d{1,3}\D", text) and sum(map(str.isdigit, text)) <= 6]
    shapes = {re.sub(r"\d+([.,]\d+)?", "0", text) for text in numeric}
    return len(numeric) > max(_MAX_CODES, len(texts) / 2) and len(shapes) <= 3


def _not_a_number_error(name: str, column: VariableCells, row: int, text: str) -> DataError:
    if is_beyond_limit(text):
        advice = "To take the limit, or half a lower limit, or nothing, give beyond_limit=limit, half or missing"
    else:
        advice = f"If it marks a missing one, give missing={text[:20]!r}"
    return column.cells.error(row, column.heading, f"is no number. {advice}; if it is a code, categorical={name!r}")
