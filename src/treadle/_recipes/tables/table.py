"""`Table`, a file's rows with their header, and choosing the tables among files."""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Self

from treadle._formats.labels import is_missing, label_key
from treadle._formats.tables import TEXT_SUFFIXES, Row, find_columns, read_rows, table_format, table_stem
from treadle._recipes.core.splits import SPLIT_OF_WORD
from treadle._recipes.tables.group_columns import find_group_column, groups_in
from treadle._recipes.tables.split_columns import SplitColumns, find_split_columns
from treadle.errors import DataError

_TITLE_ROWS = 20


@dataclass(frozen=True)
class Table:
    """The rows of a CSV file or a workbook, and the header above them.

    `Table.read` gives all rows and no header, since a title may come first. `find_header` then gives the table below
    the header. What cannot be used raises a `DataError` that names the file and the line.

    Args:
        path: The file.
        rows: The rows below the header, or all rows if there is none.
        header: The headings.
        columns: The index of each column that was looked for and found.
        basic: Take splits and groups only from the `columns` called `split` and `group`, as they are written. This is
            the setting `tables=basic`.
    """

    path: Path
    rows: Sequence[Row]
    header: Sequence[str] = ()
    columns: Mapping[str, int] = field(default_factory=dict)
    _: KW_ONLY
    basic: bool = False

    @classmethod
    def read(cls, path: Path, *, basic: bool = False, unasked: bool = False) -> Self:
        """Return a file's rows that hold anything, each cell trimmed.

        Args:
            path: The file.
            basic: Whether the setting `tables` is `basic`.
            unasked: Whether the user has not named the file. If it cannot be read, the error then says how to be rid
                of it. It is never passed over, since it may hold labels.
        """
        try:
            return cls(path, read_rows(path), basic=basic)
        except DataError as error:
            if not unasked:
                raise
            raise DataError(f"{error} If the file says nothing about the images, move it out of the data.") from None

    # The header

    @property
    def top_rows(self) -> Sequence[Row]:
        """The first rows, among which a header is looked for."""
        return self.rows[:_TITLE_ROWS]

    def find_header(self, headings: Mapping[str, Sequence[str]], *needed: str) -> Self | None:
        """Return the table below the first row that has the needed columns, or `None` if no row has them.

        Args:
            headings: For each column, its headings as `column_key` spells them, the likeliest first.
            needed: The keys of `headings` that the header must have.
        """
        for index, row in enumerate(self.top_rows):
            if set(needed) <= row.find_columns(headings).keys():
                return self.below(index, headings)
        return None

    def below(self, index: int, headings: Mapping[str, Sequence[str]] | None = None, *, has_gaps: bool = False) -> Self:
        """Return the table below one row, without that header's repeats in files that were joined.

        Args:
            index: The header's index in `rows`.
            headings: The columns to look for, as in `find_header`.
            has_gaps: Is passed to `refuse_long_rows`, which checks the new table.
        """
        header = self.rows[index]
        rows = [row for row in self.rows[index + 1 :] if row.cells != header.cells]
        table = replace(self, rows=rows, header=header.cells, columns=header.find_columns(headings or {}))
        table.refuse_long_rows(has_gaps=has_gaps)
        return table

    def find_columns(self, headings: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """Return the index of each of these columns that the header has.

        Args:
            headings: The columns to look for, as in `find_header`.
        """
        return find_columns(self.header, headings)

    def no_header_error(self, *needed: str) -> DataError:
        """Return the error for a table in which no header was found.

        Args:
            needed: The columns that it must have.
        """
        first = ", ".join(self.rows[0].cells)[:200] if self.rows else "nothing"
        return DataError(f"{self.path} needs columns called {' and '.join(needed)}, and begins with: {first}")

    # Damage

    def refuse_long_rows(self, *, has_gaps: bool = False) -> None:
        """Raise at a row with more cells than the header, since a delimiter within a cell has shifted those after it.

        Empty cells at the end are allowed if most rows have them, or if no row leaves its last column empty.

        Args:
            has_gaps: Whether any cell may be empty, as among coordinates.
        """
        rows = self.rows
        width = len(self.header)
        if all(len(row.cells) <= width for row in rows):
            return
        usual_width = max(width, statistics.median_low(len(row.cells) for row in rows))
        has_gaps = has_gaps or not all(row.cell(width - 1) for row in rows)
        for row in rows:
            if any(row.cells[width:]) or (has_gaps and len(row.cells) > usual_width):
                raise DataError(
                    f"{self.path}, line {row.line}: it has {len(row.cells)} cells, and the header {width}. Put a "
                    "number or a text that holds the delimiter in quotes, or give the last column a heading."
                )

    def refuse_cut_end(self, width: int) -> None:
        """Raise if the last row alone is short, which means that the file was cut.

        Args:
            width: The number of cells that are needed. Some programs leave out the empty ones at the end of every row.
        """
        rows = self.rows
        other_widths = {len(row.cells) for row in rows[:-1] if len(row.cells) > 1}
        if rows and len(rows[-1].cells) < width and len(other_widths) == 1:
            raise DataError(f"{self.path}, line {rows[-1].line}: the row is cut short. Complete it, or delete it.")

    # What the columns hold

    def split_columns(self, taken: Collection[int] = (), names: Collection[str] = tuple(SPLIT_OF_WORD)) -> SplitColumns:
        """Return the columns of splits, which may be none. Raise at a true/false column that may mean something else.

        Args:
            taken: Columns that hold something else, such as labels, among which `train` may be a class.
            names: The words for splits.
        """
        if self.basic:
            return SplitColumns(self.path, self.columns.get("split"), names=names)
        return find_split_columns(self.path, self.header, self.rows, taken, names)

    def group_column(self, group: str = "auto") -> int | None:
        """Return the column of groups, such as patients, if there is one.

        Args:
            group: The setting of that name: a heading, `none`, or `auto` for the likeliest.
        """
        if self.basic:
            return self.columns.get("group")
        return find_group_column(self.path, self.header, self.rows, group)

    def groups(self, column: int | None) -> list[str | None]:
        """Return each row's group. Spellings that may be one are merged, since to part a group would leak.

        Args:
            column: The result of `group_column`.
        """
        if self.basic:
            return [row.cell(column) or None for row in self.rows]
        return groups_in(self.rows, column)

    def has_repeated_values(self, column: int) -> bool:
        """Return whether a column sorts the rows into several sets, as labels do and row numbers do not.

        Args:
            column: Its index.
        """
        values = [label_key(row.cell(column)) for row in self.rows if not is_missing(row.cell(column))]
        return 1 < len(set(values)) < len(values) * 0.9


def tables_among(paths: Iterable[Path], *, basic: bool = False) -> list[Path]:
    """Return the files that are tables. A workbook or a packed table is left out if its CSV copy lies beside it.

    Args:
        paths: Files and folders.
        basic: Take only plain text, as the setting `tables=basic` does.
    """
    tables = [path for path in paths if table_format(path) and path.is_file()]
    texts = [table for table in tables if table.suffix.lower() in TEXT_SUFFIXES]
    if basic:
        return texts
    text_named = {(text.parent, text.stem): text for text in texts}

    def is_copy(table: Path) -> bool:
        text = text_named.get((table.parent, table_stem(table)), table)
        return text != table and _content_of(text) == _content_of(table)

    return [table for table in tables if table.suffix.lower() in TEXT_SUFFIXES or not is_copy(table)]


def _content_of(table: Path) -> list[dict[int, str]]:
    rows = Table.read(table, unasked=True).rows
    return [{column: label_key(cell) for column, cell in enumerate(row.cells) if cell} for row in rows]
