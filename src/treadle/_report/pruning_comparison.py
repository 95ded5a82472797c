"""A model's scores and costs before and after pruning (`slim`), as rows of text."""

import math
from collections.abc import Callable, Mapping

from treadle._report.blocks import format_score
from treadle._run.text import format_amount

# For each cost: its label, and the function that formats it.
_COSTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "parameters": ("parameters", format_amount),
    "flops": ("FLOPs a sample", format_amount),
    "bytes": ("file size", lambda size: f"{format_amount(size)}B"),
    "latency_s": ("latency, one sample", lambda seconds: f"{seconds * 1000:.2f}ms"),
}


def comparison_rows(before: Mapping[str, float | None], after: Mapping[str, float | None]) -> list[list[str]]:
    """Return a row for each key of `before`: its label, the value before, the value after, and the change."""
    rows = []
    for key, old in before.items():
        new = after.get(key)
        label, format_value = _COSTS.get(key, (key, format_score))
        old_text = "-" if old is None else format_value(old)
        new_text = "-" if new is None else format_value(new)
        rows.append([label, old_text, new_text, _change(key, old, new)])
    return rows


def _change(key: str, old: float | None, new: float | None) -> str:
    """Return the difference of a score, or the ratio of a cost."""
    if old is None or new is None or math.isnan(new - old):
        return ""
    if key not in _COSTS:
        return f"{new - old:+.4f}"
    return f"x{new / old:.2f}" if old else ""
