"""Loading a user's tables: which are used, how they reach their subjects, and which columns are special."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.errors import DataError, SettingError, did_you_mean
from treadle.recipes.tables import column_key

from .facts import ColumnRoles, ReadingRules, TimeseriesFacts
from .file_groups import FileGroup, group_by_header
from .files import find_table_files
from .item_names import CODE_HEADINGS, find_dictionaries, has_names_for, name_items
from .joins import join_through_keys, prefer_own_fields, refuse_unjoined
from .keys import find_subject_key, finest_first, name_primary_keys, stored_subject_key, subject_under
from .late_columns import late_columns
from .layout import LABEL_HEADINGS, TableLayout
from .settings import TimeseriesSettings
from .subject_columns import is_constant_per_subject, subject_headings, subject_instead_of_row_id, subject_parts
from .table import find_in
from .time_columns import find_time_columns

# The usual headings of each role, the likeliest first.
_VARIABLE_HEADINGS = ["variable", "parameter", "feature", "measure", "measurement", "itemid", "item", "sensor"]
_VARIABLE_HEADINGS += ["test", "name"]
_VALUE_HEADINGS = ["value", "valuenum", "result", "reading"]


class LoadedTables(NamedTuple):
    """The tables that have subjects, and what it took to join them."""

    layouts: list[TableLayout]
    key: str | None
    """The subjects' heading, if it was chosen among several keys."""
    item_names: dict[str, str]
    """The variable that each code of a long table stands for."""


def load_tables(
    sources: Sequence[Path],
    settings: TimeseriesSettings,
    say: Callable[[str], None],
    note_finding: Callable[[str], None],
    facts: TimeseriesFacts,
    rules: ReadingRules,
) -> LoadedTables:
    """Load the tables that have subjects, or keys that lead to them, and find their special columns by the headings.

    Args:
        sources: Files and folders. The files that the settings `labels` and `dictionary` name are added.
        settings: The recipe's settings.
        say: Is told of the files that are not used.
        note_finding: Is told of rows that cannot be joined, and of codes without a name.
        facts: Those of the run, and empty for a new one.
        rules: Those by which the run reads.
    """
    if settings.labels:
        if not Path(settings.labels).exists():
            raise DataError(f"labels={settings.labels} does not exist. It names a file; a column is given as label=.")
        sources = [*sources, Path(settings.labels)]
    splits = find_table_files(sources, say, finds_packed=rules["finds_packed_tables"])
    dictionaries = _named_dictionaries(settings, say)
    dictionary_paths = {path.resolve() for group in dictionaries for path in group.partitions}
    groups = group_by_header([path for path in splits if path.resolve() not in dictionary_paths])
    for group in groups:
        group.time, group.clock = find_time_columns(group.path, group.header, settings)

    stored = facts["columns"] if "by_file" in facts else None
    joins = rules["joins_through_keys"]
    if joins:
        name_primary_keys(groups)
    key = _subject_key(groups, settings, stored) if joins else None
    headings = _assign_subjects(groups, key, settings, stored)
    if joins:
        _check_named_keys(groups, settings, is_new_run=stored is None)
        joinable = [group for group in groups if not _is_named_by_files(group, groups, facts)]
        join_through_keys(joinable, settings, note_finding)
        labels = settings.label or facts.get("label") or LABEL_HEADINGS
        prefer_own_fields(groups, [name for name in (*labels, settings.start_column(), settings.event_time) if name])
        if key:
            refuse_unjoined(joinable)

    used = [group for group in groups if group.subject or _has_file_per_subject(group, groups, facts)]
    unused = [group for group in groups if group not in used]
    stored_names = stored.get("item_names", {}) if stored else None
    layouts = []
    for group in used:
        code = group.find(*CODE_HEADINGS) if joins else None
        is_named = code and (dictionaries or stored_names or any(has_names_for(other, code) for other in unused))
        variable, value = _long_columns(group, settings, code if is_named else None)
        file_splits = [splits[path] for path in group.partitions]
        layout = TableLayout(group.table, group.subject, group.time, group.clock, variable, value, file_splits)
        late = late_columns(group) if joins else ()
        layouts.append(layout._replace(joined_through=group.joined_through, late_columns=late))

    item_names = {}
    long_columns = [(layout.table, layout.variable) for layout in layouts if layout.variable]
    if joins and stored_names != {}:  # a run that has learned bare codes keeps to them
        dictionaries = dictionaries or find_dictionaries(unused, long_columns)
        if dictionaries or stored_names or settings.merge_codes:
            item_names = name_items(long_columns, dictionaries, stored_names, settings, note_finding)
    for group in unused:
        if group not in dictionaries and len(groups) > 1 and group.header[:1] != ["predicted_for"]:
            say(_why_passed_over(group, used))

    if not any(layout.time and len(layout.table) for layout in layouts):
        raise _no_series_error(sources[0], groups)
    if stored is None:
        layouts = _without_row_ids(layouts, headings)
    return LoadedTables(layouts, key, item_names)


def _named_dictionaries(settings: TimeseriesSettings, say: Callable[[str], None]) -> list[FileGroup]:
    paths = list(map(Path, settings.dictionary or ()))
    for path in paths:
        if not path.exists():
            raise DataError(f"dictionary={path} does not exist. It names a table of codes and their names.")
    return group_by_header(list(find_table_files(paths, say, finds_packed=True)))


def _subject_key(groups: Sequence[FileGroup], settings: TimeseriesSettings, stored: ColumnRoles | None) -> str | None:
    """Return the subjects' heading, if the setting names none and the tables have keys of several kinds."""
    if settings.subject:
        return None
    if stored:
        return stored_subject_key(groups, stored.get("key"))
    return find_subject_key(groups, settings.label or LABEL_HEADINGS, settings.start_column())


def _assign_subjects(
    groups: Sequence[FileGroup], key: str | None, settings: TimeseriesSettings, stored: ColumnRoles | None
) -> list[str]:
    """Set the `subject` of each table that has one. Return the headings under which it was looked for."""
    headers = [group.header for group in groups]
    if key:
        headings = [key]
    elif settings.subject:
        headings = subject_parts(settings.subject, headers)[:1]
    else:
        headings = subject_headings(headers, stored["subjects"] if stored else None)
    for group in groups:
        group.subject = subject_under(key, group, groups) if key else group.find(*headings)
        is_long = _long_columns(group, settings, None)[0] is not None
        if is_long and column_key(group.subject or "") == "unit" and "unit" in headings:  # it is that of the value
            group.subject = group.find(*(heading for heading in headings if heading != "unit"))
    return headings


def _check_named_keys(groups: Sequence[FileGroup], settings: TimeseriesSettings, *, is_new_run: bool) -> None:
    for name in settings.join if is_new_run else ():
        if sum(bool(group.find(name)) for group in groups) < 2:
            suggestion = did_you_mean(
                name, [heading for group in groups for heading in group.header if heading != name]
            )
            raise SettingError(f"join names {name!r}, which is not a column of two tables.{suggestion}")


def _has_file_per_subject(group: FileGroup, groups: Sequence[FileGroup], facts: TimeseriesFacts) -> bool:
    if not group.time:
        return False
    if "by_file" in facts:
        return facts["by_file"]
    columns = set(map(column_key, group.header))
    return sum(len(other.partitions) for other in groups if set(map(column_key, other.header)) == columns) > 1


def _is_named_by_files(group: FileGroup, groups: Sequence[FileGroup], facts: TimeseriesFacts) -> bool:
    """Return whether each file is a subject, and not one piece of a large table, in which a key would vary."""
    if group.subject or not _has_file_per_subject(group, groups, facts):
        return False
    return all(is_constant_per_subject(group.table, None, name) for name in finest_first(group.header))


def _why_passed_over(group: FileGroup, used: Sequence[FileGroup]) -> str:
    text = f"{group.path} is passed over: it has no column for the subject."
    shared = next((name for name in group.header if any(other.find(name) for other in used)), None)
    if shared:
        text += f" To join it by {shared}, give join={shared!r}; if it names codes, dictionary={str(group.path)!r}."
    return text


def _long_columns(
    group: FileGroup, settings: TimeseriesSettings, code: str | None
) -> tuple[str, str] | tuple[None, None]:
    """Return the columns of the variables and of the values, if the table has both. A dictionary names the `code`."""
    if settings.variable:
        variable = group.find(settings.variable)
    else:
        included = [name for name in group.header if not find_in(settings.exclude, [name])]
        variable = find_in(included, [*_VARIABLE_HEADINGS, code] if code else _VARIABLE_HEADINGS)
    value = group.find(*([settings.value] if settings.value else _VALUE_HEADINGS))
    return (variable, value) if group.time and variable and value else (None, None)


def _without_row_ids(layouts: list[TableLayout], headings: Sequence[str]) -> list[TableLayout]:
    """Return the layouts with the individuals as their subjects, if one table's `id` only numbers its rows."""
    for layout in layouts:
        if layout.time and layout.subject:
            subject = subject_instead_of_row_id(layout.table, layout.subject, headings)
            if subject != layout.subject:
                return [_with_subject(other, subject) for other in layouts]
    return layouts


def _with_subject(layout: TableLayout, subject: str) -> TableLayout:
    heading = layout.table.find([subject])
    return layout._replace(subject=heading) if layout.subject and heading else layout


def _no_series_error(source: Path, groups: Sequence[FileGroup]) -> DataError:
    message = f"{source} holds no rows with a subject and a time. Name those columns, as in subject=animal time=age."
    for group in groups[:3]:
        message += f" {group.path} has: {', '.join(group.header[:12]) or 'none'}."
    return DataError(message)
