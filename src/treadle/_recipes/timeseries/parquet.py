"""Parquet files, unpacked within a limit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from treadle.errors import DataError

Kind = Literal["text", "numbers", "hours", "categories"]
"""What a file declares a column to hold. `hours` are durations."""

_FREE_BYTES, _MOST_GROWTH = 200_000_000, 1000
_OFFSET_BYTES = 4


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def column_names(path: Path) -> list[str]:
    from pyarrow import parquet

    with _refusing_damage(path):
        return [name for name in parquet.read_schema(path).names if not name.startswith("__index")]


class ParquetReader:
    """Reads the files of one table, which share the limit."""

    def __init__(self, rows_at_once: int) -> None:
        self._rows_at_once = rows_at_once
        self._bytes_left = _FREE_BYTES

    def batches(self, path: Path, names: Sequence[str]) -> Iterator[list[tuple[pa.Array, Kind]]]:
        """Some rows at a time, with each named column as text and its kind. Numbers print with all their digits."""
        from pyarrow import parquet

        with _refusing_damage(path):
            self._bytes_left += _MOST_GROWTH * path.stat().st_size
            metadata = parquet.read_metadata(path)
            schema = metadata.schema.to_arrow_schema()
            flat = [name for name in names if not _is_nested(schema.field(name).type)]
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
            chunks = [chunk for chunk in chunks if chunk.path_in_schema in flat]
            self._require(sum(chunk.total_uncompressed_size for chunk in chunks), path)
            self._spend(metadata.num_rows * len(names) * _OFFSET_BYTES, path)
            # Repeated texts stay packed until they are counted. Arrow cannot do that for the delta encodings.
            deltas = {chunk.path_in_schema for chunk in chunks if any("DELTA" in name for name in chunk.encodings)}
            packed = [name for name in flat if name not in deltas and _is_text(schema.field(name).type)]
            with parquet.ParquetFile(path, metadata=metadata, read_dictionary=packed) as file:
                for batch in file.iter_batches(self._rows_at_once, columns=flat):
                    columns = {name: self._unpacked(batch.column(name), path) for name in flat}
                    empty = pa.repeat("", len(batch))
                    yield [(columns.get(name, empty), _kind_of(schema.field(name).type)) for name in names]

    def _unpacked(self, column: pa.Array, path: Path) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            if _is_text(column.dictionary.type):
                self._require(pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0, path)
            column = column.dictionary_decode()
        text = pc.utf8_trim_whitespace(_as_text(column)).fill_null("")
        self._spend(pc.sum(pc.binary_length(text)).as_py() or 0, path)
        return text

    def _spend(self, size: int, path: Path) -> None:
        self._require(size, path)
        self._bytes_left -= size

    def _require(self, size: int, path: Path) -> None:
        if size > self._bytes_left:
            raise DataError(
                f"{path} unpacks to more than the limit, which is {_FREE_BYTES // 10**6} MB and {_MOST_GROWTH:,} "
                "times the size of the files. Save it without its columns of long text, or as CSV."
            )


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from None


def _is_nested(kind: pa.DataType) -> bool:
    return pa.types.is_nested(getattr(kind, "storage_type", kind))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _kind_of(kind: pa.DataType) -> Kind:
    if pa.types.is_duration(kind):
        return "hours"
    if pa.types.is_dictionary(kind):
        return "categories"
    return "numbers" if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind) else "text"


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_duration(column.type):
        in_a_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
        column = pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), in_a_second * 3600)
    if pa.types.is_timestamp(column.type) and column.type.tz:  # to print a zone Arrow needs tables that Windows lacks
        column = pc.binary_join_element_wise(column.cast(pa.timestamp(column.type.unit)).cast(pa.string()), "Z", "")
    if pa.types.is_float64(column.type):  # Arrow would print a long id as 1.2e+11
        is_whole = pc.and_(pc.equal(column, pc.floor(column)), pc.less(pc.abs(column), 2.0**53))
        whole = pc.if_else(is_whole, column, 0.0).cast(pa.int64())
        return pc.if_else(is_whole, whole.cast(pa.string()), column.cast(pa.string()))
    kind = getattr(column.type, "storage_type", column.type)
    if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        cells = column.to_pylist()
        return pa.array([getattr(cell, "bytes", cell).hex() if cell else None for cell in cells], pa.string())
    return column.cast(pa.string())
