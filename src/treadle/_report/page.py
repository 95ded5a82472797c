"""One HTML file that holds its data, its style and its script, and asks for nothing else."""

import html
import time
from functools import cache
from importlib.resources import files
from pathlib import Path

from treadle._report import single
from treadle._report.blocks import Block
from treadle._report.curves import StepCurves
from treadle._report.folder import RunFolder
from treadle._run import names
from treadle._run.files import to_json, write_file
from treadle.errors import RunError

NAME = names.REPORT

_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'; frame-src 'self' file:"
)


def write_page(path: Path, page: Block, *, follows: bool = False, pause: float = 0) -> None:
    """One that `follows` looks for newer versions of itself. `pause` is the longest that it has gone unwritten."""
    if names.is_foreign_page(path):
        raise RunError(f"{path} is no report of Treadle's, so it stays as it is. Move it away to get one.")
    page = page | {"sections": [own for own in page["sections"] if own["blocks"]]}
    data = to_json(page | {"written": time.time(), "follows": follows, "pause": pause}).replace("<", "\\u003c")
    text = f"""
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<link rel="icon" href="data:,">
<title>{html.escape(page["title"])}</title>
<style>{_asset("page.css")}</style>
<main><noscript>This report is drawn by a script within it. Allow that, or open the file in a browser.</noscript></main>
<script type="application/json" id="data">{data}</script>
<script>{_asset("charts.js")}{_asset("page.js")}</script>
</html>
"""
    write_file(path, names.REPORT_START + text.encode(errors="replace"))


def write_report(folder: Path, steps: StepCurves, pause: float) -> None:
    page = single.page_of(RunFolder(folder), steps.read())
    write_page(folder / NAME, page, follows=True, pause=pause)


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
