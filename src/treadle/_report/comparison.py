"""A model before and after slimming, as rows of text."""

from collections.abc import Mapping
from typing import Any

from treadle._report.blocks import score
from treadle._run.text import amount

_COSTS: dict[str, Any] = {
    "parameters": ("parameters", amount),
    "flops": ("FLOPs a sample", amount),
    "bytes": ("file size", lambda size: f"{amount(size)}B"),
    "latency_s": ("latency, one sample", lambda seconds: f"{seconds * 1000:.2f}ms"),
}


def comparison_rows(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[list[str]]:
    rows = []
    for key, old in before.items():
        (name, show), new = _COSTS.get(key, (key, score)), after.get(key)
        if old is None or new is None:
            rows.append([name, *("-" if value is None else show(value) for value in (old, new)), ""])
        else:
            change = f"{new - old:+.4f}" if key not in _COSTS else f"x{new / old:.2f}" if old else ""
            rows.append([name, show(old), show(new), change])
    return rows
