"""The parts of a report's page, as JSON data. The JavaScript beside this file draws them, and text stays text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from treadle._logging.parent_run import Parent
from treadle._report.curves import Points
from treadle._run.text import format_number, printable

Block = dict[str, Any]
"""One card of a page. Its `kind` names the function that draws it: see `BLOCK_BUILDERS` in `page.js`."""

_MAX_TEXT_CHARACTERS = 300


class Fork(TypedDict):
    """Where a branch's line stops being its parent's."""

    step: int
    parent: str


class Series(TypedDict):
    """One line of a chart."""

    name: str
    x: list[float]
    y: list[float]
    colour: int
    """An index into the page's colours."""
    best: NotRequired[list[float]]
    """The point to circle."""
    faint: NotRequired[bool]
    trend: NotRequired[bool]
    """Whether it is a smoothed copy of another line."""
    dots: NotRequired[bool]
    """Whether its points are events, with no line between them."""
    fork: NotRequired[Fork]


class Tile(TypedDict):
    """A headline number at the top of a page."""

    label: str
    value: str
    note: str


class Section(TypedDict):
    title: str
    note: str
    blocks: list[Block]


class Page(TypedDict):
    title: str
    status: str
    reason: str
    """Why the run ended."""
    facts: list[str]
    """The parts of the line under the title."""
    tiles: list[Tile]
    sections: list[Section]


def section(title: str, blocks: Iterable[Block | None], note: str = "") -> Section:
    """Return a section of those blocks that are not None."""
    return {"title": title, "note": note, "blocks": [block for block in blocks if block]}


def tile(label: str, value: str, note: str = "") -> Tile:
    return {"label": display_text(label), "value": value, "note": note}


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]], **style: bool) -> Block | None:
    """Return a table, or None if there are no rows.

    Args:
        header: if it is empty, each row is a name and a value.
        rows: a cell is a value to show as text, or a tuple of a text and the length of a bar from 0 to 1.
        style: `numeric` aligns to the right, `wide` takes the page's width, `short` limits the height, `sortable`
            sorts at a click, `keyed` gives each row its run's colour, and `columns` sets names and values in columns.
    """
    if not rows:
        return None
    cells = []
    for row in rows:
        cells.append([cell if isinstance(cell, tuple) else display_text(cell) for cell in row])
    return {"kind": "table", "title": title, "header": [display_text(name) for name in header], "rows": cells, **style}


def series(name: str, points: Points, colour: int, parent: Parent | None = None) -> Series:
    """Return a line of a chart. Its values are rounded, to keep the page small. With a `parent`, its x are steps."""
    line: Series = {
        "name": display_text(name),
        "x": [x for x, _ in points],
        "y": [float(f"{y:.6g}") for _, y in points],
        "colour": colour,
    }
    if parent:
        line["fork"] = _fork_from(parent)
    return line


def chart(
    title: str, x_label: str, lines: Iterable[Series], parent: Parent | None = None, *, splits: Sequence[str] = ()
) -> Block | None:
    """Return a line chart, or None if no line has a point.

    Args:
        parent: if the chart is of one branch, this labels the fork.
        splits: those that its values were measured on, to be named beside its title.
    """
    lines = [line for line in lines if line["x"]]
    if not lines:
        return None
    block: Block = {"kind": "chart", "title": display_text(title), "across": x_label, "series": lines}
    if splits:
        block["split"] = display_text(", ".join(splits))
    if parent:
        block["fork"] = _fork_from(parent)
    return block


def _fork_from(parent: Parent) -> Fork:
    return {"step": parent.step, "parent": display_text(parent.name)}


def display_text(value: object) -> str:
    """Return any JSON value as printable text, with the middle of a long one left out."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, (list, dict)) else str(value)
    if len(text) > _MAX_TEXT_CHARACTERS:
        half = _MAX_TEXT_CHARACTERS // 2
        text = f"{text[:half]} … {text[-half:]}"
    return printable(text)


def format_score(value: object) -> str:
    """Return a number as text, and a dash for anything else."""
    return format_number(value) if isinstance(value, (int, float)) else "-"


def format_interval(scores: Mapping[str, object], metric: str) -> str:
    """Return a metric's confidence interval, as in `0.9100 to 0.9500`, or nothing if it has none."""
    if f"{metric}_low" not in scores:
        return ""
    return f"{format_score(scores[f'{metric}_low'])} to {format_score(scores.get(f'{metric}_high'))}"
