"""Coordinates in a table's cells, with either decimal mark, and those that stand for a missing joint."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from treadle._formats.tables import Row
from treadle.errors import DataError

_EMPTY = {"", "nan", "na", "n/a", "#n/a", "none", "null"}
_PLAIN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d?(?P<mark>[.,])\d{3}(?P<fraction>(?!(?P=mark))[.,]\d+)?")
"""No coordinate reaches 100,000, so `123,456` has a decimal comma."""

_LARGE_MARKERS = (9999, 32767, 65535, 99999, 999999)


def is_marker(points: np.ndarray) -> np.ndarray:
    """Which of the points, (..., 2), are what tools write for a missing joint: 0, 0 or -1, -1 or 9999, 9999."""
    x, y = points[..., 0], points[..., 1]
    return (x == y) & (((x <= 0) & (x == x.round())) | np.isin(x, _LARGE_MARKERS))


def _plain(text: str) -> str:
    """Some locales write the minus sign in place of a hyphen."""
    return text.replace("\N{MINUS SIGN}", "-")


class Coordinates:
    """Whether `1,200` or `1.200` is a thousand and more, the file's other numbers tell."""

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self.path, self._rows = path, rows

    def at(self, row: Row, column: int, what: str = "") -> float:
        """An empty cell is NaN."""
        text = _plain(row.cell(column))
        if text.casefold() in _EMPTY:
            return math.nan
        if match := _THOUSANDS.fullmatch(text):
            if match["fraction"] or self._decimal_marks == {".", ","} - {match["mark"]}:
                text = text.replace(match["mark"], "")
            elif match["mark"] == "," and not self._decimal_marks:
                cause = "has a decimal comma or one for thousands. Save the file with neither"
                raise self._refusal(row, column, what, cause)
        if not _PLAIN.fullmatch(text) or math.isinf(number := float(text.replace(",", "."))):
            raise self._refusal(row, column, what, "is no number")
        return number

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Those that cannot be anything else."""
        marks = set()
        for text in (_plain(cell) for row in self._rows for cell in row.cells):
            if match := _THOUSANDS.fullmatch(text):
                marks |= set((match["fraction"] or "")[:1])
            elif _PLAIN.fullmatch(text):
                marks |= set(text) & {".", ","}
        return marks

    def _refusal(self, row: Row, column: int, what: str, cause: str) -> DataError:
        place = f"{self.path}, line {row.line}, column {column + 1}{what and f' ({what})'}"
        return DataError(f"{place}: {row.cell(column)[:40]!r} {cause}.")
