"""CSV and Parquet files as columns of text, compact enough for tens of millions of rows."""

import itertools
import re
import statistics
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from treadle._formats.tables import Row, column_key, stream_rows
from treadle._recipes.timeseries.parquet import Kind, ParquetReader, column_names, is_parquet
from treadle.errors import DataError

SUFFIXES = (".csv", ".tsv", ".psv", ".txt", ".parquet", ".pq")

_CHUNK, _TITLE_ROWS, _MOST_COLUMNS = 16_384, 30, 10_000


class Table:
    """One file, or several with one header. `partitions` gives each file the columns that its folders' names hold."""

    def __init__(
        self, paths: Sequence[Path], header: Sequence[str], partitions: Mapping[Path, Mapping[str, str]] | None = None
    ) -> None:
        self.paths, self.header = list(paths), list(header)
        self._chunks: list[list[tuple[pa.Array, Kind]]] = [[] for _ in header]
        self._lines, self._starts = array("I"), list[int]()
        parquet = ParquetReader(_CHUNK)
        for path in paths:
            self._starts.append(len(self._lines))
            partition = (partitions or {}).get(path, {})
            places = [place for place, name in enumerate(header) if not find_in(list(partition), [name])]
            if is_parquet(path):
                self._read_parquet(path, places, parquet)
            else:
                self._read_text(path, places)
            for name, text in partition.items():
                column = pa.repeat(text, len(self) - self._starts[-1])
                kind: Kind = "numbers" if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) else "text"
                self._chunks[_place_in(self.header, name)].append((column, kind))
        for chunks in self._chunks:
            chunks[:] = _joined(chunks)

    def __len__(self) -> int:
        return len(self._lines)

    def __str__(self) -> str:
        return str(self.paths[0]) + (" and the files like it" if self.paths[1:] else "")

    def column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([chunk for chunk, _ in self.chunks(name)], pa.string())

    def chunks(self, name: str) -> list[tuple[pa.Array, Kind]]:
        """The column in pieces, each with what its file declares it to hold."""
        return self._chunks[self.header.index(name)]

    def kinds(self, name: str) -> set[Kind]:
        return {kind for _, kind in self.chunks(name)}

    def find(self, names: Sequence[str]) -> str | None:
        return find_in(self.header, names)

    def files(self) -> np.ndarray:
        """For each row, the place of its file."""
        return np.arange(len(self.paths), dtype=np.int32).repeat(np.diff(self._starts, append=len(self)))

    def place(self, row: int) -> str:
        path = self.paths[bisect_right(self._starts, row) - 1]
        return f"{path}, {'row' if is_parquet(path) else 'line'} {self._lines[row]}"

    def _read_text(self, path: Path, places: Sequence[int]) -> None:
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
                self._add(cells, header, places)
        self._add(cells, header, places)

    def _add(self, cells: list[str], header: Sequence[str], places: Sequence[int]) -> None:
        for place in places if cells else ():
            column = pa.array(cells[_place_in(header, self.header[place]) :: len(header)], pa.string())
            self._chunks[place].append((pa.concat_arrays([column]), "text"))  # without spare room
        cells.clear()

    def _read_parquet(self, path: Path, places: Sequence[int], parquet: ParquetReader) -> None:
        header = column_names(path)
        count = 0
        for batch in parquet.batches(path, [header[_place_in(header, self.header[place])] for place in places]):
            for place, chunk in zip(places, batch, strict=True):
                self._chunks[place].append(chunk)
            count += len(batch[0][0]) if batch else 0
        self._lines.extend(range(1, count + 1))


def _joined(chunks: Sequence[tuple[pa.Array, Kind]]) -> Iterator[tuple[pa.Array, Kind]]:
    """Those of small files become one, since Arrow compiles a pattern anew for each chunk."""
    for kind, run in itertools.groupby(chunks, key=lambda chunk: chunk[1]):
        pending: list[pa.Array] = []
        rows = 0
        for column, _ in run:
            if pending and rows + len(column) > _CHUNK:
                yield _concatenated(pending), kind
                pending = []
                rows = 0
            pending.append(column)
            rows += len(column)
        yield _concatenated(pending), kind


def _concatenated(columns: Sequence[pa.Array]) -> pa.Array:
    return pa.concat_arrays(columns) if columns[1:] else columns[0]


def _place_in(header: Sequence[str], name: str) -> int:
    return header.index(name) if name in header else list(map(column_key, header)).index(column_key(name))


def find_in(header: Sequence[str], names: Sequence[str]) -> str | None:
    """The first of the names that is a column, in any letter case and punctuation."""
    own = {column_key(name): name for name in header}
    return next((name if name in header else own[column_key(name)] for name in names if column_key(name) in own), None)


def header_of(path: Path) -> list[str]:
    """The names of its columns; one without a name, such as a saved index, is left out."""
    names = column_names(path) if is_parquet(path) else [name for name in _below_header(path)[0] if name]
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
