"""`treadle report` and `treadle runs`: the HTML report of one or several runs, and a list of runs. No torch needed."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from treadle._logging.terminal import Terminal, text_table
from treadle._report import chart_images, compare_runs, run_page
from treadle._report.blocks import Page, display_text
from treadle._report.curves import StepCurves
from treadle._report.folder import RunFolder, open_runs, runs_under
from treadle._report.page import write_page
from treadle._run import names
from treadle._run.confinement import require_no_links
from treadle._run.files import to_json
from treadle._run.outputs import require_replaceable
from treadle._run.staging import StagedOutput
from treadle._run.text import csv_lines, printable
from treadle._urls import url_of
from treadle.errors import SettingError

ListFormat = Literal["table", "csv", "json"]

_MAX_SETTINGS_IN_TABLE = 6
_MAX_CELL_CHARACTERS = 24
_UNLIMITED_WIDTH = 10_000


def report(folders: Sequence[Path], out: Path | None, charts_folder: Path | None, chart_format: str) -> None:
    """Write the report of the runs in these folders.

    Args:
        folders: runs, or folders that hold runs.
        out: the HTML file, or None for a `report.html`.
        charts_folder: where to also save each chart as a file, if anywhere.
        chart_format: the suffix of those files, such as `png`.
    """
    runs = _find_runs(folders)
    is_comparison = len(runs) > 1
    default_path = _default_report_path(folders, runs)
    if out is None:
        require_no_links([default_path])
        out = default_path
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise SettingError(f"--out {out} must be a .html file.")
    # The page of a run or a sweep is always written anew. Any other is an output, which the user may have edited.
    belongs_to_folder = out == default_path and (names.is_run(out.parent) or (out.parent / names.SWEEP).exists())
    if names.is_foreign_page(out):
        raise SettingError(f"This would overwrite {out}, which is no report of Treadle's. Name another --out.")
    if not belongs_to_folder:
        require_replaceable(out)

    page = compare_runs.page_of(runs) if is_comparison else run_page.page_of(runs[0], StepCurves(runs[0].path).read())
    for run in runs:
        for fault in run.damaged_files.values():
            _print_warning(f"Left out: {fault}")
    # The charts come first, since they may be refused.
    charts = chart_images.save_charts(page, charts_folder, chart_format) if charts_folder else []
    if not belongs_to_folder:
        _write_as_output(page, out)
    elif is_comparison or runs[0].status != "running":  # a live run writes its own
        write_page(out, page, follows=not is_comparison)
    subject = f"{len(runs)} runs" if is_comparison else runs[0].name
    Terminal().line(f"The report of {subject} is {out}")
    if charts_folder:
        Terminal().line(f"{len(charts)} chart(s) are in {charts_folder}")


def list_runs(folders: Sequence[Path], list_format: ListFormat) -> None:
    """Print a row for each run in these folders."""
    runs = _find_runs(folders)
    if list_format == "table":
        text = runs_table(runs, compare_runs.differing_settings(runs)[:_MAX_SETTINGS_IN_TABLE])
    elif list_format == "csv":
        text = _runs_csv(runs)
    else:
        text = to_json([compare_runs.run_list_entry(run) for run in runs], indent=2)
    Terminal().line(text)


def runs_table(runs: Sequence[RunFolder], keys: Sequence[str], *, with_final: bool = True) -> str:
    """Return a text table of the runs, with a column for each setting in `keys` after their names."""
    header, rows = compare_runs.overview(runs, with_final=with_final)
    for row, run in zip(rows, runs, strict=True):
        row[1:1] = [_shortened(display_text(run.settings.get(key, ""))) for key in keys]
    return text_table([header[0], *keys, *header[1:]], rows, width=_UNLIMITED_WIDTH)


def _find_runs(folders: Sequence[Path]) -> list[RunFolder]:
    return open_runs(runs_under(folders, _print_warning), _print_warning)


def _default_report_path(folders: Sequence[Path], runs: Sequence[RunFolder]) -> Path:
    if any(map(url_of, folders)):
        return Path(names.REPORT)
    if len(runs) == 1:
        return runs[0].path / names.REPORT
    if len(folders) == 1:
        return folders[0] / names.REPORT
    return Path(names.REPORT)


def _write_as_output(page: Page, out: Path) -> None:
    with closing(StagedOutput(out.parent, out.name)) as staging:
        staging.begin()
        write_page(staging.files / out.name, page)
        staging.publish()


def _runs_csv(runs: Sequence[RunFolder]) -> str:
    records = [compare_runs.run_list_entry(run) for run in runs]
    all_keys = dict.fromkeys(key for record in records for key in record)
    keys = sorted(all_keys, key=lambda key: key.startswith("settings/"))  # the settings go last
    rows = [[_csv_cell(key) for key in keys]]
    for record in records:
        rows.append([_csv_cell(record.get(key)) for key in keys])
    return csv_lines(rows).decode().removesuffix("\n")


def _csv_cell(value: object) -> object:
    if isinstance(value, (list, dict)):
        return to_json(value)
    return printable(value) if isinstance(value, str) else value


def _shortened(text: str) -> str:
    """Return the end of a long text, which in a path is the telling part."""
    if len(text) <= _MAX_CELL_CHARACTERS:
        return text
    return f"…{text[1 - _MAX_CELL_CHARACTERS :]}"


def _print_warning(text: str) -> None:
    print(printable(text), file=sys.stderr)
