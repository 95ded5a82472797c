"""From a variable's cells, in one table or several, to numbers in one unit or to categories."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle._recipes.timeseries.cells import Cells, looks_numeric
from treadle._recipes.timeseries.records import Variable, unified
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.units import Measured, UnitReader, is_beyond_limit, is_quantity
from treadle._recipes.timeseries.variable_keys import VariableKeys
from treadle.errors import DataError

_MOST_CLASSES, _MOST_CODES = 10, 20
_MINUS_GRADES = ("-", "--", "\u2013")
_PLUS_GRADE = re.compile(r"\++|\d\+|\+/?-|\u00b1")


class Column(NamedTuple):
    """Where a variable stands in a table: a whole column, or some rows of a long table's values."""

    cells: Cells
    heading: str
    rows: np.ndarray
    values: np.ndarray
    is_text: np.ndarray
    unit_column: str | None = None


class VariableReader:
    """`facts` are those of the run, whose variables keep their kinds and their units."""

    def __init__(self, settings: TimeseriesSettings, facts: Mapping[str, Any], keys: VariableKeys) -> None:
        self._key = keys
        self._settings = settings
        self._stored = facts.get("variables", {})
        self._has_levels = {key: "levels" in entry for key, entry in self._stored.items()}
        self._has_levels |= dict.fromkeys(map(self._key, settings.categorical), True)
        self._is_regression = facts["classes"] is None if "classes" in facts else settings.task == "regress"
        self._is_classification = bool(facts.get("classes") or settings.positive or settings.task == "classify")
        self._stored_classes = None if settings.positive else facts.get("classes")
        self._variables: dict[str, Variable] = {}
        self.units: dict[str, str] = dict(facts.get("units", {}))

    def add(self, name: str, subjects: np.ndarray, times: np.ndarray, column: Column) -> None:
        key = self._key(name)
        earlier = self._variables.get(key)
        has_levels = self._has_levels.get(key, earlier.levels is not None if earlier and len(earlier.values) else None)
        if has_levels is None and column.cells.table.kinds(column.heading) == {"categories"} and name == column.heading:
            has_levels = True
        values = None if has_levels else self._numbers(name, column, is_numeric=has_levels is False)
        if values is None:
            values, levels = _coded(
                column, (earlier and earlier.levels) or (), self._stored.get(key, {}).get("levels", ())
            )
        else:
            levels = None
        variable = Variable(name, subjects, times, values, levels).where(np.isfinite(values) & ~np.isinf(times))
        if earlier:
            subjects, times, values = map(np.concatenate, zip(earlier[1:4], variable[1:4], strict=True))
            variable = Variable(earlier.name, subjects, times, values, levels)
        self._variables[key] = variable

    def label(self, name: str, column: Column) -> Measured:
        """A few different quantities, such as doses, stay the names of classes."""
        is_few = len(column.cells.categories(column.heading, column.rows)[1]) <= _MOST_CLASSES
        if self._is_classification or (is_few and not self._is_regression):
            if self._stored_classes and not set(self._stored_classes) & set(_MINUS_GRADES):
                return Measured(column.values, column.is_text)
            codes, texts = column.cells.categories(column.heading, column.rows)
            known = self._stored_classes or self._settings.positive or ()
            return Measured(column.values, column.is_text | _are_minus_grades(column.cells, texts, known)[codes])
        return self._measured(name, column, is_numeric=self._is_regression)

    def variables(self) -> dict[str, Variable]:
        """In the order of their keys, each with one spelling of its levels."""
        return {key: self._with_levels_unified(key) for key in sorted(self._variables)}

    def _measured(self, name: str, column: Column, *, is_numeric: bool) -> Measured:
        plain = Measured(column.values, column.is_text, self.units.get(self._key(name)))
        if self._settings.units == "text":
            return plain
        measured = UnitReader(column.cells, self._settings, self._key).measured(
            name, column.heading, column.rows, plain, unit_column=column.unit_column, is_numeric=is_numeric
        )
        if measured.unit:
            self.units[self._key(name)] = measured.unit
        return measured

    def _numbers(self, name: str, column: Column, *, is_numeric: bool) -> np.ndarray | None:
        """`None` if the cells hold categories."""
        places, texts = column.cells.categories(column.heading, column.rows[column.is_text])
        is_text = column.is_text.copy()
        is_text[column.is_text] = np.array([text.casefold() != "none" for text in texts], bool)[places]
        measured = self._measured(name, column._replace(is_text=is_text), is_numeric=is_numeric)
        rows = column.rows[measured.is_text]
        words = column.cells.categories(column.heading, rows)[1]
        if not words:
            return measured.values
        figures = sum(looks_numeric(word) or is_quantity(word) for word in words)
        numbers = len(np.unique(measured.values[np.isfinite(measured.values)][:999]))
        if not is_numeric and len(words) - figures > numbers + figures:  # by kinds, not rows
            if _are_figures(words):
                cause = (
                    f"is not one number. Give each number a column, or give exclude={name!r} or categorical={name!r}"
                )
                raise column.cells.refusal(int(rows[0]), column.heading, cause)
            return None
        raise _no_number(name, column, int(rows[0]), words[0])

    def _with_levels_unified(self, key: str) -> Variable:
        variable = self._variables[key]
        if variable.levels is None:
            return variable
        counts = np.bincount(variable.values.astype(int), minlength=len(variable.levels)).tolist()
        known = self._stored.get(key, {}).get("levels", ())
        seen = +Counter(dict(zip(variable.levels, counts, strict=True)))
        names = unified(seen, known, self._settings.spelling, f"values of {variable.name}")
        numbers = {level: number for number, level in enumerate(sorted(set(names.values())))}
        codes = np.array([numbers[names[text]] if text in names else -1 for text in variable.levels], np.float32)
        return variable._replace(values=codes[variable.values.astype(int)], levels=list(numbers))


def _coded(column: Column, earlier: Sequence[str], stored: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each cell's place among the levels, which begin with the `earlier` ones, or NaN."""
    places, texts = column.cells.categories(column.heading, column.rows)
    levels = list(dict.fromkeys([*earlier, *texts]))
    numbers = {level: number for number, level in enumerate(levels)}
    is_given = np.isfinite(column.values) | column.is_text
    is_given |= _are_minus_grades(column.cells, texts, [*earlier, *stored])[places]
    codes = np.array([numbers[text] for text in texts], np.float32)[places]
    return np.where(is_given, codes, np.nan), levels


def _are_minus_grades(cells: Cells, texts: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Return which texts are a `-` that means negative, not missing: the texts or the `known` levels include a `+`."""
    is_graded = any(map(_PLUS_GRADE.fullmatch, [*texts, *known]))
    return np.array([is_graded and text in _MINUS_GRADES and text not in cells.user_markers for text in texts], bool)


def _are_figures(words: Sequence[str]) -> bool:
    """Many texts of a few shapes that begin with a short number, as `120/80`. Dates and record numbers are longer."""
    figures = [word for word in words if re.match(r"\d{1,3}\D", word) and sum(map(str.isdigit, word)) <= 6]
    shapes = {re.sub(r"\d+([.,]\d+)?", "0", word) for word in figures}
    return len(figures) > max(_MOST_CODES, len(words) / 2) and len(shapes) <= 3


def _no_number(name: str, column: Column, row: int, word: str) -> DataError:
    if is_beyond_limit(word):
        advice = "To take the limit, or half a lower limit, or nothing, give beyond_limit=limit, half or missing"
    else:
        advice = f"If it marks a missing one, give missing={word[:20]!r}"
    return column.cells.refusal(row, column.heading, f"is no number. {advice}; if it is a code, categorical={name!r}")
