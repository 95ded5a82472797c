"""Reading tables and other text files as people and spreadsheets save them: encodings, delimiters and quotes."""

import codecs
import csv
import gzip
import itertools
import re
import stat
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from treadle._formats import workbooks
from treadle._formats.file_names import normalized_name
from treadle._formats.labels import Spelling, is_missing
from treadle._formats.unpacking import check_unpacked
from treadle.errors import DataError, SettingError, warn

TEXT_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (*workbooks.SUFFIXES, *workbooks.UNSUPPORTED_SUFFIXES)
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".csv.gz", ".tsv.gz", *WORKBOOK_SUFFIXES)
"""With those of the workbooks that are refused, so that none is passed over."""

# With spelling=exact, these alone stand for no value.
_MISSING_IF_EXACT = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?"}

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_PROBED_ROWS = 20
_BLOCK = 2**20
_LONGEST_LINE = 10_000_000
_DEFAULT_ENCODING = "cp1252"  # what Excel saves in Western Europe and the Americas
_EXAMPLE_ENCODINGS = "cp1250 (Central European), cp1251 (Cyrillic), mac_roman, cp932 (Japanese) or gbk (Chinese)"


class Row(NamedTuple):
    """A table's row.

    Args:
        line: The number of the line on which it begins.
        cells: Their texts.
    """

    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        """Return a cell's text. It is empty if the row is too short, or if there is no such column.

        Args:
            column: The cell's index, or `None`.
        """
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    def label(self, column: int | None, spelling: Spelling = "auto") -> str:
        """Return a label or id. It is empty also where R, pandas or a spreadsheet has written that there is none.

        Args:
            column: The cell's index, or `None`.
            spelling: The setting of that name. With `exact`, fewer words stand for no value.
        """
        cell = self.cell(column)
        has_no_value = cell in _MISSING_IF_EXACT if spelling == "exact" else is_missing(cell)
        return "" if has_no_value else normalized_name(cell)

    def find_columns(self, headings: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """Take the row for a header, and return the index of each column that it has.

        Args:
            headings: For each column, its headings as `column_key` spells them, the likeliest first.
        """
        return find_columns(self.cells, headings)


_CHOSEN_ENCODING: ContextVar[str | None] = ContextVar("encoding", default=None)
_WARNED_OF: ContextVar[set[Path]] = ContextVar("warned_of")


@contextmanager
def text_encoding(name: str | None) -> Iterator[None]:
    """Within this block, text that is not Unicode is read in the encoding `name`, and a file is warned of once."""
    encoding_token = _CHOSEN_ENCODING.set(codec_name(name) if name else None)
    warned_token = _WARNED_OF.set(_WARNED_OF.get(set()))
    try:
        yield
    finally:
        _WARNED_OF.reset(warned_token)
        _CHOSEN_ENCODING.reset(encoding_token)


def codec_name(encoding: str) -> str:
    """Return Python's name for a text encoding: `cp1251` for `Windows-1251`."""
    try:
        "a".encode(encoding)  # also refuses the codecs that are not for text, such as hex
    except (LookupError, ValueError):
        raise SettingError(f"encoding={encoding} is unknown. Give one such as {_EXAMPLE_ENCODINGS}.") from None
    return codecs.lookup(encoding).name


def read_text(path: Path) -> str:
    """Return a file's text, with plain line ends.

    Args:
        path: It may be packed with gzip. Text that is not Unicode is read as the setting `encoding` says.
    """
    text = _decode(path).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\n\ufeff", "\n").removesuffix("\x1a")  # joined files keep their byte-order marks


def table_format(path: Path) -> Literal["text", "gzip", "workbook"] | None:
    """Return the kind of table that a file is named as, or `None` if it is named as none.

    Args:
        path: The file. The lock file that Excel keeps beside an open workbook, `~$name.xlsx`, is no table.
    """
    if _is_sheet(path):
        return "workbook"
    name = path.name.lower()
    if name.startswith("~$") or not name.endswith(TABLE_SUFFIXES):
        return None
    if name.endswith(WORKBOOK_SUFFIXES):
        return "workbook"
    return "text" if name.endswith(TEXT_SUFFIXES) else "gzip"


def table_stem(path: Path) -> str:
    """Return a table's name without its suffixes: `train` for `train.csv.gz`.

    Args:
        path: The file.
    """
    if _is_sheet(path):
        return path.name
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def tables_in(path: Path) -> list[Path]:
    """Return the file, or for a workbook with several sheets a path such as `book.xlsx/stays` for each.

    Args:
        path: The file. `stream_rows`, `table_format` and `table_stem` take the paths of its sheets too.
    """
    if path.suffix.lower() not in workbooks.SUFFIXES:
        return [path]
    with _reading(path):
        titles = workbooks.sheet_titles(path)
    return [path / title for title in titles] if len(titles) > 1 else [path]


def read_rows(path: Path) -> list[Row]:
    """Return all the rows of a table that hold anything, each cell trimmed."""
    return list(stream_rows(path))


def stream_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a text file or a workbook that hold anything, each cell trimmed.

    Args:
        path: The file. The delimiter of a text file is found from its first lines.
    """
    if _is_sheet(path):
        return itertools.starmap(Row, workbooks.read_sheet(path.parent, path.name).items())
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return _text_rows(path)
    with _reading(path):
        return itertools.starmap(Row, workbooks.read_sheet(path).items())


def spread_rows(rows: Sequence[Row]) -> Sequence[Row]:
    """Return a few rows from all over a table."""
    return rows[:: len(rows) // _PROBED_ROWS + 1]


def _is_sheet(path: Path) -> bool:
    return path.parent.suffix.lower() in workbooks.SUFFIXES and path.parent.is_file()


def _text_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of delimited text. Raise at a quote that is left open."""
    text = read_text(path)
    lines = _lines(path, text)
    first_lines = list(itertools.islice(lines, _SAMPLE_ROWS))
    declaration = re.fullmatch(r'sep=([^"\n])\n', first_lines[0]) if first_lines else None
    if declaration:
        first_lines[0] = "\n"
        delimiter = declaration[1]
    else:
        delimiter = _likeliest_delimiter(first_lines)
    # With one more line at the end, a quote that is never closed always gives a row of several lines.
    reader = csv.reader(itertools.chain(first_lines, lines, ["\n"]), delimiter=delimiter, skipinitialspace=True)
    unchecked_lines = _lines(path, text)
    checked_count = 0
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line:
                row_lines = itertools.islice(unchecked_lines, line - 1 - checked_count, reader.line_num - checked_count)
                _refuse_open_quote(path, Row(line, cells), list(row_lines), delimiter)
                checked_count = reader.line_num
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Is a quote left open?") from None


def find_columns(cells: Sequence[str], headings: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return the index of each column that a header has. `headings` gives each one's names, the likeliest first."""
    keys = [column_key(cell) for cell in cells]
    columns = {}
    for column, names in headings.items():
        present = [name for name in names if name in keys]
        if present:
            columns[column] = keys.index(present[0])
    return columns


def column_key(name: str) -> str:
    """Return a heading without its case, spaces and punctuation.

    Args:
        name: Such as `Patient ID`, which gives `patientid`.
    """
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name)).casefold()


def _lines(path: Path, text: str) -> Iterator[str]:
    for number, match in enumerate(re.finditer(r".+\n?|\n", text), 1):
        if len(line := match[0]) > _LONGEST_LINE:
            raise DataError(f"{path}, line {number}: it is over the limit of {_LONGEST_LINE:,} characters.")
        yield line


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Raise `DataError` if the path is no regular file, or if reading it fails within the block."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
            raise DataError(f"Cannot read {path}: it is {'a directory' if path.is_dir() else 'not a file'}.")
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"Cannot unpack {path}: {error}. It is damaged, or no gzip file.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def _read_bytes(path: Path) -> bytes:
    is_packed = path.suffix.lower() == ".gz"
    blocks = []
    with _reading(path), gzip.open(path) if is_packed else path.open("rb") as file:
        while block := file.read(_BLOCK):
            if bytes(8) in block:  # an archive or a sparse file, which need not fit in memory
                raise _not_text(path)
            blocks.append(block)
            if is_packed:
                check_unpacked(path, file.tell())
    return b"".join(blocks)


def _decode(path: Path) -> str:
    """Return a file's text as Unicode, or else in the chosen encoding. Raise if it fits neither."""
    from bs4.dammit import UnicodeDammit  # slow to import, and most commands read no text

    if not (content := _read_bytes(path)):
        return ""
    chosen_encoding = _CHOSEN_ENCODING.get()
    encoding = chosen_encoding or _DEFAULT_ENCODING
    decoded = UnicodeDammit(content, user_encodings=["utf-8", encoding])
    text = decoded.unicode_markup or ""
    is_guess = decoded.original_encoding not in ("utf-8", encoding, decoded.detector.sniffed_encoding)
    if is_guess or (text and decoded.contains_replacement_characters):
        raise DataError(
            f"{path} is not text in {' or '.join(dict.fromkeys(('utf-8', encoding)))}. "
            f"Save it as UTF-8, or pass encoding= with its encoding, such as {_EXAMPLE_ENCODINGS}."
        )
    if "\0" in text:
        raise _not_text(path)
    if decoded.original_encoding == _DEFAULT_ENCODING and not chosen_encoding:
        _warn_of_encoding(path, text)
    return text


def _not_text(path: Path) -> DataError:
    return DataError(f"{path} is not a text file, or is damaged UTF-16. From a spreadsheet, save it as CSV in UTF-8.")


def _warn_of_encoding(path: Path, text: str) -> None:
    warned_of = _WARNED_OF.get(set())
    if path not in warned_of:
        warned_of.add(path)
        words = (match[0] for match in re.finditer(rf"[^ \r\n{_DELIMITERS}]+", text))
        examples = list(dict.fromkeys(word[:40] for word in words if not word.isascii()))[:5]
        warn(
            f"{path} is not UTF-8, so it is read as Windows-1252, which gives {', '.join(map(repr, examples))}. "
            f"If that is garbled, pass encoding= with its encoding, such as {_EXAMPLE_ENCODINGS}. "
            "If it was joined from files in several encodings, save each of them as UTF-8 first."
        )


def _refuse_open_quote(path: Path, row: Row, lines: Sequence[str], delimiter: str) -> None:
    """Raise unless a row of several lines has a properly quoted cell with line breaks in it."""
    if not _has_paired_quotes(lines, delimiter) or _holds_other_rows(row, lines, delimiter):
        raise DataError(
            f'{path}, line {row.line}: a quote (") opens a cell and is not closed on that line, so the rows below it '
            "would be lost. Close the quote or delete it."
        )


def _has_paired_quotes(lines: Sequence[str], delimiter: str) -> bool:
    unpadded = [re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line) for line in lines]
    try:
        list(csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _holds_other_rows(row: Row, lines: Sequence[str], delimiter: str) -> bool:
    """Return whether the lines within a cell look like rows, as when two stray quotes or ditto marks pair up."""
    later_lines = [line for line in lines[1:] if line.strip()]
    full_count = sum(line.count(delimiter) == len(row.cells) - 1 for line in later_lines)
    is_ditto = any(cell[0] in (delimiter, "\n") for cell in row.cells if "\n" in cell)
    if is_ditto:
        return full_count > len(later_lines) / 2
    return len(row.cells) > 1 and full_count > max(1, len(later_lines) / 2)


def _likeliest_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that gives the most even table."""
    candidates = [delimiter for delimiter in _DELIMITERS if any(delimiter in line for line in lines)] or [","]
    return max(candidates, key=partial(_evenness, lines)) if len(candidates) > 1 else candidates[0]


def _evenness(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    """Return how many rows have the commonest width under this delimiter, and that width."""
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return 0, 0
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
