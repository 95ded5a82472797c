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
import pyarrow.compute as pc

from treadle.errors import DataError
from treadle.recipes.tables import HEADINGS, Row, column_key, stream_rows

from .parquet import Chunk, ColumnType, ParquetReader, column_names, is_parquet

_CHUNK_ROWS = 16_384
_MAX_TITLE_ROWS = 30
_MAX_COLUMNS = 10_000


class Table:
    """The rows of one file, or of several with the same columns.

    Args:
        paths: The files.
        header: The columns to load. A file may have them in another order or spelling.
        partitions: For each file, the columns that its folders' names hold, as in `site=Oslo`.
    """

    def __init__(
        self, paths: Sequence[Path], header: Sequence[str], partitions: Mapping[Path, Mapping[str, str]] | None = None
    ) -> None:
        self.paths = list(paths)
        self.header = list(header)
        self._chunks: list[list[Chunk]] = [[] for _ in header]
        self._line_numbers = array("I")
        self._file_starts: list[int] = []  # each file's first row
        parquet = ParquetReader(_CHUNK_ROWS)
        for path in paths:
            self._file_starts.append(len(self))
            partition = (partitions or {}).get(path, {})
            columns = [index for index, name in enumerate(header) if not find_in(list(partition), [name])]
            if is_parquet(path):
                self._read_parquet(path, columns, parquet)
            else:
                self._read_text(path, columns)
            self._add_partition(partition)
        for chunks in self._chunks:
            chunks[:] = _merge_small_chunks(chunks)

    def __len__(self) -> int:
        return len(self._line_numbers)

    def __str__(self) -> str:
        return f"{self.paths[0]} and the files like it" if len(self.paths) > 1 else str(self.paths[0])

    def column(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([chunk.texts for chunk in self.chunks(name)], pa.string())

    def chunks(self, name: str) -> list[Chunk]:
        """Return the column in pieces, each with the type that its file declares."""
        return self._chunks[self.header.index(name)]

    def declared_types(self, name: str) -> set[ColumnType]:
        return {chunk.declared_type for chunk in self.chunks(name)}

    def find(self, names: Sequence[str]) -> str | None:
        """Return the heading of the first of the names that is a column."""
        return find_in(self.header, names)

    def file_indices(self) -> np.ndarray:
        """Return, for each row, the index of its file in `paths`."""
        return np.arange(len(self.paths), dtype=np.int32).repeat(np.diff(self._file_starts, append=len(self)))

    def location(self, row: int) -> str:
        """Return the file and the line of a row, for a message."""
        path = self.paths[bisect_right(self._file_starts, row) - 1]
        return f"{path}, {'row' if is_parquet(path) else 'line'} {self._line_numbers[row]}"

    def add_column(self, name: str, texts: pa.Array) -> None:
        """Add a column of text, with a cell for each row."""
        self.header.append(name)
        self._chunks.append([Chunk(texts, "text")])

    def replace_texts(self, name: str, replacements: Mapping[str, str]) -> None:
        """Replace some of a column's texts by others."""
        old = pa.array(list(replacements), pa.string())
        new = pa.array(list(replacements.values()), pa.string())
        chunks = self.chunks(name)
        chunks[:] = [Chunk(pc.coalesce(new.take(pc.index_in(texts, old)), texts), "text") for texts, _ in chunks]

    def repeat_rows(self, counts: np.ndarray) -> None:
        """Let each row stand as often as `counts` says."""
        for chunks in self._chunks:
            start = 0
            for index, (texts, declared_type) in enumerate(chunks):
                rows = np.arange(len(texts)).repeat(counts[start : start + len(texts)])
                chunks[index] = Chunk(texts.take(rows), declared_type)
                start += len(texts)
        self._file_starts = [int(counts[:start].sum()) for start in self._file_starts]
        self._line_numbers = array("I", np.repeat(self._line_numbers, counts).tobytes())

    def _read_text(self, path: Path, columns: Sequence[int]) -> None:
        header, rows = _header_and_rows(path)
        width = len(header)
        pending: list[str] = []  # flat: the garbage collector would walk a list of rows again and again
        for line, cells in rows:
            if len(cells) != width:
                if any(cells[width:]):
                    raise DataError(
                        f"{path}, line {line}: it has {len(cells)} cells, and the header {width}. Does a number or a "
                        "text hold the delimiter, without quotes?"
                    )
                cells = (cells + [""] * width)[:width]
            if cells != header:  # files that were joined repeat it
                self._line_numbers.append(line)
                pending += cells
            if len(pending) >= _CHUNK_ROWS * width:
                self._flush(pending, header, columns)
        self._flush(pending, header, columns)

    def _flush(self, pending: list[str], header: Sequence[str], columns: Sequence[int]) -> None:
        """Move the cells of some rows, in a file with this `header`, into a new chunk of each column."""
        if not pending:
            return
        for column in columns:
            texts = pa.array(pending[_index_in(header, self.header[column]) :: len(header)], pa.string())
            self._chunks[column].append(Chunk(pa.concat_arrays([texts]), "text"))  # a copy without spare room
        pending.clear()

    def _read_parquet(self, path: Path, columns: Sequence[int], parquet: ParquetReader) -> None:
        header = column_names(path)
        names = [header[_index_in(header, self.header[column])] for column in columns]
        num_rows = 0
        for batch in parquet.batches(path, names):
            for column, chunk in zip(columns, batch, strict=True):
                self._chunks[column].append(chunk)
            if batch:
                num_rows += len(batch[0].texts)
        self._line_numbers.extend(range(1, num_rows + 1))

    def _add_partition(self, partition: Mapping[str, str]) -> None:
        """Repeat each of the values for all rows of the file that was read last."""
        for name, text in partition.items():
            texts = pa.repeat(text, len(self) - self._file_starts[-1])
            is_number = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text)
            self._chunks[_index_in(self.header, name)].append(Chunk(texts, "numbers" if is_number else "text"))


def find_in(header: Sequence[str], names: Sequence[str]) -> str | None:
    """Return the heading of the first of the names that is a column, in any letter case and punctuation."""
    headings = {column_key(heading): heading for heading in header}
    for name in names:
        if name in header:
            return name
        if column_key(name) in headings:
            return headings[column_key(name)]
    return None


def names_individual(heading: str) -> bool:
    """Return whether a column holds people or animals: `patient`, `Subject No.`, `animal_id`."""
    return column_key(heading) in HEADINGS["individual"]


def header_of(path: Path) -> list[str]:
    """Return the names of a file's columns. One without a name, such as a saved index, is left out."""
    names = column_names(path) if is_parquet(path) else [name for name in _header_and_rows(path)[0] if name]
    if len(names) > _MAX_COLUMNS:
        raise DataError(f"{path} has over {_MAX_COLUMNS:,} columns.")
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise DataError(f"{path} has {count} columns called {name!r}.")
    return names


def _header_and_rows(path: Path) -> tuple[list[str], Iterator[Row]]:
    """Return a text file's header and the rows below it. The header is the first of the fullest rows with two words."""
    rows = stream_rows(path)
    top = list(itertools.islice(rows, _MAX_TITLE_ROWS))  # a title may stand above the header
    width = statistics.median_high([len(row.cells) for row in top if len(row.cells) > 1] or [0])
    scores = [min(_count_headings(row.cells), width) for row in top]
    if not any(scores):
        return [], iter(())
    index = scores.index(max(scores))
    return top[index].cells, itertools.chain(top[index + 1 :], rows)


def _count_headings(cells: Sequence[str]) -> int:
    """Return how many columns a row would name as the header, or 0 if fewer than two of its cells have letters."""
    if sum(any(map(str.isalpha, cell)) for cell in cells) < 2:
        return 0
    return 1 + sum(map(bool, cells[1:]))  # the first always counts, since a saved index has no name


def _index_in(header: Sequence[str], name: str) -> int:
    if name in header:
        return header.index(name)
    return list(map(column_key, header)).index(column_key(name))


def _merge_small_chunks(chunks: Sequence[Chunk]) -> Iterator[Chunk]:
    """Join the chunks of small files, since Arrow compiles a pattern anew for each chunk."""
    for declared_type, neighbours in itertools.groupby(chunks, key=lambda chunk: chunk.declared_type):
        pending: list[pa.Array] = []
        num_rows = 0
        for texts, _ in neighbours:
            if pending and num_rows + len(texts) > _CHUNK_ROWS:
                yield Chunk(_concatenate(pending), declared_type)
                pending = []
                num_rows = 0
            pending.append(texts)
            num_rows += len(texts)
        yield Chunk(_concatenate(pending), declared_type)


def _concatenate(arrays: Sequence[pa.Array]) -> pa.Array:
    return pa.concat_arrays(arrays) if len(arrays) > 1 else arrays[0]
