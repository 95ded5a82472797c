"""The columns that give a table's rows their splits: one of names, or true/false ones such as `is_valid`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from treadle._formats.headings import SPLIT_HEADINGS
from treadle._formats.labels import is_missing, label_key
from treadle._formats.tables import Row, column_key, find_columns, spread_rows
from treadle._recipes.core.splits import SPLIT_OF_WORD
from treadle.errors import DataError

_TRUTH_OF_WORD = dict.fromkeys(("true", "t", "yes", "y", "1", "x"), True)
_TRUTH_OF_WORD |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
_FLAG_PREFIX = "is|in|isin|for|usefor|usedfor"
_FLAG_SUFFIX = "set|split|flag|img|image|sample|data"


class _Flag(NamedTuple):
    """A true/false column that says whether a row is in one split."""

    column: int
    heading: str
    split: str
    is_blank_false: bool
    """Whether only the true rows are filled in."""

    def is_set(self, table: Path, row: Row) -> bool:
        cell = row.cell(self.column)
        if self.is_blank_false and is_missing(cell):
            return False
        if label_key(cell) not in _TRUTH_OF_WORD:
            raise DataError(f"{table}, line {row.line}: {self.heading} is {cell[:40]!r}, not true or false.")
        return _TRUTH_OF_WORD[label_key(cell)]


@dataclass(frozen=True)
class SplitColumns:
    """Where a table has its splits. `Table.split_columns` makes one.

    Args:
        path: The table's file, to name in an error.
        name_column: The column that names each row's split, if there is one.
        flags: The true/false columns.
        names: The words for splits.
    """

    path: Path
    name_column: int | None
    flags: Sequence[_Flag] = ()
    names: Collection[str] = tuple(SPLIT_OF_WORD)

    @property
    def indices(self) -> list[int]:
        """The indices of all these columns."""
        named = [] if self.name_column is None else [self.name_column]
        return named + [flag.column for flag in self.flags]

    def split_of(self, row: Row, default: str | None = None) -> str | None:
        """Return a row's split. Raise if its cells name none, or contradict each other.

        Args:
            row: One of the table's rows.
            default: The split that the row's file or folder is named after. It holds where the columns leave it open.
        """
        flagged = [flag for flag in self.flags if flag.is_set(self.path, row)]
        if self.name_column is not None:
            return self._named_split(row, flagged)
        if len({flag.split for flag in flagged}) > 1:
            headings = " and ".join(flag.heading for flag in flagged)
            raise DataError(
                f"{self.path}, line {row.line}: {headings} are true at once. A row can be in one split only."
            )
        if flagged:
            return flagged[0].split
        return self._unflagged_split(row, default) if self.flags else default

    def _named_split(self, row: Row, flagged: Sequence[_Flag]) -> str:
        cell = row.cell(self.name_column)
        if label_key(cell) not in self.names:
            *others, last = dict.fromkeys(["train", "val", "test", *map(_split_called, self.names)])
            raise DataError(
                f"{self.path}, line {row.line}: the split is {cell[:40]!r}, not {', '.join(others)} or {last}."
            )
        split = _split_called(label_key(cell))
        for flag in self.flags:
            if (flag in flagged) != (flag.split == split):
                raise DataError(
                    f"{self.path}, line {row.line}: the split is {cell}, and {flag.heading} is {flag in flagged}. Make "
                    f"them agree, or rename {flag.heading} if it is about something else."
                )
        return split

    def _unflagged_split(self, row: Row, default: str | None) -> str:
        ruled_out = {flag.split for flag in self.flags}
        if default and default not in ruled_out:
            return default
        if ruled_out <= {"val", "test"} and not default:
            return "train"
        if ruled_out == {"train"} and not default:
            return "test"
        headings = ", ".join(flag.heading for flag in self.flags)
        origin = f", though its file or folder is called {default}" if default else ""
        raise DataError(
            f"{self.path}, line {row.line}: none of {headings} is true{origin}, so the row's split is unclear. "
            "Name each row's split in a column called split instead."
        )


def find_split_columns(
    table: Path,
    header: Sequence[str],
    rows: Sequence[Row],
    taken: Collection[int] = (),
    names: Collection[str] = tuple(SPLIT_OF_WORD),
) -> SplitColumns:
    """Return the columns of splits, which may be none. Raise at a true/false column that may mean something else.

    Args:
        table: The file, to name in an error.
        header: The table's header.
        rows: The rows below it.
        taken: Columns that hold something else, such as labels, among which `train` may be a class.
        names: The words for splits.
    """
    name_column = _name_column(header, rows, taken, names)
    free_columns = [column for column in range(len(header)) if column not in (*taken, name_column)]
    flags = [_as_flag(table, column, header[column], rows, names) for column in free_columns]
    return SplitColumns(table, name_column, [flag for flag in flags if flag], names)


def _name_column(
    header: Sequence[str], rows: Sequence[Row], taken: Collection[int], names: Collection[str]
) -> int | None:
    """Return the column of splits: by its heading, or else the one that mostly holds train, val and test.

    A heading such as `phase`, `stage` or `fold` does not tell, since it may as well hold something else.
    """
    if columns := find_columns(header, {"split": SPLIT_HEADINGS}):
        return columns["split"]
    for column in range(len(header)):
        if column in taken or not any(label_key(row.cell(column)) in names for row in spread_rows(rows)):
            continue
        values = [label_key(row.cell(column)) for row in rows]
        if len(set(values)) > 1 and sum(value in names for value in values) > len(values) / 2:
            return column
    return None


def _as_flag(table: Path, column: int, heading: str, rows: Sequence[Row], names: Collection[str]) -> _Flag | None:
    """Return the column as a flag if it is one. `train` alone may be a class, and `valid` a row's quality."""
    match = re.fullmatch(f"({_FLAG_PREFIX})?({'|'.join(names)})({_FLAG_SUFFIX})?", column_key(heading))
    if not match or match[0] == "invalid":
        return None
    prefix, word, suffix = match.groups()
    truths = [_TRUTH_OF_WORD.get(label_key(row.cell(column))) for row in rows if not is_missing(row.cell(column))]
    num_true = truths.count(True)
    names_a_set = suffix in ("set", "split")
    is_surely_flag = prefix in ("is", "isin", "usefor", "usedfor")
    if not truths or (None in truths and not is_surely_flag):
        return None
    may_be_quality = word == "valid" and not names_a_set and num_true > len(rows) / 2
    if not may_be_quality and (prefix or names_a_set or suffix == "flag"):
        return _Flag(column, heading, _split_called(word), is_blank_false=False not in truths)
    if num_true in (0, len(rows)):  # it sets no rows apart, whatever it means
        return None
    raise DataError(
        f"{table}: {heading} is true in {num_true:,} of {len(rows):,} rows. If those are the {_split_called(word)} "
        f"split, call the column is_{_split_called(word)}. If it is about something else, give it another name."
    )


def _split_called(word: str) -> str:
    return SPLIT_OF_WORD.get(word, word)
