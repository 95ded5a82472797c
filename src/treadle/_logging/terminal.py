"""Terminal output: messages, the progress bar, and tables of metrics.

In a file or a thread, a plain line now and then takes the place of the progress bar.
"""

import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TextIO, TypeVar, cast

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from treadle._logging.notebook import NotebookBar, is_in_notebook
from treadle._output import guard_stream
from treadle._run.text import format_number, printable

Value = TypeVar("Value")

_PLAIN_INTERVAL = 30.0
"""The seconds between two lines of progress, where there is no progress bar."""
_MIN_BAR_WIDTH = 10
_MAX_BAR_WIDTH = 40
_MAX_CLASSES = 50


class Terminal:
    """Prints to stdout. A full disk, a closed pipe, a paused reader or a narrow encoding never stops a run."""

    def __init__(self) -> None:
        self._stdout = guard_stream(sys.stdout)
        self._printed_at = time.monotonic()
        self._live: Live | None = None
        self._console: Console | None = None
        """None unless stdout is a terminal that can show a progress bar."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._notebook_bar = NotebookBar() if in_main_thread and is_in_notebook() else None
        with suppress(OSError, ValueError):  # stdout is closed
            if in_main_thread and self._stdout.isatty():
                console = Console(file=cast(TextIO, self._stdout), force_jupyter=False)
                self._console = None if console.is_dumb_terminal else console

    def line(self, text: str, style: str = "") -> None:
        """Print text, above the progress bar if there is one. `style` is one of rich's, such as `bold yellow`."""
        self._printed_at = time.monotonic()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        with suppress(OSError, ValueError):
            if self._console:
                self._console.print(Text(text, style), soft_wrap=True)
            else:
                print(text, file=guard_stream(sys.stdout), flush=True)

    def progress(self, title: str, fraction: float | None, fields: Sequence[str]) -> None:
        """Show the title with a progress bar, and the fields below. `fraction` is None if the length is unknown."""
        if self._notebook_bar:
            self._notebook_bar.show(title, fraction, fields)
            return
        if not self._console:
            if time.monotonic() - self._printed_at >= _PLAIN_INTERVAL:
                self.line("  ".join([title, *fields]))
            return
        if self._stdout.is_behind:  # as after Ctrl-S: the lines are kept for later, and the bar is not
            return
        heading = _progress_heading(title, fraction, self._console.width)
        with suppress(OSError, ValueError):
            if not self._live:  # refreshed from the loop: a thread of its own would be forked into the workers
                self._live = Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
                self._console.show_cursor()  # `kill -9` would leave it hidden
            self._live.update(Group(heading, Text("  ".join(fields))), refresh=True)

    def close(self) -> None:
        """Remove the progress bar."""
        if self._notebook_bar:
            self._notebook_bar.close()
        if self._live:
            with suppress(OSError, ValueError):
                self._live.stop()
            self._live = None


def _progress_heading(title: str, fraction: float | None, terminal_width: int) -> Table | Text:
    heading = Text(title, "bold")
    if fraction is None:
        return heading
    free_width = terminal_width - len(title) - len("   100% ")
    width = max(_MIN_BAR_WIDTH, min(_MAX_BAR_WIDTH, free_width))
    bar = ProgressBar(total=1, completed=fraction, width=width, complete_style="cyan", finished_style="cyan")
    grid = Table.grid(padding=(0, 1))
    grid.add_row(heading, bar, Text(f"{fraction:.0%}"))
    return grid


def class_columns(scores: Mapping[str, Value]) -> dict[str, dict[str, Value]]:
    """Return the per-class scores, such as `f1/daisy`, by their metric and then by their class."""
    columns: dict[str, dict[str, Value]] = {}
    for key, value in scores.items():
        metric, _, class_name = key.partition("/")
        if class_name and metric in scores and metric != "loss":
            columns.setdefault(metric, {})[class_name] = value
    return columns


def classes_in(columns: Mapping[str, Mapping[str, object]]) -> list[str]:
    """Return the names of the classes in a result of `class_columns`, in the order of their first mention."""
    class_names: dict[str, None] = {}
    for column in columns.values():
        class_names |= dict.fromkeys(column)
    return list(class_names)


def class_table(scores: Mapping[str, float], title: str) -> str | None:
    """Return scores such as `f1` and `f1/daisy` as a table with a row per class, or None if there are none."""
    columns = class_columns(scores)
    class_names = classes_in(columns)
    if not class_names:
        return None
    rows = {}
    for name in class_names[:_MAX_CLASSES]:
        rows[name] = {metric: column[name] for metric, column in columns.items() if name in column}
    if len(class_names) > _MAX_CLASSES:
        rows[f"and {len(class_names) - _MAX_CLASSES} more"] = {}
    return score_table(rows, list(columns), title, overall=scores)


def score_table(
    rows: Mapping[str, Mapping[str, float]],
    columns: Sequence[str],
    title: str,
    overall: Mapping[str, float] | None = None,
) -> str:
    """Return a table of numbers as text.

    Args:
        rows: each row's numbers by column. A missing one leaves its cell empty.
        columns: the columns to show, in their order.
        title: the heading of the first column, which holds the rows' names.
        overall: the numbers of a footer.
    """
    cells = []
    for name, scores in rows.items():
        values = [format_number(scores[column]) if column in scores else "" for column in columns]
        cells.append([name, *values])
    footer = []
    if overall:
        footer = ["overall", *(format_number(overall[column]) for column in columns)]
    return text_table([title, *columns], cells, footer)


def text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], footer: Sequence[str] = (), *, width: int = 200
) -> str:
    """Return a table as text, with the first column aligned left and the others right."""
    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, show_footer=bool(footer))
    for index, name in enumerate(header):
        footer_cell = footer[index] if footer else ""
        table.add_column(Text(printable(name)), footer_cell, justify="left" if index == 0 else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=width, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
