"""Reading Parquet files as columns of text, with a limit on what they may unpack to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from treadle.errors import DataError

ColumnType = Literal["text", "numbers", "hours", "categories"]
"""What a file declares a column to hold. `hours` are durations. All columns of a CSV file are text."""

_BASE_LIMIT_BYTES = 200_000_000
_MAX_COMPRESSION_RATIO = 1000
_OFFSET_BYTES = 4  # what Arrow needs for each cell of text, even an empty one


class Chunk(NamedTuple):
    """Consecutive cells of a column."""

    texts: pa.Array
    declared_type: ColumnType

    @property
    def is_typed_number(self) -> bool:
        """Whether the file holds numbers, which are printed with a decimal point whatever the table's mark is."""
        return self.declared_type in ("numbers", "hours")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def column_names(path: Path) -> list[str]:
    """Return a Parquet file's columns, without the index that pandas saves."""
    from pyarrow import parquet

    with _refusing_damage(path):
        return [name for name in parquet.read_schema(path).names if not name.startswith("__index")]


class ParquetReader:
    """Reads the files of one table, which share the limit."""

    def __init__(self, batch_rows: int) -> None:
        self._batch_rows = batch_rows
        self._budget_bytes = _BASE_LIMIT_BYTES

    def batches(self, path: Path, names: Sequence[str]) -> Iterator[list[Chunk]]:
        """Yield some rows at a time, as a chunk for each named column.

        Numbers are printed with all their digits. A nested column, such as one of lists, has empty cells.
        """
        from pyarrow import parquet

        with _refusing_damage(path):
            self._budget_bytes += _MAX_COMPRESSION_RATIO * path.stat().st_size
            metadata = parquet.read_metadata(path)
            schema = metadata.schema.to_arrow_schema()
            types = {name: schema.field(name).type for name in names}
            flat_names = [name for name in names if not _is_nested(types[name])]

            row_groups = map(metadata.row_group, range(metadata.num_row_groups))
            pieces = [group.column(index) for group in row_groups for index in range(group.num_columns)]
            pieces = [piece for piece in pieces if piece.path_in_schema in flat_names]
            self._check_budget(sum(piece.total_uncompressed_size for piece in pieces), path)
            self._spend(metadata.num_rows * len(names) * _OFFSET_BYTES, path)

            # Repeated texts stay packed until they are counted. Arrow cannot do that for the delta encodings.
            delta_names = {piece.path_in_schema for piece in pieces if "DELTA" in " ".join(piece.encodings)}
            packed_names = [name for name in flat_names if name not in delta_names and _is_text(types[name])]
            with parquet.ParquetFile(path, metadata=metadata, read_dictionary=packed_names) as file:
                for batch in file.iter_batches(self._batch_rows, columns=flat_names):
                    columns = {name: self._unpack(batch.column(name), path) for name in flat_names}
                    empty = pa.repeat("", len(batch))
                    yield [Chunk(columns.get(name, empty), _column_type(types[name])) for name in names]

    def _unpack(self, column: pa.Array, path: Path) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            if _is_text(column.dictionary.type):
                lengths = pc.binary_length(column.dictionary).take(column.indices)
                self._check_budget(pc.sum(lengths).as_py() or 0, path)
            column = column.dictionary_decode()
        texts = pc.utf8_trim_whitespace(_as_text(column)).fill_null("")
        self._spend(pc.sum(pc.binary_length(texts)).as_py() or 0, path)
        return texts

    def _spend(self, num_bytes: int, path: Path) -> None:
        self._check_budget(num_bytes, path)
        self._budget_bytes -= num_bytes

    def _check_budget(self, num_bytes: int, path: Path) -> None:
        if num_bytes > self._budget_bytes:
            raise DataError(
                f"{path} unpacks to more than the limit, which is {_BASE_LIMIT_BYTES // 10**6} MB and "
                f"{_MAX_COMPRESSION_RATIO:,} times the size of the files. Save it without its columns of long text, "
                "or as CSV."
            )


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from None


def _storage_type(dtype: pa.DataType) -> pa.DataType:
    """Return the plain type beneath an extension type, such as a UUID."""
    return getattr(dtype, "storage_type", dtype)


def _is_nested(dtype: pa.DataType) -> bool:
    return pa.types.is_nested(_storage_type(dtype))


def _is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _column_type(dtype: pa.DataType) -> ColumnType:
    if pa.types.is_duration(dtype):
        return "hours"
    if pa.types.is_dictionary(dtype):
        return "categories"
    if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype):
        return "numbers"
    return "text"


def _as_text(column: pa.Array) -> pa.Array:
    """Return the column as strings: durations in hours, zoned times in UTC, and bytes in hexadecimal."""
    if pa.types.is_duration(column.type):
        ticks_per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
        column = pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), ticks_per_second * 3600)
    if pa.types.is_timestamp(column.type) and column.type.tz:  # to print a zone Arrow needs tables that Windows lacks
        column = pc.binary_join_element_wise(column.cast(pa.timestamp(column.type.unit)).cast(pa.string()), "Z", "")
    if pa.types.is_float64(column.type):  # Arrow would print a long id as 1.2e+11
        is_integer = pc.and_(pc.equal(column, pc.floor(column)), pc.less(pc.abs(column), 2.0**53))
        integers = pc.if_else(is_integer, column, 0.0).cast(pa.int64())
        return pc.if_else(is_integer, integers.cast(pa.string()), column.cast(pa.string()))
    dtype = _storage_type(column.type)
    if pa.types.is_binary(dtype) or pa.types.is_fixed_size_binary(dtype):
        cells = column.to_pylist()
        return pa.array([getattr(cell, "bytes", cell).hex() if cell else None for cell in cells], pa.string())
    return column.cast(pa.string())
