"""Files with the same columns, which make one table. Its rows are loaded only if it turns out to be needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from treadle.recipes.tables import column_key

from .files import partition_columns
from .subject_columns import ID_HEADINGS
from .table import Table, find_in, header_of
from .time_columns import TIME_HEADINGS
from .variable_keys import cautious_key


@dataclass(eq=False)
class FileGroup:
    """Files with the same columns, and what has been found out about those."""

    header: list[str]
    partitions: dict[Path, dict[str, str]]
    """For each file, the columns that its folders' names hold."""
    time: str | None = None
    clock: str | None = None
    subject: str | None = None
    joined_through: str | None = None
    """The key by which its rows got their subjects, if the files name none."""
    has_outcomes: bool = False
    """Whether it has a label or a time of its own, beside those of the subjects' table."""

    @property
    def path(self) -> Path:
        """The first file."""
        return next(iter(self.partitions))

    @cached_property
    def table(self) -> Table:
        return Table(list(self.partitions), self.header, self.partitions)

    def find(self, *names: str) -> str | None:
        """Return the heading of the first of the names that is a column."""
        return find_in(self.header, names)

    def rename_column(self, old: str, new: str) -> None:
        index = self.header.index(old)
        self.table.header[index] = new
        self.header[index] = new

    def add_column(self, name: str, texts: pa.Array) -> None:
        self.table.add_column(name, texts)
        self.header.append(name)


def group_by_header(paths: Sequence[Path]) -> list[FileGroup]:
    """Return the files in groups, each in the order of its first file."""
    groups: dict[tuple[str, ...], FileGroup] = {}
    for path in paths:
        header = header_of(path)
        partition = {name: text for name, text in partition_columns(path).items() if not find_in(header, [name])}
        header += partition
        key = tuple(sorted(map(_heading_key, header)))
        groups.setdefault(key, FileGroup(header, {})).partitions[path] = partition
    return list(groups.values())


def _heading_key(name: str) -> str:
    """Return what the headings of two files share if they are surely one column."""
    key = column_key(name)
    is_special = key in (*TIME_HEADINGS, *ID_HEADINGS) and key != "t"
    return key if is_special else cautious_key(name)
