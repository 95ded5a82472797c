"""Helpers for a recipe that reads text files: tables, headings, labels, numbers and YAML."""

from treadle._formats.headings import GROUP_HEADINGS, INDIVIDUAL_HEADINGS, names_individual
from treadle._formats.labels import (
    Spelling,
    describe_merges,
    is_missing,
    is_unknown_identity,
    label_key,
    tidy,
    unify_spellings,
)
from treadle._formats.numbers import (
    MINUS_SIGN,
    NUMBER_PATTERNS,
    SPACES,
    THOUSANDS_SEPARATORS,
    DecimalMark,
    choose_decimal_mark,
)
from treadle._formats.tables import (
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Row,
    column_key,
    find_columns,
    has_table_suffix,
    read_rows,
    read_text,
    refuse_cut_table,
    refuse_long_rows,
    stream_rows,
    table_stem,
    text_encoding,
)
from treadle._formats.yaml_files import load_yaml

__all__ = [
    "GROUP_HEADINGS",
    "INDIVIDUAL_HEADINGS",
    "MINUS_SIGN",
    "NUMBER_PATTERNS",
    "SPACES",
    "TEXT_SUFFIXES",
    "THOUSANDS_SEPARATORS",
    "WORKBOOK_SUFFIXES",
    "DecimalMark",
    "Row",
    "Spelling",
    "choose_decimal_mark",
    "column_key",
    "describe_merges",
    "find_columns",
    "has_table_suffix",
    "is_missing",
    "is_unknown_identity",
    "label_key",
    "load_yaml",
    "names_individual",
    "read_rows",
    "read_text",
    "refuse_cut_table",
    "refuse_long_rows",
    "stream_rows",
    "table_stem",
    "text_encoding",
    "tidy",
    "unify_spellings",
]
