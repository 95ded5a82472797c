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

from treadle.errors import DataError, SettingError, warn

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_BLOCK = 2**20
_LONGEST_LINE = 10_000_000
_USUAL_ENCODING = "cp1252"  # what Excel saves in Western Europe and the Americas
_EXAMPLES = "cp1250 (Central European), cp1251 (Cyrillic), mac_roman, cp932 (Japanese) or gbk (Chinese)"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


_GIVEN_ENCODING: ContextVar[str | None] = ContextVar("encoding", default=None)
_WARNED_OF: ContextVar[set[Path]] = ContextVar("warned_of")


@contextmanager
def text_encoding(name: str | None) -> Iterator[None]:
    """Within this block, text that is not Unicode is read in the encoding `name`, and a file is warned of once."""
    encoding_token = _GIVEN_ENCODING.set(codec_name(name) if name else None)
    warned_token = _WARNED_OF.set(_WARNED_OF.get(set()))
    try:
        yield
    finally:
        _WARNED_OF.reset(warned_token)
        _GIVEN_ENCODING.reset(encoding_token)


def codec_name(encoding: str) -> str:
    """Python's name for a text encoding: `cp1251` for `Windows-1251`."""
    try:
        "a".encode(encoding)  # also refuses the codecs that are not for text, such as hex
    except (LookupError, ValueError):
        raise SettingError(f"encoding={encoding} is unknown. Give one such as {_EXAMPLES}.") from None
    return codecs.lookup(encoding).name


def read_text(path: Path) -> str:
    """The file's text, with plain line ends."""
    text = _decoded(path).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")  # joined files keep their byte-order marks


def read_rows(path: Path) -> list[Row]:
    return list(stream_rows(path))


def stream_rows(path: Path) -> Iterator[Row]:
    """The rows that hold anything, each cell trimmed. The delimiter is the one that gives the most even table."""
    lines = _lines(path, read_text(path))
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


def _lines(path: Path, text: str) -> Iterator[str]:
    for number, match in enumerate(re.finditer(r".+\n?|\n", text), 1):
        if len(line := match[0]) > _LONGEST_LINE:
            raise DataError(f"{path}, line {number}: it is over the limit of {_LONGEST_LINE:,} characters.")
        yield line


def _read_bytes(path: Path) -> bytes:
    blocks = []
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
            raise DataError(f"Cannot read {path}: it is {'a directory' if path.is_dir() else 'not a file'}.")
        with path.open("rb") as file:
            while block := file.read(_BLOCK):
                if bytes(8) in block:  # an archive or a sparse file, which need not fit in memory
                    raise _not_text(path)
                blocks.append(block)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    return b"".join(blocks)


def _decoded(path: Path) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import, and most commands read no text

    if not (content := _read_bytes(path)):
        return ""
    given = _GIVEN_ENCODING.get()
    encoding = given or _USUAL_ENCODING
    decoded = UnicodeDammit(content, user_encodings=["utf-8", encoding])
    text = decoded.unicode_markup or ""
    is_guess = decoded.original_encoding not in ("utf-8", encoding, decoded.detector.sniffed_encoding)
    if is_guess or (text and decoded.contains_replacement_characters):
        raise DataError(
            f"{path} is not text in {' or '.join(dict.fromkeys(('utf-8', encoding)))}. "
            f"Save it as UTF-8, or pass encoding= with its encoding, such as {_EXAMPLES}."
        )
    if "\0" in text:
        raise _not_text(path)
    if decoded.original_encoding == _USUAL_ENCODING and not given:
        _name_the_encoding(path, text)
    return text


def _not_text(path: Path) -> DataError:
    return DataError(f"{path} is not a text file, or is damaged UTF-16. From a spreadsheet, save it as CSV in UTF-8.")


def _name_the_encoding(path: Path, text: str) -> None:
    warned_of = _WARNED_OF.get(set())
    if path not in warned_of:
        warned_of.add(path)
        words = (match[0] for match in re.finditer(rf"[^ \r\n{_DELIMITERS}]+", text))
        examples = list(dict.fromkeys(word[:40] for word in words if not word.isascii()))[:5]
        warn(
            f"{path} is not UTF-8, so it is read as Windows-1252, which gives {', '.join(map(repr, examples))}. "
            f"If that is garbled, pass encoding= with its encoding, such as {_EXAMPLES}. "
            "If it was joined from files in several encodings, save each of them as UTF-8 first."
        )


def _evenness(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return 0, 0
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
