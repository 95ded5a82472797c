"""Which of a user's tables hold observations and which describe subjects, and what their columns are."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from treadle._formats.tables import column_key
from treadle._recipes.core.splits import split_named_in
from treadle._recipes.image.samples import Say
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.subject_columns import ID_HEADINGS, subject_headings, subject_instead_of_row_id
from treadle._recipes.timeseries.table import SUFFIXES, Table, find_in, header_of
from treadle._recipes.timeseries.time_columns import TIME_HEADINGS, find_time_columns
from treadle._recipes.timeseries.variable_keys import cautious_key
from treadle._vision.files import files_under
from treadle.errors import DataError

VARIABLE = ["variable", "parameter", "feature", "measure", "measurement", "itemid", "item", "sensor", "test", "name"]
VALUE = ["value", "valuenum", "result", "reading"]
LABEL = ["inhospitaldeath", "label", "target", "outcome", "y", "class", "status", "death", "died", "event"]
UNIT = ["unit", "units", "uom", "valueuom"]
SPLIT = ["split", "partition", "subset"]

_NO_DATA = ("readme", "licen", "notice", "citation", "sha256", "md5", "sample_submission")
_PARTITION = re.compile(r"([^=]+)=([^=]*)")
_UNREAD = (".gz", ".zip", ".bz2", ".xz", ".xlsx", ".xls", ".ods", ".feather")


class Part(NamedTuple):
    """A table with the names of its special columns. With no `subject`, each file is one; with no `time`, each row."""

    table: Table
    subject: str | None
    time: str | None
    clock: str | None
    """The time of day, where `time` is only the date."""
    variable: str | None
    value: str | None
    splits: list[str | None]
    """What each file's path says."""

    def __str__(self) -> str:
        time = f"the time is {' with '.join(filter(None, [self.time, self.clock]))}" if self.time else "it has no times"
        return f"In {self.table} the subject is {self.subject or 'the file'}, and {time}."


def read_parts(sources: Sequence[Path], settings: TimeseriesSettings, say: Say, facts: Mapping[str, Any]) -> list[Part]:
    """Files with the same columns make one table. `facts` are those of the run, and empty for a new one."""
    by_file = facts.get("by_file")
    if settings.labels and not Path(settings.labels).exists():
        raise DataError(f"labels={settings.labels} does not exist. It names a file; a column is given as label=.")
    found = (each for source in [*sources, *map(Path, filter(None, [settings.labels]))] for each in _files(source, say))
    splits = dict({path.resolve(): (path, split) for path, split in found}.values())
    if len(set(splits.values()) - {None}) < 2:  # one `blood_test.csv` makes no splits
        splits = dict.fromkeys(splits)
    alike: dict[tuple[str, ...], tuple[list[str], list[Path]]] = {}
    partitions = {}
    num_similar = Counter[frozenset[str]]()
    for path in splits:
        header = header_of(path)
        partitions[path] = {name: text for name, text in _partition(path).items() if not find_in(header, [name])}
        header += partitions[path]
        alike.setdefault(tuple(sorted(map(_heading_key, header))), (header, []))[1].append(path)
        num_similar[frozenset(map(column_key, header))] += 1
    stored = None if by_file is None else facts.get("columns", {}).get("subjects", [])
    keys = (
        [settings.subject] if settings.subject else subject_headings([header for header, _ in alike.values()], stored)
    )
    parts = []
    for header, paths in alike.values():
        time, clock = find_time_columns(paths[0], header, settings)
        included = [name for name in header if not find_in(settings.exclude, [name])]
        variable = find_in(header, [settings.variable]) if settings.variable else find_in(included, VARIABLE)
        value = find_in(header, [settings.value] if settings.value else VALUE)
        variable, value = (variable, value) if time and variable and value else (None, None)
        subject = find_in(header, [key for key in keys if not (variable and key == "unit")])  # not that of the value
        if subject or (time and (num_similar[frozenset(map(column_key, header))] > 1 if by_file is None else by_file)):
            table = Table(paths, header, partitions)
            parts.append(Part(table, subject, time, clock, variable, value, [splits[p] for p in paths]))
        elif len(alike) > 1 and header[:1] != ["predicted_for"]:
            say(f"{paths[0]} is passed over: it has no column for the subject.")
    if not any(part.time and len(part.table) for part in parts):
        seen = "".join(f" {own[0]} has: {', '.join(header[:12]) or 'none'}." for header, own in [*alike.values()][:3])
        raise DataError(
            f"{sources[0]} holds no rows with a subject and a time. Name those columns, as in subject=animal "
            f"time=age.{seen}"
        )
    if stored is None:
        for part in parts:
            if part.time and part.subject:
                subject = subject_instead_of_row_id(part.table, part.subject, keys)
                if subject != part.subject:
                    return [p._replace(subject=p.subject and (p.table.find([subject]) or p.subject)) for p in parts]
    return parts


def _heading_key(name: str) -> str:
    """Return what the headings of two files share if they are one column."""
    key = cautious_key(name)
    return column_key(name) if column_key(name) in (*TIME_HEADINGS, *ID_HEADINGS) and column_key(name) != "t" else key


def unit_columns(part: Part) -> dict[str, str]:
    """The columns that give the unit of another, by that other: `unit` in a long table, or `weight_unit`."""
    keys = {column_key(name): name for name in part.table.header}
    found = {name: keys[key + end] for key, name in keys.items() for end in UNIT if key + end in keys}
    if part.value and (unit := part.table.find(UNIT)) and unit != part.subject:
        found.setdefault(part.value, unit)
    return found


def _partition(path: Path) -> dict[str, str]:
    """The columns in the names of the folders right above a file, as in `site=Oslo/year=2024/part-0.parquet`."""
    columns: dict[str, str] = {}
    for folder in path.absolute().parents:
        if not (match := _PARTITION.fullmatch(folder.name)):
            break
        columns.setdefault(unquote(match[1]), "" if match[2] == "__HIVE_DEFAULT_PARTITION__" else unquote(match[2]))
    return dict(reversed(columns.items()))


def _files(source: Path, say: Say) -> Iterator[tuple[Path, str | None]]:
    if not source.exists():
        raise DataError(f"{source} does not exist. Give a CSV or Parquet file, or a folder of such.")
    if not source.is_dir():
        yield source, None
    for path in files_under(source) if source.is_dir() else ():
        if "_delta_log" in path.relative_to(source).parts:
            raise DataError(f"{source} holds a Delta table, whose files include deleted rows. Save it as Parquet.")
        if path.suffix.lower() in _UNREAD:
            say(f"{path} is passed over. To use it, unpack it or save it as CSV.")
        elif path.suffix.lower() in SUFFIXES and not path.stem.casefold().startswith(_NO_DATA):
            names = [*path.relative_to(source).parent.parts, path.stem]
            names = [name for name in names if not _PARTITION.fullmatch(name)]  # `site=test` names no split
            yield path, next(filter(None, map(split_named_in, reversed(names))), None)
