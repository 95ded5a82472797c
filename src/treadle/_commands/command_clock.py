"""How long the command has run, also for the processes that `devices=N` starts. It needs no torch."""

import os
import time

_LAUNCHER_START = "TREADLE_LAUNCHER_START"

_started_at = time.monotonic()


def start() -> None:
    """Note that the command starts now, or when the command that launched this process did."""
    global _started_at
    _started_at = float(os.environ.pop(_LAUNCHER_START, time.monotonic()))


def share_with_ranks() -> None:
    """Pass the start on to the processes that this one launches. One machine's processes share the monotonic clock."""
    os.environ[_LAUNCHER_START] = repr(_started_at)


def elapsed_seconds() -> float:
    return time.monotonic() - _started_at
