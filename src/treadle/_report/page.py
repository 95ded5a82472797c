"""Writing a report as one HTML file, which holds its data, its style and its script, and loads nothing else."""

import html
import time
from functools import cache
from importlib.resources import files
from pathlib import Path

from treadle._report.blocks import Page
from treadle._run import names
from treadle._run.files import to_json, write_atomically
from treadle.errors import RunError

REPORT_FILE = names.REPORT

_SCRIPTS = ("elements.js", "charts.js", "blocks.js", "page.js")  # they are joined, and share one scope
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'; frame-src 'self' file:"
)


def write_page(path: Path, page: Page, *, follows: bool = False, pause: float = 0) -> None:
    """Write a page. Raise `RunError` if a file that is no report is at `path`.

    Args:
        follows: whether the open page looks for newer versions of itself.
        pause: the most seconds that have passed between two versions. From this the page tells when one is overdue.
    """
    if names.is_foreign_page(path):
        raise RunError(f"{path} is no report of Treadle's, so it stays as it is. Move it away to get one.")
    sections = [section for section in page["sections"] if section["blocks"]]
    data = {**page, "sections": sections, "written": time.time(), "follows": follows, "pause": pause}
    data_json = to_json(data).replace("<", "\\u003c")  # so that no text can close the script's tag
    script = "".join(_asset(name) for name in _SCRIPTS)
    text = f"""
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<link rel="icon" href="data:,">
<title>{html.escape(page["title"])}</title>
<style>{_asset("page.css")}</style>
<main><noscript>This report is drawn by a script within it. Allow that, or open the file in a browser.</noscript></main>
<script type="application/json" id="data">{data_json}</script>
<script>{script}</script>
</html>
"""
    write_atomically(path, names.REPORT_START + text.encode(errors="replace"))


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")
