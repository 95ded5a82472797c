"""Advice on speed: where a run's time went, and the one setting that is most likely to help."""

import os
from collections.abc import Mapping
from typing import Any

PHASES = {"data": "waiting for data", "compute": "compute", "validation": "validation", "saving": "saving"}
"""The phases that a run's time is divided into, each with the words that are shown for it."""

_MAX_SHARE_OF_TIME = {"data": 0.25, "validation": 0.25, "saving": 0.1}
_SHORT_STEP_SECONDS = 0.003
# A setting, its slow value and its fast one.
_CUDA_SPEEDUPS = (("precision", "fp32", "bf16"), ("compile", False, "graphs"), ("deterministic", True, False))


def shares_in_words(seconds: Mapping[str, float]) -> str:
    """Return each phase's share of the time, as in `12% waiting for data, 80% compute, ...`."""
    total = sum(seconds.values())
    return ", ".join(f"{seconds[phase] / total:.0%} {words}" for phase, words in PHASES.items())


def advice(
    seconds: Mapping[str, float], steps: int, conditions: Mapping[str, Any], workers: int, *, is_command: bool
) -> str:
    """Return the end of the sentence "Most likely to help: ...".

    Args:
        seconds: the time spent in each phase.
        steps: the number of steps taken in that time.
        conditions: the attempt's entry in `run.json`, with its device, precision and so on.
        workers: the training loader's `num_workers`.
        is_command: whether to spell settings as on the command line, or as in Python.
    """

    def assignment(key: str, value: object) -> str:
        return f"{key}={str(value).lower()}" if is_command else f"{key}={value!r}"

    bottleneck = _bottleneck(seconds)
    if bottleneck == "validation":
        return "validate less often, with validate_every."
    if bottleneck == "saving":
        return "save less often, with checkpoint_every, or keep the run on a faster disk."
    if (seconds["data"] + seconds["compute"]) / steps < _SHORT_STEP_SECONDS:
        return "a larger batch_size. Steps this short are mostly Python's own time."
    if bottleneck == "data":
        cores_per_process = max(_num_cores() // conditions["processes"], 1)
        suggested_workers = min(max(2 * workers, 4), cores_per_process)
        if suggested_workers > workers:
            key = "workers" if is_command else "num_workers"
            return f"load in more processes, with {assignment(key, suggested_workers)}."
        return "a larger cache_mb, or smaller files." if is_command else "a faster data set: cache what it decodes."
    if conditions["device"] == "cpu":
        return f"a GPU, with {assignment('device', 'cuda')}."
    if conditions["device"] == "cuda":
        for key, slow, fast in _CUDA_SPEEDUPS:
            if conditions[key] == slow:
                return f"{assignment(key, fast)}."
    return "more GPUs."


def _bottleneck(seconds: Mapping[str, float]) -> str | None:
    """Return the phase that is furthest over its acceptable share of the time, if any is over."""
    total = sum(seconds.values())
    excess = {phase: seconds[phase] / total / limit for phase, limit in _MAX_SHARE_OF_TIME.items()}
    worst = max(excess, key=lambda phase: excess[phase])
    return worst if excess[worst] > 1 else None


def _num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
