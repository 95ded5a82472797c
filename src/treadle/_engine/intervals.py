"""Reading the arguments that say how often or how long, such as `validate_every="2epochs"` and `max_time="2h"`."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from treadle._engine.progress import Progress
from treadle.errors import SettingError

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_AMOUNT_AND_UNIT = re.compile(r"(\d+(?:\.\d+)?) *([a-z]*) *")
_CLOCK = re.compile(r"(?:(?P<days>\d+)[-:])?(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d)")
"""As SLURM and Lightning write a time limit."""


@dataclass(frozen=True)
class Interval:
    """How often something is done, such as validating or saving a checkpoint."""

    count: float
    unit: Literal["steps", "epochs", "seconds"]

    @classmethod
    def parse(cls, name: str, value: object, *, allow_time: bool) -> "Interval":
        """Read the `value` of the argument `name`: `200`, `"2epochs"`, or with `allow_time` also `"5min"`."""
        text = str(value).strip().lower()
        if allow_time and (seconds := _seconds_in(text)):
            return cls(seconds, "seconds")
        match = _AMOUNT_AND_UNIT.fullmatch(text)
        if match and (count := float(match[1])) > 0 and count.is_integer():
            if match[2] in ("", "step", "steps"):
                return cls(int(count), "steps")
            if match[2] in ("epoch", "epochs"):
                return cls(int(count), "epochs")
        forms = "steps (200) or epochs ('2epochs')"
        if allow_time:
            forms = "steps (200), epochs ('2epochs') or time ('30s', '5min', '1h')"
        raise SettingError(f"{name}={value!r} is no interval. Give {forms}.")

    def is_due(self, progress: Progress, seconds_since_last: float = 0.0) -> bool:
        if self.unit == "epochs":
            return progress.batch == 0 and progress.epoch % self.count == 0
        if self.unit == "steps":
            return progress.step % self.count == 0
        return seconds_since_last >= self.count


def parse_duration(name: str, value: object) -> float:
    """Return the seconds in the `value` of the argument `name`: `"2h"`, `"1h30min"`, `"01:30:00"` or a `timedelta`."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else _seconds_in(str(value).strip().lower())
    if not seconds or seconds < 0:
        raise SettingError(
            f"{name}={value!r} is no length of time. Give one with its unit, such as '90s', '45min', '2h' or '1h30min'."
        )
    return seconds


def _seconds_in(text: str) -> float | None:
    """Return None unless the text is a time with its units. A bare number is none: it could be of any unit."""
    if clock := _CLOCK.fullmatch(text):
        return timedelta(**{unit: int(amount) for unit, amount in clock.groupdict("0").items()}).total_seconds()
    parts = _AMOUNT_AND_UNIT.findall(text)
    if _AMOUNT_AND_UNIT.sub("", text) or not all(unit in _SECONDS_PER_UNIT for _, unit in parts):
        return None
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)
