"""Which column names the subject, and which the group of subjects that must stay in one split."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from treadle.recipes.tables import HEADINGS, column_key

from .table import Table, find_in, names_individual

ID_HEADINGS = ["subject", "subjectid", "recordid", "stayid", "icustayid", "patient", "patientid", "participant"]
ID_HEADINGS += ["participantid", "userid", "customerid", "seriesid", "unitid", "id"]
"""Headings of a series' id, the likeliest first. Such a column is never a variable."""
SUBJECT_HEADINGS = [*ID_HEADINGS, "series", "unit", "case"]

MAX_CATEGORIES = 5
"""A `group` or `site` with so few values holds a study's arms or the like. It stays a variable."""


def subject_headings(headers: Sequence[Sequence[str]], stored: Sequence[str] | None) -> list[str]:
    """Return the headings under which to look for each table's subject, the likeliest first.

    `stored` are those of the run's training data, or `None` for a new run.
    """
    if stored is not None:
        # Other data may number its rows in a column `id`, so that one never comes first.
        usual = [*(name for name in stored if column_key(name) != "id"), *SUBJECT_HEADINGS]
        return _shared_headings(headers, usual) or usual
    with_individuals = [*SUBJECT_HEADINGS, *HEADINGS["individual"]]
    if shared := _shared_headings(headers, with_individuals):
        return shared
    if any(find_in(header, SUBJECT_HEADINGS) for header in headers):
        return _shared_headings(headers, SUBJECT_HEADINGS) or SUBJECT_HEADINGS
    return with_individuals


def subject_parts(subject: str, headers: Sequence[Sequence[str]]) -> list[str]:
    """Return the columns that the setting `subject` names. `patient+session` names two, unless it is a heading."""
    if any(find_in(header, [subject]) for header in headers):
        return [subject]
    return [part.strip() for part in subject.split("+")]


def subject_instead_of_row_id(table: Table, subject: str, headings: Sequence[str]) -> str:
    """Return the column of individuals if `subject` is an `id` that only numbers the rows, and else `subject`."""
    individual = table.find([name for name in headings if names_individual(name)])
    if individual and column_key(subject) == "id":
        is_row_id = count_pairs(_file_column(table), table.column(subject)) == len(table)
        if is_row_id and len(pc.unique(table.column(individual))) < len(table):
            return individual
    return subject


def find_group_column(tables: Sequence[tuple[Table, str | None]], taken: Sequence[str]) -> str | None:
    """Return the column that tells whose stays or sessions the subjects are, or from which site or recording.

    Args:
        tables: Each table with its subject column, or `None` if each file is a subject.
        taken: Columns that have another use.
    """
    subjects = [subject for _, subject in tables if subject]
    taken_keys = {column_key(name) for name in (*taken, *subjects)}
    headings = list(HEADINGS["individual"])
    if not any(map(names_individual, subjects)):
        headings += [heading for heading in HEADINGS["group"] if not names_individual(heading)]

    single_individual = None
    for heading in headings:
        for table, subject in tables:
            name = None if heading in taken_keys else table.find([heading])
            if not name or not is_constant_per_subject(table, subject, name):
                continue
            num_values = len(set(pc.unique(table.column(name)).to_pylist()) - {""})
            if num_values > (1 if names_individual(name) else MAX_CATEGORIES):
                return name
            if names_individual(name):
                single_individual = single_individual or name
    return single_individual


def is_constant_per_subject(table: Table, subject: str | None, name: str) -> bool:
    """Return whether no subject has two values in the column `name`. Empty cells do not count."""
    is_filled = pc.not_equal(table.column(name), "")
    subjects = (table.column(subject) if subject else _file_column(table)).filter(is_filled)
    return count_pairs(subjects, table.column(name).filter(is_filled)) == len(pc.unique(subjects))


def _shared_headings(headers: Sequence[Sequence[str]], headings: Sequence[str]) -> list[str]:
    """Return those of the headings that join all the tables which have any of them."""
    keyed = [header for header in headers if find_in(header, headings)]
    return [heading for heading in headings if all(find_in(header, [heading]) for header in keyed)]


def _file_column(table: Table) -> pa.ChunkedArray:
    return pa.chunked_array([table.file_indices()]).cast(pa.string())


def count_pairs(first: pa.ChunkedArray, second: pa.ChunkedArray) -> int:
    """Return how many distinct pairs of texts the rows have."""
    return len(pc.unique(pc.binary_join_element_wise(first, second, " ")))
