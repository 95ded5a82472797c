"""Where a run's time went, and the one setting most likely to help."""

import os
from collections.abc import Mapping
from typing import Any

PHASES = {"data": "waiting for data", "compute": "compute", "validation": "validation", "saving": "saving"}

_TOO_MUCH = {"data": 0.25, "validation": 0.25, "saving": 0.1}
_SHORT_STEP = 0.003


def shares_in_words(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{seconds[phase] / sum(seconds.values()):.0%} {name}" for phase, name in PHASES.items())


def advice(
    seconds: Mapping[str, float], steps: int, conditions: Mapping[str, Any], workers: int, *, is_command: bool
) -> str:
    def written(key: str, value: Any) -> str:
        return f"{key}={str(value).lower()}" if is_command else f"{key}={value!r}"

    excess = {phase: seconds[phase] / sum(seconds.values()) / limit for phase, limit in _TOO_MUCH.items()}
    worst, is_short = max(excess, key=excess.__getitem__), (seconds["data"] + seconds["compute"]) / steps < _SHORT_STEP
    if excess[worst] > 1 and worst == "validation":
        return "validate less often, with validate_every."
    if excess[worst] > 1 and worst == "saving":
        return "save less often, with checkpoint_every, or keep the run on a faster disk."
    if is_short:
        return "a larger batch_size. Steps this short are mostly Python's own time."
    if excess[worst] > 1:
        cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
        more = min(max(2 * workers, 4), max(len(cores) // conditions["processes"], 1))
        if more > workers:
            return f"load in more processes, with {written('workers' if is_command else 'num_workers', more)}."
        return "a larger cache_mb, or smaller files." if is_command else "a faster data set: cache what it decodes."
    if conditions["device"] == "cpu":
        return f"a GPU, with {written('device', 'cuda')}. Nearly all of the time is the model's own."
    for key, slow, fast in (
        ("precision", "fp32", "bf16"),
        ("compile", False, "graphs"),
        ("deterministic", True, False),
    ):
        if conditions["device"] == "cuda" and conditions[key] == slow:
            return f"{written(key, fast)}."
    return "more GPUs. Nearly all of the time is the model's own."
