"""Delimited text files, as people and spreadsheets really save them."""

import codecs
import csv
import itertools
import re
import stat
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import NamedTuple

from treadle.errors import DataError

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS, _BLOCK, _LONGEST_LINE, _MOST_RETURNS = 200, 2**20, 10_000_000, 8


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


_GIVEN_ENCODING: ContextVar[str | None] = ContextVar("encoding", default=None)


@contextmanager
def text_encoding(name: str | None) -> Iterator[None]:
    """Within this block, files that are not Unicode are read in the encoding `name`."""
    token = _GIVEN_ENCODING.set(name)
    try:
        yield
    finally:
        _GIVEN_ENCODING.reset(token)


def read_text(path: Path) -> str:
    return "".join(_blocks(path))


def read_rows(path: Path) -> list[Row]:
    return list(stream_rows(path))


def stream_rows(path: Path) -> Iterator[Row]:
    """The rows that hold anything, each cell trimmed. The delimiter is the one that gives the most even table."""
    lines = _lines(path)
    start = list(itertools.islice(lines, _SAMPLE_ROWS))
    declared = re.fullmatch(r'sep=([^"\n])\n', start[0]) if start else None
    if declared:
        start[0], delimiter = "\n", declared[1]
    else:
        candidates = [each for each in _DELIMITERS if any(each in line for line in start)] or [","]
        delimiter = max(candidates, key=partial(_evenness, start)) if candidates[1:] else candidates[0]
    reader, line = csv.reader(itertools.chain(start, lines), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Is a quote left open?") from None


def find_columns(cells: Sequence[str], headings: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The place in a header of each column that it has. `headings` gives each one's names, the likeliest first."""
    keys = [column_key(cell) for cell in cells]
    return {
        column: next(keys.index(name) for name in names if name in keys)
        for column, names in headings.items()
        if any(name in keys for name in names)
    }


def column_key(name: str) -> str:
    """A heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name)).casefold()


def _lines(path: Path) -> Iterator[str]:
    rest, count = "", 0
    for block in _blocks(path):
        *lines, rest = (rest + block).split("\n")
        if len(lines[0] if lines else rest) > _LONGEST_LINE:
            raise DataError(f"{path}, line {count + 1}: it is over the limit of {_LONGEST_LINE:,} characters.")
        count += len(lines)
        yield from (f"{line}\n" for line in lines)
    if rest:
        yield rest


def _blocks(path: Path) -> Iterator[str]:
    """From UTF-8 or UTF-16, or else the Windows code page that Excel saves in; with plain line ends."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
            raise DataError(f"Cannot read {path}: it is {'a directory' if path.is_dir() else 'not a file'}.")
        with path.open(encoding=_encoding(path), errors="replace", newline="\n") as file:
            while block := file.read(_BLOCK):
                if "\0" in block:
                    raise DataError(f"{path} is not a text file. From a spreadsheet, save it as CSV.")
                block += file.readline(_MOST_RETURNS) if block.endswith("\r") else ""
                block = re.sub(rf"\r{{1,{_MOST_RETURNS}}}\n|\r", "\n", block) if "\r" in block else block
                yield block.removesuffix("\x1a")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if is_wide else "utf-8-sig"
        try:
            for text in codecs.iterdecode(iter(partial(file.read, _BLOCK), b""), encoding):
                if "\0" in text:  # it is about to be refused
                    break
        except UnicodeDecodeError:
            return _GIVEN_ENCODING.get() or "cp1252"
    return encoding


def _evenness(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return 0, 0
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
