"""Saving a report's charts as image files, with Matplotlib."""

import io
import re
import warnings
from bisect import bisect_right
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle._report.blocks import Block, Page, Series
from treadle._run.files import write_atomically
from treadle._run.outputs import write_output
from treadle._run.staging import StagedOutput
from treadle._run.text import for_matplotlib

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = ("#2f6fde", "#e0701b", "#159570", "#b84bc4", "#d23f57", "#8a7a12", "#1596b8", "#777777")
_FEW_POINTS = 40
_MAX_LINES_IN_LEGEND = 12


def save_charts(page: Page, folder: Path, file_format: str) -> list[Path]:
    """Save each chart of a page in a format such as `png`, and return the files' paths."""
    charts: list[Block] = []
    for section in page["sections"]:
        charts += [block for block in section["blocks"] if block["kind"] == "chart"]
    paths: list[Path] = []
    for index, chart in enumerate(charts):
        stem = re.sub(r"\W+", "-", f"{chart['title']} by {chart['across']}").strip("-")[:80]
        if any(path.stem.casefold() == stem.casefold() for path in paths):
            stem += f"-{index}"
        paths.append(folder / f"{stem}.{file_format}")
    with closing(StagedOutput(folder, f"charts-{file_format}")) as staging:
        staging.require_room([path.name for path in paths])
        staging.begin()
        for chart, path in zip(charts, paths, strict=True):
            write_atomically(staging.files / path.name, _render(chart, file_format, is_log=False))
        staging.publish()
    return paths


def save_chart(chart: Block, path: Path, *, is_log: bool = False) -> None:
    """Save one chart in the format that its suffix names. `is_log` makes the x axis logarithmic."""
    write_output(path, _render(chart, path.suffix[1:].lower(), is_log=is_log))


def _draw_line(axes: "Axes", line: Series) -> None:
    """Draw a line, with the part that a branch has from its parent paler."""
    colour = _COLOURS[line["colour"] % len(_COLOURS)]
    alpha = 0.3 if line.get("faint") else 1
    marker = "." if len(line["x"]) < _FEW_POINTS or line.get("dots") else ""
    linestyle = "" if line.get("dots") else "-"
    plot = partial(axes.plot, color=colour, marker=marker, linestyle=linestyle)
    num_inherited = bisect_right(line["x"], line["fork"]["step"]) if "fork" in line else 0
    if num_inherited:
        plot(line["x"][:num_inherited], line["y"][:num_inherited], alpha=0.35 * alpha, zorder=1.9)
    start = max(num_inherited - 1, 0)
    plot(line["x"][start:], line["y"][start:], alpha=alpha, label=for_matplotlib(line["name"]))
    if "best" in line:
        axes.plot(*line["best"], "o", color=colour, fillstyle="none", markersize=11)


def _render(chart: Block, file_format: str, *, is_log: bool) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.8), dpi=160, layout="constrained")
    axes = figure.add_subplot(xlabel=chart["across"], ylabel=for_matplotlib(chart["title"]))
    if split := chart.get("split"):
        axes.set_title(for_matplotlib(split), loc="right", fontsize=10, color="grey")
    for line in chart["series"]:
        _draw_line(axes, line)
    if fork := chart.get("fork"):
        axes.axvline(fork["step"], color="grey", linestyle="--", linewidth=1)
        label = f"{for_matplotlib(fork['parent'])} "
        axes.text(fork["step"], 1, label, ha="right", va="top", color="grey", transform=axes.get_xaxis_transform())
    if is_log:
        axes.set_xscale("log")
    else:
        axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if 1 < len(chart["series"]) <= _MAX_LINES_IN_LEGEND:
        axes.legend(fontsize=8)
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(buffer, format=file_format)
    return buffer.getvalue()
