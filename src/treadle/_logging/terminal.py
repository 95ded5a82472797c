"""What a person sees: a progress bar on a terminal, and plain lines in a file, a notebook or a thread."""

import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TextIO, cast

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from treadle._output import guarded
from treadle._run.text import number, printable

_PLAIN_INTERVAL = 30.0
_MAX_CLASSES = 50


class Terminal:
    """A full disk, a closed pipe, a paused reader or a narrow encoding loses output here, and never stops a run."""

    def __init__(self) -> None:
        self._live: Live | None = None
        self._last_line = time.monotonic()
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._console: Console | None = None
        self._screen = guarded(sys.stdout)
        with suppress(OSError, ValueError):  # it is closed
            if in_main_thread and self._screen.isatty():
                console = Console(file=cast(TextIO, self._screen), force_jupyter=False)
                self._console = None if console.is_dumb_terminal else console

    def line(self, text: str, style: str = "") -> None:
        self._last_line = time.monotonic()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        with suppress(OSError, ValueError):
            if self._console:
                self._console.print(Text(text, style), soft_wrap=True)
            else:
                print(text, file=guarded(sys.stdout), flush=True)

    def progress(self, title: str, share: float | None, fields: Sequence[str]) -> None:
        if not self._console:
            if time.monotonic() - self._last_line >= _PLAIN_INTERVAL:
                self.line("  ".join([title, *fields]))
            return
        if self._screen.is_behind:  # as after Ctrl-S: the lines are kept for later, and the bar is not
            return
        width = max(10, min(40, self._console.width - len(title) - 8))
        done = round(width * (share or 0))
        bar = Text.assemble((title, "bold"), " ")
        if share is not None:
            full, empty = ("━", "─") if self._console.encoding.startswith("utf") else ("#", ".")
            bar += Text.assemble((full * done, "cyan"), (empty * (width - done), "dim"), f" {share:.0%}")
        with suppress(OSError, ValueError):
            if not self._live:  # refreshed from the loop: a thread of its own would be forked into the workers
                self._live = Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
                self._console.show_cursor()  # `kill -9` would leave it hidden
            self._live.update(bar + "\n" + "  ".join(fields), refresh=True)

    def close(self) -> None:
        if self._live:
            with suppress(OSError, ValueError):
                self._live.stop()
            self._live = None


def class_columns(scores: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Scores such as `f1/daisy`, by their metric and then by their class."""
    columns: dict[str, dict[str, Any]] = {}
    for key, value in scores.items():
        metric, _, name = key.partition("/")
        if name and metric in scores and metric != "loss":
            columns.setdefault(metric, {})[name] = value
    return columns


def class_table(scores: Mapping[str, float], title: str) -> str | None:
    """Scores such as `f1` and `f1/daisy` as a table with a row per class, or nothing if there are no such scores."""
    columns = class_columns(scores)
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    if not names:
        return None
    rows = {name: {metric: c[name] for metric, c in columns.items() if name in c} for name in names[:_MAX_CLASSES]}
    if len(names) > _MAX_CLASSES:
        rows[f"and {len(names) - _MAX_CLASSES} more"] = {}
    return score_table(rows, list(columns), title, overall=scores)


def score_table(
    rows: Mapping[str, Mapping[str, float]],
    columns: Sequence[str],
    title: str,
    overall: Mapping[str, float] | None = None,
) -> str:
    cells = [[name, *(number(scores[c]) if c in scores else "" for c in columns)] for name, scores in rows.items()]
    return text_table([title, *columns], cells, ["overall", *(number(overall[c]) for c in columns)] if overall else ())


def text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], footer: Sequence[str] = (), *, width: int = 200
) -> str:
    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, show_footer=bool(footer))
    for place, name in enumerate(header):
        table.add_column(Text(printable(name)), footer[place] if footer else "", justify="right" if place else "left")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=width, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
