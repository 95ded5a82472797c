"""Measuring the latency of several functions, for a fair comparison between them."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_WARM_UP_ROUNDS = 2
_MIN_ROUNDS = 3
_MAX_ROUNDS = 50

is_measuring: ContextVar[bool] = ContextVar("is_measuring", default=False)
"""Whether a model's cost is being measured. A cache inside the model must then stand aside."""


@contextmanager
def measuring() -> Iterator[None]:
    """Set `is_measuring` within the context."""
    token = is_measuring.set(True)
    try:
        yield
    finally:
        is_measuring.reset(token)


def median_latencies(calls: Sequence[Callable[[], object]], seconds: float = 3.0) -> list[float]:
    """Return each function's median duration in seconds, after timing them all for about `seconds`.

    They take turns, so that a busy moment slows them alike.
    """
    durations_by_call: list[list[float]] = [[] for _ in calls]
    for num_rounds in range(1, _WARM_UP_ROUNDS + _MAX_ROUNDS + 1):
        for call, durations in zip(calls, durations_by_call, strict=True):
            start = time.perf_counter()
            call()
            durations.append(time.perf_counter() - start)
        elapsed = sum(map(sum, durations_by_call))
        if num_rounds >= _WARM_UP_ROUNDS + _MIN_ROUNDS and elapsed >= seconds:
            break
    return [statistics.median(durations[_WARM_UP_ROUNDS:]) for durations in durations_by_call]
