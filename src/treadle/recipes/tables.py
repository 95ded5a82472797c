"""Reading tables and other files of labels: headings, spellings, numbers, YAML and MATLAB."""

from treadle._formats.coordinates import Coordinates
from treadle._formats.headings import HEADINGS
from treadle._formats.labels import Spelling, is_missing, is_unknown_identity, label_key, tidy, unify_spellings
from treadle._formats.numbers import NumberFormat
from treadle._formats.tables import Row, column_key, read_text, stream_rows, table_format, table_stem, tables_in
from treadle._formats.unpacking import check_unpacked, read_mat
from treadle._formats.yaml_files import load_yaml
from treadle._recipes.tables.split_columns import SplitColumns
from treadle._recipes.tables.table import Table, tables_among

__all__ = [
    "HEADINGS",
    "Coordinates",
    "NumberFormat",
    "Row",
    "Spelling",
    "SplitColumns",
    "Table",
    "check_unpacked",
    "column_key",
    "is_missing",
    "is_unknown_identity",
    "label_key",
    "load_yaml",
    "read_mat",
    "read_text",
    "stream_rows",
    "table_format",
    "table_stem",
    "tables_among",
    "tables_in",
    "tidy",
    "unify_spellings",
]
