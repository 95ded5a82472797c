"""From a column's text to numbers, times and categories. What could be read in two ways is refused."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle._recipes.timeseries.table import Table, is_parquet
from treadle.errors import DataError

_MISSING = ["", "na", "n/a", "nan", "null", "-", "--", "\u2013", "?", ".", "#n/a", "#div/0!", "#value!", "<na>", "nat"]
_MISSING += ["\\n", "inf", "-inf", "infinity", "-infinity"]
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_SPACES = "[ \u00a0\u202f\u2009'\u2019]"
_SHAPES = {  # the decimal mark, and that of thousands
    "point": (r"\.", rf"(,|{_SPACES})"),
    "comma": (",", rf"(\.|{_SPACES})"),
}
_SLASHED = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?!\d)")
_CLOCK = re.compile(r"(?:(-?\d{1,9}) days?,? \+?)?(-?)(\d{1,9}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?")


def _number_pattern(style: str) -> str:
    mark, group = _SHAPES[style]
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d\d\d)+)"
    return rf"^[+\x{{2212}}-]?({whole}({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?%?$"


def looks_numeric(text: str) -> bool:
    return bool(re.fullmatch(r"[<>~=]* ?[+-]?[\d.,]*\d([eE][+-]?\d+)?", text))


class Cells:
    def __init__(self, table: Table, missing: Sequence[str], decimal: str | None, date_order: str | None) -> None:
        self.table, self._decimal, self._date_order = table, decimal, date_order
        self._markers = pa.array([*_MISSING, *(marker.strip().lower() for marker in missing)])
        self._marker_values = [float(marker) for marker in missing if re.fullmatch(_PLAIN, marker)]

    def categories(self, name: str, rows: np.ndarray | None = None) -> tuple[np.ndarray, list[str]]:
        """Each row's place among the column's different texts."""
        column = self.table.column(name) if rows is None else self.table.column(name).take(rows)
        texts = pc.unique(column)
        places = pc.index_in(column, texts).to_numpy()
        return places, [unicodedata.normalize("NFC", text) for text in texts.to_pylist()]

    def numbers(self, name: str, kind: Any = np.float64, *, marked: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The values, NaN where there is none; and which cells hold text that is neither a number nor missing."""
        values, is_text, start = np.empty(len(self.table), kind), np.empty(len(self.table), bool), 0
        for chunk in self.table.column(name).chunks:
            span, start = slice(start, start + len(chunk)), start + len(chunk)
            is_number = pc.match_substring_regex(chunk, _number_pattern(self._style))
            plain = pc.if_else(is_number, chunk, "nan")
            if self._style == "comma" or not pc.all(pc.match_substring_regex(plain, f"{_PLAIN}|^nan$")).as_py():
                plain = pc.replace_substring_regex(plain, f"{_SHAPES[self._style][1]}|%", "")
                plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")
            own = plain.cast(pa.float64()).to_numpy()
            is_missing = np.isin(own, self._marker_values if marked else ()) | (np.abs(own) > 1e30)
            values[span] = np.where(is_missing, np.nan, own)
            is_text[span] = pc.invert(pc.or_(is_number, pc.is_in(pc.utf8_lower(chunk), self._markers)))
        return values, is_text

    def times(self, name: str) -> tuple[np.ndarray, bool]:
        """Numbers as they are, `HH:MM` in hours, or dates in days; and whether they are dates."""
        values, is_text = self.numbers(name, marked=False)
        low, high = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
        is_named_date = "date" in name.casefold() and not is_text.any()
        if is_named_date and 10_000 < low <= high < 100_000:  # a spreadsheet's own count, from the end of 1899
            return values - 25_569, True
        if is_named_date and 18_000_000 < low <= high < 22_000_000:  # 20240105
            is_text = np.isfinite(values)
        elif not is_text.any():
            return values, False
        elif np.isfinite(values).any():
            rarer = is_text if is_text.sum() < np.isfinite(values).sum() else np.isfinite(values)
            raise self.refusal(int(rarer.argmax()), name, "is not a time of the same kind as the others")
        with suppress(pa.ArrowInvalid):
            return self.table.column(name).cast(pa.timestamp("us")).cast(pa.int64()).to_numpy() / 86_400e6, True
        places, texts = self.categories(name)
        is_given = np.bincount(places, is_text) > 0
        is_dates = not _CLOCK.fullmatch(texts[int(is_given.argmax())])
        day_first = is_dates and self._is_day_first(name, texts, places)
        parsed = np.full(len(texts), np.nan)
        for place in np.flatnonzero(is_given).tolist():
            try:
                parsed[place] = _days(texts[place], day_first) if is_dates else _hours(texts[place])
            except (ValueError, OverflowError):
                raise self.refusal(int((places == place).argmax()), name, "is no number, date or HH:MM") from None
        return parsed[places], is_dates

    def refusal(self, row: int, name: str, cause: str) -> DataError:
        return DataError(
            f"{self.table.place(row)}, column {name}: {self.table.column(name)[row].as_py()[:60]!r} {cause}."
        )

    @cached_property
    def _style(self) -> str:
        """One holds for a whole table. `1,234` alone does not tell which, nor does `1.234` between semicolons."""
        if self._decimal:
            return self._decimal
        only, either = {"point": 0, "comma": 0}, None
        with self.table.paths[0].open("rb") as file:
            start = file.read(2000)
        doubtful = "[.,]" if start.count(b";") > start.count(b",") and not is_parquet(self.table.paths[0]) else ","
        for name in self.table.header:
            column = self.table.column(name)
            fits = {style: pc.match_substring_regex(column, _number_pattern(style)) for style in only}
            for style, other in (("point", "comma"), ("comma", "point")):
                only[style] += pc.sum(pc.and_not(fits[style], fits[other])).as_py() or 0
            row = pc.index(pc.and_(pc.and_(*fits.values()), pc.match_substring_regex(column, doubtful)), True).as_py()
            either = either or ((row, name) if row >= 0 else None)
        if either and not any(only.values()):
            raise self.refusal(*either, "has a decimal mark or one for thousands. Give decimal=comma or decimal=point")
        return max(only, key=only.__getitem__)

    def _is_day_first(self, name: str, texts: Sequence[str], places: np.ndarray) -> bool:
        if self._date_order:
            return self._date_order == "dmy"
        parts = {n: (int(m[1]), int(m[2])) for n, text in enumerate(texts) if (m := _SLASHED.match(text))}
        if any(max(pair) > 12 for pair in parts.values()):
            return any(first > 12 for first, _ in parts.values())
        for place, (first, second) in parts.items():
            if first != second and "." not in texts[place][:3]:  # with dots the day always comes first
                cause = "has the day or the month first. Give date_order=dmy or date_order=mdy"
                raise self.refusal(int((places == place).argmax()), name, cause)
        return True


def _hours(text: str) -> float:
    if not (match := _CLOCK.fullmatch(text)):
        raise ValueError(text)
    hours = int(match[3]) + int(match[4]) / 60 + float((match[5] or "0").replace(",", ".")) / 3600
    return 24 * int(match[1] or 0) + (-hours if match[2] else hours)


def _days(text: str, day_first: bool) -> float:
    from dateutil import parser

    if match := _SLASHED.match(text):  # spelt out, since the parser would swap the two to make a date fit
        day, month = (match[1], match[2]) if day_first else (match[2], match[1])
        year = int(match[3]) if len(match[3]) == 4 else datetime.strptime(match[3], "%y").year
        text = f"{datetime(year, int(month), int(day)):%Y-%m-%d} {text[match.end() :].lstrip('T')}"
    with warnings.catch_warnings(action="ignore"):
        one, other = (parser.parse(text, default=datetime(year, 1, 1)) for year in (1972, 1976))
    if one != other:  # it has no year
        raise ValueError(text)
    return one.replace(tzinfo=one.tzinfo or UTC).timestamp() / 86_400
