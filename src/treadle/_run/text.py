"""Formatting numbers and durations, and escaping users' text for a terminal, a chart or a CSV file."""

import csv
import io
import math
import re
from collections.abc import Iterable

from treadle._urls import with_urls

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_LABEL_CHARACTERS = 48
_SI_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that a file name cannot steer the terminal.

    A run in a store is named by its URL.
    """
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), with_urls(text))


def for_matplotlib(text: str) -> str:
    """Return the text as a short label on one line.

    Matplotlib would read dollars as mathematics, and hide a label that begins with an underscore.
    """
    words = text.encode(errors="replace").decode().split()
    label = " ".join(words)[:_MAX_LABEL_CHARACTERS]
    return " " + label.replace("$", r"\$")


def csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    """Return rows of a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    Args:
        rows: Each has its cells. NaN becomes an empty one.
    """
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([_csv_cell(value) for value in row] for row in rows)
    return buffer.getvalue().encode(errors="surrogateescape")


def _csv_cell(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        is_signed_number = re.fullmatch(r"[+-]\d+(\.\d+)?", value)
        return value if is_signed_number else f"'{value}"
    return value


def format_number(value: float) -> str:
    """Format a metric's value, as in `1,234`, `0.9312` or `1.5e-05`. NaN is a dash."""
    if isinstance(value, int):
        return f"{value:,}"
    if math.isnan(value):
        return "-"
    if value == 0 or 1e-3 <= abs(value) < 1e3:
        return f"{value:.4f}"
    return f"{value:.4g}"


def format_amount(value: float) -> str:
    """Format a large count with an SI suffix, as in `25.6M`."""
    for scale, suffix in _SI_SUFFIXES:
        if value >= scale:
            return f"{value / scale:.1f}{suffix}"
    return f"{value:.0f}"


def format_duration(seconds: float) -> str:
    """Format a time, as in `2.5ms`, `40ms`, `3.1s`, `2m05s` or `1h30m`."""
    if seconds < 0.01:
        return f"{seconds * 1000:.1f}ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{remaining_seconds:02d}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"
