"""Parsing a column's text as numbers or categories: decimal marks, thousands marks and missing values.

What could be read in two ways is refused.
"""

import gzip
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from treadle.errors import DataError
from treadle.recipes.tables import NumberFormat, table_format

from .parquet import is_parquet
from .table import Table

DecimalMark = Literal["point", "comma"]

_MISSING = ["", "na", "n/a", "nan", "null", "-", "--", "\u2013", "?", ".", "#n/a", "#div/0!", "#value!", "<na>", "nat"]
_MISSING += ["\\n", "inf", "-inf", "infinity", "-infinity", "#ref!", "#name?", "#num!", "#null!"]
_MAX_VALUE = 1e30  # larger ones are fill values

_PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_CELL_PATTERNS = {mark: f"^{NumberFormat(mark).pattern}%?$" for mark in get_args(DecimalMark)}
"""Under each decimal mark, a cell that holds one number or a percentage."""
_NUMBER_WITH_UNIT = rf"^[<>=\x{{2264}}\x{{2265}}\p{{Sc}} ]*(-?[\d.,]*\d){NumberFormat.SPACES}?([\pL\p{{Sc}}°][\pL/]*)?$"
_FRACTION_BESIDE_TEXT = r"\d[.,]\d+[^\d.,]|^[^\d-].?\d+[.,]"


def looks_numeric(text: str) -> bool:
    """Return whether a text is a number with any marks, perhaps after `<`, `>` or `~`."""
    return bool(re.fullmatch(r"[<>~=]* ?[+-]?[\d.,]*\d([eE][+-]?\d+)?", text))


class Cells:
    """Reads a table's columns as numbers or as categories.

    Args:
        table: The table.
        missing: What marks a missing value, besides `NA` and the like.
        decimal: The decimal mark, or `None` to infer it from the table.
        has_units: Whether numbers with a unit, such as `72,3 kg`, also tell the decimal mark.
    """

    def __init__(self, table: Table, missing: Sequence[str], decimal: DecimalMark | None, *, has_units: bool) -> None:
        self.table = table
        self.user_markers = [marker.strip().lower() for marker in missing]
        self._markers = [*_MISSING, *self.user_markers]
        self._marker_values = [float(marker) for marker in missing if re.fullmatch(_PLAIN_NUMBER, marker)]
        self._decimal_setting = decimal
        self._has_units = has_units
        self._has_percent: dict[str, bool] = {}

    def is_missing(self, text: str) -> bool:
        """Return whether the text marks a missing value."""
        return text.lower() in self._markers

    def has_percent(self, name: str) -> bool:
        """Return whether any cell of the column ends in `%`."""
        if name not in self._has_percent:
            self._has_percent[name] = _any(pc.ends_with(self.table.column(name), "%"))
        return self._has_percent[name]

    def categories(self, name: str, rows: np.ndarray | None = None) -> tuple[np.ndarray, list[str]]:
        """Return a code for each of the rows, by default all, and the distinct texts that the codes index."""
        if rows is not None and not len(rows):
            return np.empty(0, np.int32), []
        column = self.table.column(name) if rows is None else self.table.column(name).take(rows)
        texts = pc.unique(column)
        return pc.index_in(column, texts).to_numpy(), _normalised(texts)

    def distinct_texts(self, name: str) -> list[str]:
        """Return the column's distinct texts, in the order of their first rows."""
        return _normalised(pc.unique(self.table.column(name)))

    def numbers(
        self, name: str, dtype: DTypeLike = np.float64, *, use_markers: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the column's values, NaN where there is none, and which cells are neither a number nor missing.

        With `use_markers`, numbers that the setting `missing` names, such as -1, are NaN too.
        """
        values = np.empty(len(self.table), dtype)
        is_text = np.empty(len(self.table), bool)
        start = 0
        for chunk in self.table.chunks(name):
            rows = slice(start, start + len(chunk.texts))
            decimal = "point" if chunk.is_typed_number else self._decimal
            values[rows], is_text[rows] = self._parse(chunk.texts, decimal, use_markers=use_markers)
            start = rows.stop
        if not self._decimal_setting:
            self._refuse_mixed_marks(name)
        return values, is_text

    def parse_numbers(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return what `numbers` would for a column of these texts."""
        return self._parse(pa.array(texts, pa.string()), self._decimal, use_markers=True)

    def error(self, row: int, name: str, cause: str) -> DataError:
        """Return an error that quotes a cell and says where it is. `cause` completes the sentence."""
        text = self.table.column(name)[row].as_py()
        return DataError(f"{self.table.location(row)}, column {name}: {text[:60]!r} {cause}.")

    def _parse(self, texts: pa.Array, decimal: DecimalMark, *, use_markers: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the texts' values, NaN where there is none, and which texts are neither a number nor missing."""
        is_number = pc.match_substring_regex(texts, _CELL_PATTERNS[decimal])
        plain = pc.if_else(is_number, texts, "nan")
        if decimal == "comma" or not pc.all(pc.match_substring_regex(plain, f"{_PLAIN_NUMBER}|^nan$")).as_py():
            plain = pc.replace_substring_regex(plain, f"{NumberFormat(decimal).thousands}|%", "")
            plain = pc.replace_substring(plain, ",", ".")
            plain = pc.replace_substring(plain, NumberFormat.MINUS_SIGN, "-")
        values = plain.cast(pa.float64()).to_numpy()
        is_missing = np.isin(values, self._marker_values if use_markers else ()) | (np.abs(values) > _MAX_VALUE)
        is_marker = pc.is_in(pc.utf8_lower(texts), pa.array(self._markers))
        is_text = pc.invert(pc.or_(is_number, is_marker))
        return np.where(is_missing, np.nan, values), is_text.to_numpy(zero_copy_only=False)

    @cached_property
    def _decimal(self) -> DecimalMark:
        """The table's one decimal mark. `1,234` alone does not tell which, nor does `1.234` between semicolons."""
        if self._decimal_setting:
            return self._decimal_setting
        ambiguous_marks = "[.,]" if self._has_semicolons() else ","
        counts: dict[DecimalMark, int] = {"point": 0, "comma": 0}  # of the numbers that fit only that mark
        first_ambiguous = None
        for name in self.table.header:
            for first_row, texts in self._untyped_chunks(name):
                fits_point = pc.match_substring_regex(texts, _CELL_PATTERNS["point"])
                fits_comma = pc.match_substring_regex(texts, _CELL_PATTERNS["comma"])
                counts["point"] += _count(pc.and_not(fits_point, fits_comma))
                counts["comma"] += _count(pc.and_not(fits_comma, fits_point))
                if first_ambiguous is None:
                    fits_both = pc.and_(fits_point, fits_comma)
                    row = _first_true(pc.and_(fits_both, pc.match_substring_regex(texts, ambiguous_marks)))
                    if row is not None:
                        first_ambiguous = (first_row + row, name)
        if first_ambiguous and not any(counts.values()):
            cause = "has a decimal mark or one for thousands. Give decimal=comma or decimal=point"
            raise self.error(*first_ambiguous, cause)
        mark = NumberFormat.choose_mark(counts)
        assert mark is not None  # it is undecided only for an ambiguous number, which was refused above
        return mark

    def _has_semicolons(self) -> bool:
        """Return whether the first file seems to have semicolons between its cells."""
        path = self.table.paths[0]
        if is_parquet(path) or table_format(path) == "workbook":
            return False
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            start = file.read(2000)
        return start.count(b";") > start.count(b",")

    def _refuse_mixed_marks(self, name: str) -> None:
        """Raise for `1.468` in a column that has `1,24`, unless the table plainly marks thousands, as in `1.468,5`."""
        if all(chunk.is_typed_number for chunk in self.table.chunks(name)):
            return
        decimal, thousands = (",", ".") if self._decimal == "comma" else (".", ",")
        if not _any(pc.match_substring(self.table.column(name), thousands)):
            return
        row = self._first_match(name, rf"[1-9]\d{{0,2}}[{thousands}]\d{{3}}")
        if row is None or self._first_match(name, rf"\d*[{decimal}]\d+") is None:
            return
        plainly_grouped = rf"[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{thousands}]\d{{3}}|[{decimal}]\d+)"
        if all(self._first_match(other, plainly_grouped) is None for other in self.table.header):
            cause = (
                f"stands among numbers with a decimal {self._decimal}. If its mark is for thousands, give "
                f"decimal={self._decimal}. If not, write all numbers with one decimal mark"
            )
            raise self.error(row, name, cause)

    def _first_match(self, name: str, digits: str) -> int | None:
        """Return the first row of text that, but for a sign or a unit, matches the pattern `digits`."""
        for first_row, texts in self._untyped_chunks(name):
            row = _first_true(pc.match_substring_regex(texts, f"^[+{NumberFormat.MINUS_SIGN}-]?{digits}%?$"))
            if row is not None:
                return first_row + row
        return None

    def _untyped_chunks(self, name: str) -> Iterator[tuple[int, pa.Array]]:
        """Yield the first row and the texts, without their units, of each chunk whose decimal mark is not known."""
        first_row = 0
        for chunk in self.table.chunks(name):
            if not chunk.is_typed_number:
                yield first_row, self._without_units(chunk.texts)
            first_row += len(chunk.texts)

    def _without_units(self, texts: pa.Array) -> pa.Array:
        if self._has_units and _any(pc.match_substring_regex(texts, _FRACTION_BESIDE_TEXT)):
            return pc.replace_substring_regex(texts, _NUMBER_WITH_UNIT, r"\1")
        return texts


def _any(mask: pa.Array) -> bool:
    return bool(pc.any(mask).as_py())


def _count(mask: pa.Array) -> int:
    return pc.sum(mask).as_py() or 0


def _first_true(mask: pa.Array) -> int | None:
    index = pc.index(mask, True).as_py()
    return index if index >= 0 else None


def _normalised(texts: pa.Array) -> list[str]:
    return [unicodedata.normalize("NFC", text) for text in texts.to_pylist()]
