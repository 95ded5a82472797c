"""The "Folds" section of a cross-validation's report: a row for each fold's run, and their curves in one chart."""

from contextlib import suppress

from treadle._report import compare_runs
from treadle._report.blocks import Block, Section, section, table
from treadle._report.folder import RunFolder
from treadle._run.folds import fold_folders, num_folds_of
from treadle.errors import RunError

_NOTE = "Each fold's folder has a report of its own. The baselines under Scores are means over the folds."


def fold_section(run: RunFolder) -> Section:
    """Return the section, which is empty for any other run."""
    folds = []
    for path in fold_folders(run.path, num_folds_of(run.metadata)):
        with suppress(RunError):  # it has not begun
            if not path.is_symlink():
                folds.append(RunFolder(path))
    blocks: list[Block | None] = []
    if folds:
        blocks.append(table("", *compare_runs.overview(folds), wide=True, keyed=True))
        for compared in compare_runs.page_of(folds)["sections"]:
            if compared["title"] == "Curves":
                blocks += compared["blocks"]
    return section("Folds", blocks, _NOTE)
