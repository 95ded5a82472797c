"""Helpers for what a recipe prints, and for the files of its `PredictionWriter`."""

from treadle._logging.terminal import score_table
from treadle._recipes.core.destinations import check_picture_path, file_or_folder, folder_only
from treadle._recipes.core.wording import brief_list
from treadle._recipes.core.writer import files_of, sheet_name
from treadle._recipes.image.recipe import joints_table
from treadle._recipes.image.samples import ReportFiles, Say
from treadle._run.files import atomic_write, to_json, write_atomically
from treadle._run.outputs import PREDICTIONS_MARKER, unedited_outputs
from treadle._run.text import csv_lines, for_matplotlib

__all__ = [
    "PREDICTIONS_MARKER",
    "ReportFiles",
    "Say",
    "atomic_write",
    "brief_list",
    "check_picture_path",
    "csv_lines",
    "file_or_folder",
    "files_of",
    "folder_only",
    "for_matplotlib",
    "joints_table",
    "score_table",
    "sheet_name",
    "to_json",
    "unedited_outputs",
    "write_atomically",
]
