"""Formatting what a recipe prints and writes."""

from treadle._logging.terminal import score_table
from treadle._recipes.core.previews import evenly_spaced_indices
from treadle._recipes.core.wording import brief_list
from treadle._run.files import to_json
from treadle._run.text import csv_lines

__all__ = ["brief_list", "csv_lines", "evenly_spaced_indices", "score_table", "to_json"]
