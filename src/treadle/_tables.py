"""Delimited text files, as people and spreadsheets really save them."""

import codecs
import csv
import io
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
_SAMPLE_ROWS, _BLOCK, _LONGEST_LINE, _MOST_RETURNS = 200, 2**20, 10_000_000, 8
_USUAL_ENCODING = "cp1252"  # what Excel saves in Western Europe and the Americas
_EXAMPLES = "cp1250 (Central European), cp1251 (Cyrillic), mac_roman, cp932 (Japanese) or gbk (Chinese)"
_BYTES = "iso8859-1"  # gives each byte as the character of that number, and never fails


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
    with _opened(path) as file:
        return _Decoder(path, file).decode("".join(_blocks(path, file)))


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
    with _opened(path) as file:
        decoder = _Decoder(path, file)
        rest = ""
        for block in _blocks(path, file):
            text = rest + block
            if len(text.partition("\n")[0]) > _LONGEST_LINE:
                raise DataError(f"{path}, line {decoder.line}: it is over the limit of {_LONGEST_LINE:,} characters.")
            whole, end, rest = text.rpartition("\n")
            yield from io.StringIO(decoder.decode(whole + end))
        if rest:
            yield decoder.decode(rest)


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    """The file after its byte-order mark: as text if it is UTF-16 or UTF-32, and otherwise byte for byte."""
    from bs4.dammit import EncodingDetector  # slow to import, and most commands read no table

    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
            raise DataError(f"Cannot read {path}: it is {'a directory' if path.is_dir() else 'not a file'}.")
        with path.open("rb") as file:
            start = file.read(4)
            unmarked, marked = EncodingDetector.strip_byte_order_mark(start)
            file.seek(len(start) - len(unmarked))
            encoding = marked or _GIVEN_ENCODING.get() or _BYTES
            is_wide = encoding.startswith(("utf-16", "utf-32"))
            with io.TextIOWrapper(file, encoding if is_wide else _BYTES, newline="\n") as text:
                yield text
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise DataError(f"{path} is cut short, or is not {encoding} throughout. Save it as UTF-8.") from None


def _blocks(path: Path, file: io.TextIOWrapper) -> Iterator[str]:
    """The file in pieces, with plain line ends."""
    while block := file.read(_BLOCK):
        if "\0" in block:
            raise DataError(
                f"{path} is not a text file. From a spreadsheet, save it as CSV. "
                "UTF-16 without a byte-order mark needs encoding=utf-16-le."
            )
        block += file.readline(_MOST_RETURNS) if block.endswith("\r") else ""
        block = re.sub(rf"\r{{1,{_MOST_RETURNS}}}\n|\r", "\n", block) if "\r" in block else block
        yield block.removesuffix("\x1a")


class _Decoder:
    """Turns an opened file's lines into text: from UTF-8, or else from the user's encoding or the usual one."""

    def __init__(self, path: Path, file: io.TextIOWrapper) -> None:
        self.line = 1
        self._path = path
        self._is_text_already = file.encoding != _BYTES
        self._encoding = _GIVEN_ENCODING.get() or _USUAL_ENCODING
        self._warned_of = _WARNED_OF.get(set())

    def decode(self, lines: str) -> str:
        """`lines` are the file's next whole lines."""
        if lines.isascii() or self._is_text_already:
            text = lines
        else:
            text, encoding = _to_unicode(lines, self._encoding)
            # Joined tables mix encodings. But a short line of Chinese or Japanese may be valid UTF-8 by chance.
            if encoding != "utf-8" and not (encoding == self._encoding and _is_multibyte(encoding)):
                text = "".join(itertools.starmap(self._decode_line, enumerate(io.StringIO(lines), self.line)))
        self.line += lines.count("\n")
        return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # joined files keep their byte-order marks

    def _decode_line(self, number: int, line: str) -> str:
        if line.isascii():
            return line
        text, encoding = _to_unicode(line, self._encoding)
        if encoding not in ("utf-8", self._encoding):
            raise DataError(
                f"{self._path}, line {number}: it is not {' or '.join(dict.fromkeys(('utf-8', self._encoding)))}. "
                f"Save the file as UTF-8, or pass encoding= with its encoding, such as {_EXAMPLES}."
            )
        if encoding != "utf-8" and not _GIVEN_ENCODING.get() and self._path not in self._warned_of:
            self._warned_of.add(self._path)
            word = next(word for word in re.split(rf"[ \n{_DELIMITERS}]", text) if not word.isascii())
            warn(
                f"{self._path}, line {number} is not UTF-8. Such lines are read as Windows-1252, which gives "
                f"{word[:60]!r}. If that is garbled, pass encoding= with the file's encoding, such as {_EXAMPLES}."
            )
        return text


def _is_multibyte(encoding: str) -> bool:
    return len("\u4e00".encode(encoding, "replace")) > 1


def _to_unicode(raw: str, encoding: str) -> tuple[str, str]:
    """The text, and the encoding that fitted. `_BYTES` comes last, so that the library never guesses."""
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(raw.encode(_BYTES), ["utf-8", encoding, _BYTES])
    return decoded.unicode_markup or "", decoded.original_encoding or _BYTES


def _evenness(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return 0, 0
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
