"""Coordinates in a table's cells, with either decimal mark, and those that stand for a missing joint."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from treadle._formats.labels import is_missing
from treadle._formats.numbers import DecimalMark, NumberFormat, fitting_marks, is_ambiguous, parse_number
from treadle._formats.tables import Row

if TYPE_CHECKING:
    import numpy as np
from treadle.errors import DataError

_MISSING_IN_ANY_CASE = {"", "nan", "na", "n/a", "#n/a", "none", "null"}
_PLAIN = re.compile(r"-?[0-9]{1,20}(\.[0-9]*)?")
_LARGEST_COORDINATE = 100_000
"""None reaches it, so `123,456` has a decimal comma."""
_LARGE_MARKERS = (9999, 32767, 65535, 99999, 999999)


class Coordinates:
    """Reads a file's cells as numbers. Whether `1,200` or `1.200` is over a thousand, the file's other numbers tell.

    Args:
        path: The file, to name in an error.
        rows: All of its rows.
    """

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self.path = path
        self._rows = rows

    def at(self, row: Row, column: int, what: str = "") -> float:
        """Return the number in a cell, or NaN if it has no value. Raise `DataError` at any other text.

        Args:
            row: One of the file's rows.
            column: The cell's index.
            what: What an error calls the column.
        """
        text = row.cell(column)
        if _PLAIN.fullmatch(text) and not is_ambiguous(text):  # nearly every cell, so it takes a short way
            return float(text)
        if not fitting_marks(text):
            if text.casefold() in _MISSING_IN_ANY_CASE or is_missing(text):
                return math.nan
            raise self._refusal(row, column, what, "is no number")
        mark = _mark_shown_by(text)
        if mark is None and is_ambiguous(text):
            mark = self._mark_of_ambiguous(text)
            if mark is None:
                cause = "has a decimal comma or one for thousands. Save the file with neither"
                raise self._refusal(row, column, what, cause)
        number = parse_number(text, mark or _mark_in(text))
        if math.isinf(number):
            raise self._refusal(row, column, what, "is no number")
        return number

    @staticmethod
    def is_marker(points: "np.ndarray") -> "np.ndarray":
        """Return which points stand for a missing joint: 0, 0 or -1, -1 or 9999, 9999.

        Args:
            points: Of shape (..., 2).
        """
        import numpy as np  # `--help` must not wait for it

        x = points[..., 0]
        y = points[..., 1]
        return (x == y) & (((x <= 0) & (x == x.round())) | np.isin(x, _LARGE_MARKERS))

    def _mark_of_ambiguous(self, text: str) -> DecimalMark | None:
        """A file that was edited by hand may have both decimal marks. Then neither separates thousands."""
        if self._mark_counts[_mark_in(text)]:
            return _mark_in(text)
        return NumberFormat.choose_mark(self._mark_counts, text)

    @cached_property
    def _mark_counts(self) -> Counter[DecimalMark]:
        marks = (_mark_shown_by(cell) for row in self._rows for cell in row.cells)
        return Counter(mark for mark in marks if mark)

    def _refusal(self, row: Row, column: int, what: str, cause: str) -> DataError:
        location = f"{self.path}, line {row.line}, column {column + 1}"
        if what:
            location += f" ({what})"
        return DataError(f"{location}: {row.cell(column)[:40]!r} {cause}.")


def _mark_in(text: str) -> DecimalMark:
    return "comma" if "," in text else "point"


def _mark_shown_by(text: str) -> DecimalMark | None:
    """Return the decimal mark of a coordinate that can be read in only one way."""
    marks = fitting_marks(text)
    if len(marks) == 1:
        return marks[0]
    if is_ambiguous(text) and abs(parse_number(text, _mark_in(text))) * 1000 >= _LARGEST_COORDINATE:
        return _mark_in(text)
    return None
