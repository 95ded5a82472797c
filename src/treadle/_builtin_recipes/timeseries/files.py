"""Finding the data's CSV and Parquet files, and what their paths say: splits and Hive partitions."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from treadle.errors import DataError
from treadle.recipes.files import files_under
from treadle.recipes.splits import split_named_in
from treadle.recipes.tables import table_format, tables_in

_NOT_DATA_PREFIXES = ("readme", "licen", "notice", "citation", "sha256", "md5", "sample_submission")
_PLAIN_SUFFIXES = (".csv", ".tsv", ".psv", ".txt", ".parquet", ".pq")
_UNSUPPORTED_SUFFIXES = (".gz", ".zip", ".bz2", ".xz", ".feather")
_PARTITION_FOLDER = re.compile(r"([^=]+)=([^=]*)")


def find_table_files(
    sources: Sequence[Path], say: Callable[[str], None], *, finds_packed: bool
) -> dict[Path, str | None]:
    """Return each table's file once, with the split that its path names, if any.

    `finds_packed` is whether workbooks and compressed tables in a folder count.
    """
    by_real_path = {}
    for source in sources:
        for path, split in _files_in(source, say, finds_packed):
            by_real_path[path.resolve()] = (path, split)
    splits = dict(by_real_path.values())
    if len(set(splits.values()) - {None}) < 2:  # one `blood_test.csv` makes no splits
        return dict.fromkeys(splits)
    return splits


def partition_columns(path: Path) -> dict[str, str]:
    """Return the columns in the names of the folders right above a file, as in `site=Oslo/year=2024/0.parquet`."""
    columns: dict[str, str] = {}
    for folder in path.absolute().parents:
        if not (match := _PARTITION_FOLDER.fullmatch(folder.name)):
            break
        value = "" if match[2] == "__HIVE_DEFAULT_PARTITION__" else unquote(match[2])
        columns.setdefault(unquote(match[1]), value)
    return dict(reversed(columns.items()))


def _files_in(source: Path, say: Callable[[str], None], finds_packed: bool) -> Iterator[tuple[Path, str | None]]:
    if not source.exists():
        raise DataError(f"{source} does not exist. Give a CSV or Parquet file, or a folder of such.")
    if not source.is_dir():
        yield from _tables_with_splits(source, source)
        return
    for path in files_under(source):
        if "_delta_log" in path.relative_to(source).parts:
            raise DataError(f"{source} holds a Delta table, whose files include deleted rows. Save it as Parquet.")
        if path.suffix.lower() in _PLAIN_SUFFIXES or (finds_packed and table_format(path)):
            if not path.stem.casefold().startswith(_NOT_DATA_PREFIXES):
                yield from _tables_with_splits(path, source)
        elif path.suffix.lower() in _UNSUPPORTED_SUFFIXES or table_format(path):
            say(f"{path} is passed over. To use it, unpack it or save it as CSV.")


def _data_tables_in(path: Path) -> list[Path]:
    """Return the file, or those of a workbook's sheets that are not called `README` or the like."""
    return [
        table for table in tables_in(path) if table == path or not table.name.casefold().startswith(_NOT_DATA_PREFIXES)
    ]


def _tables_with_splits(file: Path, source: Path) -> Iterator[tuple[Path, str | None]]:
    """Yield a file's tables, each with the split that it or its nearest folder names. `site=test` names none."""
    tables = _data_tables_in(file)
    sheets = [table.name for table in tables]
    for table in tables:
        paths = [table, *table.parents][: len(table.relative_to(source).parts)]
        splits = (split_named_in(path, sheets) for path in paths if not _PARTITION_FOLDER.fullmatch(path.name))
        yield table, next(filter(None, splits), None)
