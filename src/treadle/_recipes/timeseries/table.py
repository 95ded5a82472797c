"""CSV and Parquet files as columns of text, compact enough for tens of millions of rows."""

import itertools
import statistics
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle._tables import Row, column_key, stream_rows
from treadle.errors import DataError

SUFFIXES = (".csv", ".tsv", ".psv", ".txt", ".parquet", ".pq")

_CHUNK, _TITLE_ROWS, _MOST_COLUMNS = 16_384, 30, 10_000


class Table:
    """One file, or several with one header."""

    def __init__(self, paths: Sequence[Path], header: Sequence[str]) -> None:
        self.paths, self.header = list(paths), list(header)
        self._chunks: list[list[pa.Array]] = [[] for _ in header]
        self._lines, self._starts = array("I"), list[int]()
        for path in paths:
            self._starts.append(len(self._lines))
            (self._read_parquet if is_parquet(path) else self._read_text)(path)

    def __len__(self) -> int:
        return len(self._lines)

    def __str__(self) -> str:
        return str(self.paths[0]) + (" and the files like it" if self.paths[1:] else "")

    def column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array(self._chunks[self.header.index(name)], pa.string())

    def find(self, names: Sequence[str]) -> str | None:
        return find_in(self.header, names)

    def files(self) -> np.ndarray:
        """For each row, the place of its file."""
        return np.arange(len(self.paths), dtype=np.int32).repeat(np.diff(self._starts, append=len(self)))

    def place(self, row: int) -> str:
        path = self.paths[bisect_right(self._starts, row) - 1]
        return f"{path}, {'row' if is_parquet(path) else 'line'} {self._lines[row]}"

    def _read_text(self, path: Path) -> None:
        header, rows = _below_header(path)
        width, cells = len(header), list[str]()  # flat: the garbage collector would walk a list of rows again and again
        for line, own in rows:
            if len(own) != width:
                if any(own[width:]):
                    raise DataError(
                        f"{path}, line {line}: it has {len(own)} cells, and the header {width}. Does a number or a "
                        "text hold the delimiter, without quotes?"
                    )
                own = (own + [""] * width)[:width]
            if own != header:  # files that were joined repeat it
                self._lines.append(line)
                cells += own
            if len(cells) >= _CHUNK * width:
                self._add(cells, header)
        self._add(cells, header)

    def _add(self, cells: list[str], header: Sequence[str]) -> None:
        for own, place in zip(self._chunks, self._places(header) if cells else (), strict=False):
            own.append(pa.concat_arrays([pa.array(cells[place :: len(header)], pa.string())]))  # without spare room
        cells.clear()

    def _read_parquet(self, path: Path) -> None:
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(path) as file:
                places = self._places(file.schema_arrow.names)
                self._lines.extend(range(1, file.metadata.num_rows + 1))
                for batch in file.iter_batches(_CHUNK):
                    for own, place in zip(self._chunks, places, strict=True):
                        own.append(pc.utf8_trim_whitespace(_as_text(batch.column(place))).fill_null(""))
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{path} cannot be read as Parquet: {error}") from None

    def _places(self, header: Sequence[str]) -> list[int]:
        keys = list(map(column_key, header))
        return [header.index(name) if name in header else keys.index(column_key(name)) for name in self.header]


def find_in(header: Sequence[str], names: Sequence[str]) -> str | None:
    """The first of the names that is a column, in any letter case and punctuation."""
    own = {column_key(name): name for name in header}
    return next((name if name in header else own[column_key(name)] for name in names if column_key(name) in own), None)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def header_of(path: Path) -> list[str]:
    """The names of its columns; one without a name, such as a saved index, is left out."""
    if is_parquet(path):
        from pyarrow import parquet

        try:
            names = [name for name in parquet.read_schema(path).names if not name.startswith("__index")]
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{path} cannot be read as Parquet: {error}") from None
    else:
        names = [name for name in _below_header(path)[0] if name]
    if len(names) > _MOST_COLUMNS:
        raise DataError(f"{path} has over {_MOST_COLUMNS:,} columns.")
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise DataError(f"{path} has {count} columns called {name!r}.")
    return names


def _below_header(path: Path) -> tuple[list[str], Iterator[Row]]:
    """The header is the first of the fullest rows with two words. Above it is a title. A saved index has no name."""
    rows = stream_rows(path)
    start = list(itertools.islice(rows, _TITLE_ROWS))
    width = statistics.median_high([len(row.cells) for row in start if len(row.cells) > 1] or [0])
    filled = [
        min(1 + sum(map(bool, row.cells[1:])), width) * (sum(any(map(str.isalpha, cell)) for cell in row.cells) > 1)
        for row in start
    ]
    if not any(filled):
        return [], iter(())
    place = filled.index(max(filled))
    return start[place].cells, itertools.chain(start[place + 1 :], rows)


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_duration(column.type):
        seconds = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
        column = pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), seconds * 3600)
    if pa.types.is_timestamp(column.type) and column.type.tz:  # to print a zone Arrow needs tables that Windows lacks
        column = pc.binary_join_element_wise(column.cast(pa.timestamp(column.type.unit)).cast(pa.string()), "Z", "")
    kind = getattr(column.type, "storage_type", column.type)
    if pa.types.is_nested(kind):
        return pa.nulls(len(column), pa.string())
    if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.array([getattr(own, "bytes", own).hex() if own else None for own in column.to_pylist()], pa.string())
    return column.cast(pa.string())
