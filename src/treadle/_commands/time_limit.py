"""The setting `max_time`, which counts from the command's start."""

from datetime import timedelta

from treadle._commands import command_clock
from treadle._engine.intervals import parse_duration
from treadle._recipes.core.settings import Settings

_SHORTEST = timedelta(microseconds=1)


def time_left(settings: Settings) -> timedelta | None:
    """Return the `max_time` of a `fit` that starts now. If the time is up already, that `fit` trains one step."""
    if settings.max_time is None:
        return None
    seconds = parse_duration("max_time", settings.max_time) - command_clock.elapsed_seconds()
    return max(timedelta(seconds=seconds), _SHORTEST)


def is_up(settings: Settings) -> bool:
    return time_left(settings) == _SHORTEST
