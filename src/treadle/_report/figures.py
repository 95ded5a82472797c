"""A page's charts as image files."""

import io
import re
import warnings
from contextlib import closing
from pathlib import Path

from treadle._report.blocks import Block
from treadle._run.files import write_file
from treadle._run.outputs import write_output
from treadle._run.staging import Staging
from treadle._run.text import for_matplotlib

_COLOURS = ("#2f6fde", "#e0701b", "#159570", "#b84bc4", "#d23f57", "#8a7a12", "#1596b8", "#777777")


def save_charts(page: Block, folder: Path, kind: str) -> list[Path]:
    paths: list[Path] = []
    charts = [block for section in page["sections"] for block in section["blocks"] if block["kind"] == "chart"]
    for chart in charts:
        stem = re.sub(r"\W+", "-", f"{chart['title']} by {chart['across']}").strip("-")[:80]
        is_taken = any(path.stem.casefold() == stem.casefold() for path in paths)
        paths.append(folder / f"{stem}{f'-{len(paths)}' * is_taken}.{kind}")
    with closing(Staging(folder, f"charts-{kind}")) as staging:
        staging.require_room([path.name for path in paths])
        staging.begin()
        for chart, path in zip(charts, paths, strict=True):
            write_file(staging.files / path.name, _drawn(chart, kind, is_log=False))
        staging.publish()
    return paths


def save_chart(chart: Block, path: Path, *, is_log: bool = False) -> None:
    write_output(path, _drawn(chart, path.suffix[1:].lower(), is_log=is_log))


def _drawn(chart: Block, kind: str, *, is_log: bool) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.8), dpi=160, layout="constrained")
    axes = figure.add_subplot(xlabel=chart["across"], ylabel=for_matplotlib(chart["title"]))
    for line in chart["series"]:
        look: Block = {"color": _COLOURS[line["colour"] % len(_COLOURS)], "marker": "." if len(line["x"]) < 40 else ""}
        axes.plot(
            line["x"], line["y"], alpha=0.3 if line.get("faint") else 1, label=for_matplotlib(line["name"]), **look
        )
        if "best" in line:
            axes.plot(*line["best"], "o", color=look["color"], fillstyle="none", markersize=11)
    if is_log:
        axes.set_xscale("log")
    else:
        axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if 1 < len(chart["series"]) <= 12:
        axes.legend(fontsize=8)
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(out := io.BytesIO(), format=kind)
    return out.getvalue()
