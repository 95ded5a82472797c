"""From a column's text to numbers and categories. What could be read in two ways is refused."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle._recipes.timeseries.parquet import is_parquet
from treadle._recipes.timeseries.table import Table
from treadle.errors import DataError

_MISSING = ["", "na", "n/a", "nan", "null", "-", "--", "\u2013", "?", ".", "#n/a", "#div/0!", "#value!", "<na>", "nat"]
_MISSING += ["\\n", "inf", "-inf", "infinity", "-infinity", "#ref!", "#name?", "#num!", "#null!"]
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_SPACES = "[ \u00a0\u202f\u2009'\u2019]"
_SHAPES = {  # the decimal mark, and that of thousands
    "point": (r"\.", rf"(,|{_SPACES})"),
    "comma": (",", rf"(\.|{_SPACES})"),
}
_WITH_UNIT = rf"^[<>=\x{{2264}}\x{{2265}}\p{{Sc}} ]*(-?[\d.,]*\d){_SPACES}?([\pL\p{{Sc}}°][\pL/]*)?$"


def _number_pattern(style: str) -> str:
    mark, group = _SHAPES[style]
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d\d\d)+)"
    return rf"^[+\x{{2212}}-]?({whole}({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?%?$"


def looks_numeric(text: str) -> bool:
    return bool(re.fullmatch(r"[<>~=]* ?[+-]?[\d.,]*\d([eE][+-]?\d+)?", text))


class Cells:
    """With `has_units`, numbers such as `72,3 kg` also tell the decimal mark."""

    def __init__(self, table: Table, missing: Sequence[str], decimal: str | None, *, has_units: bool) -> None:
        self.table = table
        self._decimal = decimal
        self._has_units = has_units
        self.user_markers = [marker.strip().lower() for marker in missing]
        self._markers = [*_MISSING, *self.user_markers]
        self._marker_values = [float(marker) for marker in missing if re.fullmatch(_PLAIN, marker)]
        self._has_percent: dict[str, bool] = {}

    def is_missing(self, text: str) -> bool:
        return text.lower() in self._markers

    def has_percent(self, name: str) -> bool:
        if name not in self._has_percent:
            self._has_percent[name] = bool(pc.any(pc.ends_with(self.table.column(name), "%")).as_py())
        return self._has_percent[name]

    def categories(self, name: str, rows: np.ndarray | None = None) -> tuple[np.ndarray, list[str]]:
        """Each row's place among the column's different texts."""
        if rows is not None and not len(rows):
            return np.empty(0, np.int32), []
        column = self.table.column(name) if rows is None else self.table.column(name).take(rows)
        texts = pc.unique(column)
        places = pc.index_in(column, texts).to_numpy()
        return places, [unicodedata.normalize("NFC", text) for text in texts.to_pylist()]

    def distinct_texts(self, name: str) -> list[str]:
        return [unicodedata.normalize("NFC", text) for text in pc.unique(self.table.column(name)).to_pylist()]

    def numbers(self, name: str, kind: Any = np.float64, *, marked: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The values, NaN where there is none; and which cells hold text that is neither a number nor missing."""
        values = np.empty(len(self.table), kind)
        is_text = np.empty(len(self.table), bool)
        start = 0
        for chunk, declared in self.table.chunks(name):
            span = slice(start, start + len(chunk))
            style = "point" if declared in ("numbers", "hours") else self._style
            values[span], is_text[span] = self._parsed(chunk, style, marked=marked)
            start = span.stop
        if not self._decimal:
            self._refuse_mixed_marks(name)
        return values, is_text

    def parsed(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """What `numbers` would give for these texts."""
        return self._parsed(pa.array(texts, pa.string()), self._style, marked=True)

    def refusal(self, row: int, name: str, cause: str) -> DataError:
        return DataError(
            f"{self.table.place(row)}, column {name}: {self.table.column(name)[row].as_py()[:60]!r} {cause}."
        )

    def _parsed(self, texts: pa.Array, style: str, *, marked: bool) -> tuple[np.ndarray, np.ndarray]:
        is_number = pc.match_substring_regex(texts, _number_pattern(style))
        plain = pc.if_else(is_number, texts, "nan")
        if style == "comma" or not pc.all(pc.match_substring_regex(plain, f"{_PLAIN}|^nan$")).as_py():
            plain = pc.replace_substring_regex(plain, f"{_SHAPES[style][1]}|%", "")
            plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")
        values = plain.cast(pa.float64()).to_numpy()
        is_missing = np.isin(values, self._marker_values if marked else ()) | (np.abs(values) > 1e30)
        is_text = pc.invert(pc.or_(is_number, pc.is_in(pc.utf8_lower(texts), pa.array(self._markers))))
        return np.where(is_missing, np.nan, values), is_text.to_numpy(zero_copy_only=False)

    @cached_property
    def _style(self) -> str:
        """One holds for a whole table. `1,234` alone does not tell which, nor does `1.234` between semicolons."""
        if self._decimal:
            return self._decimal
        only = {"point": 0, "comma": 0}
        either = None
        with self.table.paths[0].open("rb") as file:
            start = file.read(2000)
        doubtful = "[.,]" if start.count(b";") > start.count(b",") and not is_parquet(self.table.paths[0]) else ","
        for name in self.table.header:
            first_row = 0
            for chunk, declared in self.table.chunks(name):
                first_row += len(chunk)
                if declared in ("numbers", "hours"):
                    continue
                texts = self._without_units(chunk)
                fits = {style: pc.match_substring_regex(texts, _number_pattern(style)) for style in only}
                for style, other in (("point", "comma"), ("comma", "point")):
                    only[style] += pc.sum(pc.and_not(fits[style], fits[other])).as_py() or 0
                is_either = pc.and_(pc.and_(*fits.values()), pc.match_substring_regex(texts, doubtful))
                if not either and (row := pc.index(is_either, True).as_py()) >= 0:
                    either = first_row - len(chunk) + row, name
        if either and not any(only.values()):
            raise self.refusal(*either, "has a decimal mark or one for thousands. Give decimal=comma or decimal=point")
        return max(only, key=only.__getitem__)

    def _refuse_mixed_marks(self, name: str) -> None:
        """Raise for `1.468` in a column that has `1,24`, unless the table plainly marks thousands, as in `1.468,5`."""
        chunks = self.table.chunks(name)
        if all(declared in ("numbers", "hours") for _, declared in chunks):
            return
        decimal, thousands = (",", ".") if self._style == "comma" else (".", ",")
        if not pc.any(pc.match_substring(self.table.column(name), thousands)).as_py():
            return
        row = self._first_match(name, rf"[1-9]\d{{0,2}}[{thousands}]\d{{3}}")
        if row is None or self._first_match(name, rf"\d*[{decimal}]\d+") is None:
            return
        plainly_grouped = rf"[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{thousands}]\d{{3}}|[{decimal}]\d+)"
        if all(self._first_match(other, plainly_grouped) is None for other in self.table.header):
            cause = (
                f"stands among numbers with a decimal {self._style}. If its mark is for thousands, give "
                f"decimal={self._style}. If not, write all numbers with one decimal mark"
            )
            raise self.refusal(row, name, cause)

    def _first_match(self, name: str, digits: str) -> int | None:
        """Return the first row of text that, but for a sign or a unit, matches the pattern `digits`."""
        first_row = 0
        for chunk, declared in self.table.chunks(name):
            if declared not in ("numbers", "hours"):
                matches = pc.match_substring_regex(self._without_units(chunk), rf"^[+\x{{2212}}-]?{digits}%?$")
                if (row := pc.index(matches, True).as_py()) >= 0:
                    return first_row + row
            first_row += len(chunk)
        return None

    def _without_units(self, texts: pa.Array) -> pa.Array:
        if self._has_units and pc.any(pc.match_substring_regex(texts, r"\d[.,]\d+[^\d.,]|^[^\d-].?\d+[.,]")).as_py():
            return pc.replace_substring_regex(texts, _WITH_UNIT, r"\1")
        return texts
