"""`treadle report` and `treadle runs`. They need no torch."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from treadle._logging.terminal import Terminal, text_table
from treadle._report import figures, several, single
from treadle._report.blocks import shown
from treadle._report.curves import StepCurves
from treadle._report.folder import RunFolder, named, runs_under
from treadle._report.page import NAME, write_page
from treadle._run.confinement import require_plain
from treadle._run.files import to_json
from treadle._run.names import is_foreign_page, is_run
from treadle._run.outputs import require_replaceable
from treadle._run.staging import Staging
from treadle._run.text import csv_lines, printable
from treadle.errors import SettingError

_SETTINGS_IN_A_TABLE = 6


def report(folders: Sequence[Path], out: Path | None, curves: Path | None, kind: str) -> None:
    runs = _found(folders)
    own = runs[0].path / NAME if len(runs) == 1 else folders[0] / NAME if len(folders) == 1 else Path(NAME)
    require_plain([] if out else [own])
    out = out or own
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise SettingError(f"--out {out} must be a .html file.")
    is_folders_page = out == own and (is_run(out.parent) or (out.parent / "sweep.json").exists())
    if is_foreign_page(out):
        raise SettingError(f"This would overwrite {out}, which is no report of Treadle's. Name another --out.")
    if not is_folders_page:
        require_replaceable(out)
    page = several.page_of(runs) if runs[1:] else single.page_of(runs[0], StepCurves(runs[0].path).read())
    for fault in (fault for run in runs for fault in run.faults.values()):
        _complain(f"Left out: {fault}")
    charts = figures.save_charts(page, curves, kind) if curves else []  # first, since they may be refused
    if not is_folders_page:
        with closing(Staging(out.parent, out.name)) as staging:
            staging.begin()
            write_page(staging.files / out.name, page)
            staging.publish()
    elif runs[1:] or runs[0].status != "running":  # a live run writes its own
        write_page(out, page, follows=len(runs) == 1)
    Terminal().line(f"The report of {f'{len(runs)} runs' if runs[1:] else runs[0].name} is {out}")
    if curves:
        Terminal().line(f"{len(charts)} chart(s) are in {curves}")


def list_runs(folders: Sequence[Path], form: str) -> None:
    runs = _found(folders)
    if form == "table":
        Terminal().line(runs_table(runs, several.differing(runs)[:_SETTINGS_IN_A_TABLE]))
        return
    records = [several.record_of(run) for run in runs]
    keys = sorted(dict.fromkeys(key for own in records for key in own), key=lambda key: key.startswith("settings/"))
    rows = (map(_cell, row) for row in [keys, *(map(own.get, keys) for own in records)])
    Terminal().line(csv_lines(rows).decode().removesuffix("\n") if form == "csv" else to_json(records, indent=2))


def runs_table(runs: Sequence[RunFolder], keys: Sequence[str], *, with_final: bool = True) -> str:
    header, rows = several.overview(runs, with_final=with_final)
    for row, run in zip(rows, runs, strict=True):
        row[1:1] = [text if len(text := shown(run.settings.get(key, ""))) <= 24 else f"…{text[-23:]}" for key in keys]
    return text_table([header[0], *keys, *header[1:]], rows, width=10_000)


def _found(folders: Sequence[Path]) -> list[RunFolder]:
    return named(runs_under(folders, _complain), _complain)


def _cell(value: Any) -> Any:
    return to_json(value) if isinstance(value, (list, dict)) else printable(value) if isinstance(value, str) else value


def _complain(text: str) -> None:
    print(printable(text), file=sys.stderr)
