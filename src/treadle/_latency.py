"""Timing calls fairly."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

_WARM_UP, _LEAST, _MOST = 2, 3, 50


def latencies(calls: Sequence[Callable[[], Any]], seconds: float = 3.0) -> list[float]:
    """Each one's median, in seconds. They take turns, so that a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in calls]
    while (done := len(times[0]) - _WARM_UP) < _LEAST or (done < _MOST and sum(map(sum, times)) < seconds):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[_WARM_UP:]) for own in times]
