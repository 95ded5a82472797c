"""Delimited text files, as people and spreadsheets really save them."""

import codecs
import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from treadle.errors import DataError

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, or else the Windows code page that Excel saves in; with plain line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise DataError(f"{path} is not a text file. From a spreadsheet, save it as CSV.")
    return re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")


def read_rows(path: Path) -> list[Row]:
    """The rows that hold anything, each cell trimmed. The delimiter is the one that gives the most even table."""
    text = read_text(path)
    declared = re.match(r"sep=(.)\n", text)
    text = "\n" + text[declared.end() :] if declared else text
    sample = "\n".join(text.split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS])
    delimiter = declared[1] if declared else max(_DELIMITERS, key=lambda candidate: _evenness(sample, candidate))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Is a quote left open?") from None
    return rows


def column_key(name: str) -> str:
    """A heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def _evenness(sample: str, delimiter: str) -> tuple[int, int]:
    try:
        rows = list(csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return 0, 0
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
