"""Reading a user's tables into `Records`: the steps in their order, and what a stored run decides for them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow.compute as pc

from treadle.errors import SettingError
from treadle.recipes.tables import column_key

from .cells import Cells
from .facts import ReadingRules, TimeseriesFacts
from .joined_subjects import join_subject_columns
from .keys import finest_first, names_stay
from .layout import TableLayout, find_label_column, without_label_times
from .loading import load_tables
from .records import Records
from .records_builder import RecordsBuilder
from .settings import TimeseriesSettings
from .subject_columns import MAX_CATEGORIES, find_group_column, is_constant_per_subject
from .table import find_in, names_individual
from .time_columns import review_time_column
from .timeline import Timeline
from .times import Times, read_date_and_clock, read_times
from .variable_keys import VariableKeys, assign_keys

_PHYSIONET_HEADER = ["Time", "Parameter", "Value"]


def read_records(
    sources: Sequence[Path],
    settings: TimeseriesSettings,
    facts: TimeseriesFacts,
    say: Callable[[str], None],
    note_finding: Callable[[str], None],
) -> Records:
    """Return all that the tables say of their subjects.

    Args:
        sources: CSV and Parquet files, and folders of them.
        settings: The recipe's settings.
        facts: Those of the run, by which other data is read as its training data was. Empty for a new run.
        say: Is told how the tables were understood.
        note_finding: Is told what may bear on the score.
    """
    is_new_run = "variables" not in facts
    rules = reading_rules(facts)
    layouts, subject_key, item_names = load_tables(sources, settings, say, note_finding, facts, rules)
    labels = settings.label or facts.get("label") or [find_label_column(layouts)]
    layouts = without_label_times(layouts, labels)
    if joined := join_subject_columns(layouts, settings):
        layouts = without_label_times(joined, labels)  # a table of labels may have a time for each session
    missing = _missing_markers(layouts, settings)
    parsers = [Cells(layout.table, missing, settings.decimal, has_units=settings.units != "text") for layout in layouts]

    if rules["reviews_time_column"]:
        layouts = [
            _with_reviewed_time(layout, cells, settings, facts) for layout, cells in zip(layouts, parsers, strict=True)
        ]
    keys = _variable_keys(layouts, parsers, settings, facts) if rules["separates_similar_names"] else VariableKeys({})
    keys.add_aliases(item_names)
    if is_new_run:
        for layout in layouts:
            say(str(layout))

    all_times = [_read_row_times(layout, cells, settings) for layout, cells in zip(layouts, parsers, strict=True)]
    timeline = Timeline([times for times in all_times if times], settings, facts.get("times"))
    group = settings.group_column() or facts.get("group")
    if is_new_run and not group and settings.group == "auto":
        group = _find_group(layouts, labels, settings)

    builder = RecordsBuilder(settings, facts, rules, labels, group, timeline, keys, note_finding)
    for layout, cells, times in zip(layouts, parsers, all_times, strict=True):
        builder.add_table(layout, cells, times)
    records = builder.build(layouts)
    if subject_key:
        records.columns["key"] = subject_key
    if item_names:
        records.columns["item_names"] = item_names
    return records


def reading_rules(facts: TimeseriesFacts) -> ReadingRules:
    """Return the rules that the run has stored, or those for a new run."""
    if "variables" in facts:
        return facts["rules"]
    return {
        "finds_packed_tables": True,
        "reviews_time_column": True,
        "separates_similar_names": True,
        "refuses_parallel_series": True,
        "joins_through_keys": True,
    }


def _find_group(layouts: Sequence[TableLayout], labels: Sequence[str], settings: TimeseriesSettings) -> str | None:
    """Return the column whose subjects stay in one split. With `subject=id+session`, that is `id`."""
    taken = [*labels, *settings.exclude, *settings.named_inputs(), *settings.categorical]
    group = find_group_column([(layout.table, layout.subject) for layout in layouts], taken)
    owner = next((layout.subject_parts[0] for layout in layouts if layout.subject_parts), None)
    if owner and not names_individual(group or "") and not find_in(settings.exclude, [owner]):
        return owner
    return group or _joining_group(layouts, taken)


def _joining_group(layouts: Sequence[TableLayout], taken: Sequence[str]) -> str | None:
    """Return the key through which subjects share a row. Under a heading that is not known, it may be the patient."""
    candidates = {}
    for layout in layouts:
        key = layout.joined_through
        if not key or find_in(taken, [key]) or len(pc.unique(layout.table.column(key))) <= MAX_CATEGORIES:
            continue
        if is_constant_per_subject(layout.table, layout.subject, key):
            candidates[column_key(key)] = key
    keys = [key for key in candidates.values() if not names_stay(key)] or finest_first([*candidates.values()])[-1:]
    if len(keys) > 1:
        raise SettingError(
            f"Subjects share rows by {keys[0]} and by {keys[1]}. Say which of them must stay in one split, such as the "
            f"patient, as group={keys[0]!r}."
        )
    return next(iter(keys), None)


def _missing_markers(layouts: Sequence[TableLayout], settings: TimeseriesSettings) -> Sequence[str]:
    if settings.missing is not None:
        return settings.missing
    is_physionet = any(layout.table.header == _PHYSIONET_HEADER and not layout.subject for layout in layouts)
    return ["-1"] if is_physionet else []


def _with_reviewed_time(
    layout: TableLayout, cells: Cells, settings: TimeseriesSettings, facts: TimeseriesFacts
) -> TableLayout:
    if not layout.time or layout.clock or layout.table.find(settings.time or ()):
        return layout
    stored = facts["columns"]["times"] if "variables" in facts else []
    time, clock = review_time_column(layout.time, cells, layout.subject, settings, stored)
    return layout._replace(time=time, clock=clock)


def _variable_keys(
    layouts: Sequence[TableLayout], parsers: Sequence[Cells], settings: TimeseriesSettings, facts: TimeseriesFacts
) -> VariableKeys:
    headers = []
    long_names = []
    for layout, cells in zip(layouts, parsers, strict=True):
        special = (layout.subject, layout.time, layout.clock)
        headers.append([name for name in layout.table.header if name not in special])
        if layout.variable:
            long_names += cells.distinct_texts(layout.variable)
    stored = {key: encoding["name"] for key, encoding in facts.get("variables", {}).items()}
    return assign_keys(headers, long_names, stored, settings.spelling)


def _read_row_times(layout: TableLayout, cells: Cells, settings: TimeseriesSettings) -> Times | None:
    if not layout.time:
        return None
    if layout.clock:
        return read_date_and_clock(cells, layout.time, layout.clock, settings)
    return read_times(cells, layout.time, settings)
