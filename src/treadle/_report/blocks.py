"""The parts of a page, as data. `page.js` draws them, and all text in them stays text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle._report.curves import Envelope, Points
from treadle._report.folder import Row, RunFolder
from treadle._run.text import number, printable

Block = dict[str, Any]

_LONGEST, _MOST_CHARTS = 300, 16


def section(title: str, blocks: Iterable[Block | None], note: str = "") -> Block:
    return {"title": title, "note": note, "blocks": [block for block in blocks if block]}


def tile(label: str, value: str, note: str = "") -> Block:
    return {"label": shown(label), "value": value, "note": note}


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]], **look: Any) -> Block | None:
    """A cell is text, or text with the length of a bar, from 0 to 1."""
    cells = [[cell if isinstance(cell, tuple) else shown(cell) for cell in row] for row in rows]
    return (
        {"kind": "table", "title": title, "header": list(map(shown, header)), "rows": cells, **look} if rows else None
    )


def series(name: str, points: Points, colour: int, **look: Any) -> Block:
    x, y = zip(*points, strict=True) if points else ((), ())
    return {"name": shown(name), "x": x, "y": [float(f"{value:.6g}") for value in y], "colour": colour, **look}


def chart(title: str, across: str, lines: Iterable[Block]) -> Block | None:
    drawn = [line for line in lines if line["x"]]
    return {"kind": "chart", "title": shown(title), "across": across, "series": drawn} if drawn else None


def shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, (list, dict)) else str(value)
    return printable(text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}")


def score(value: Any) -> str:
    return number(value) if isinstance(value, (int, float)) else "-"


def interval(scores: Mapping[str, Any], name: str) -> str:
    return f"{score(scores[f'{name}_low'])} to {score(scores.get(f'{name}_high'))}" if f"{name}_low" in scores else ""


def sets_of(run: RunFolder) -> list[str]:
    names = run.record["settings"].get("validation sets", [])
    return ["train", *names, *(f"{name}_ema" for name in names)]


def charted(runs: Sequence[RunFolder]) -> list[str]:
    """The scores worth a chart, without their sets: the monitored ones, and what moves and is not of one class."""
    found = dict.fromkeys(name.partition("/")[2] for run in runs for name in run.best)
    for run in runs:
        sets = sets_of(run)
        for key in dict.fromkeys(key for row in [*run.history[:20], *run.history[-20:]] for key in row):
            first, _, rest = key.partition("/")
            name = rest if first in sets else key
            is_overall = name.count("/") <= (first not in sets or name.startswith("loss/"))
            is_flat = (
                is_overall
                and len(values := [row[key] for row in run.history if key in row]) > 1
                and len(set(values)) == 1
            )
            if is_overall and not is_flat and name not in ("epoch", "step", "lr", "samples", "queries"):
                found[name] = None
    return list(found)[:_MOST_CHARTS]


def counted_in(runs: Sequence[RunFolder]) -> str:
    """Epochs, where each row is one."""
    is_epochs = all(len({row["epoch"] for row in run.history}) == len(run.history) for run in runs)
    return "epoch" if is_epochs else "step"


def history_points(history: Sequence[Row], key: str, across: str, most: int = 500) -> Points:
    envelope = Envelope(most=most)
    for row in history:
        if key in row:
            envelope.add(int(row[across]), {key: row[key]})
    return envelope.extremes(key)
