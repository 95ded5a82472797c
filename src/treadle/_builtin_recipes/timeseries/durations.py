"""Units of time, and durations as people write them: `24h`, `2 days`."""

import re
from typing import NamedTuple

_DAY = 86_400
SECONDS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY, "mo": 30.4375 * _DAY, "y": 365.25 * _DAY}
"""The length of each unit."""
UNIT_NAMES = {
    "ms": "milliseconds",
    "s": "seconds",
    "min": "minutes",
    "h": "hours",
    "d": "days",
    "w": "weeks",
    "mo": "months",
    "y": "years",
}

_SPELLINGS = {word: unit for unit, name in UNIT_NAMES.items() for word in (unit, name, name.removesuffix("s"))}
_SPELLINGS |= {"msec": "ms", "sec": "s", "secs": "s", "mins": "min", "hr": "h", "hrs": "h", "wk": "w", "wks": "w"}
_SPELLINGS |= {"mos": "mo", "yr": "y", "yrs": "y"}


class Duration(NamedTuple):
    """A length of time. Its `unit` is a key of `SECONDS`."""

    amount: float
    unit: str

    def to(self, unit: str) -> float:
        """Return the amount in another unit."""
        return self.amount * SECONDS[self.unit] / SECONDS[unit]


def time_unit_named(word: str) -> str | None:
    """Return the unit that a word such as `Hours` or `hr` names, if any."""
    return _SPELLINGS.get(word.casefold())


def parse_duration(text: str) -> Duration | None:
    """Return the duration in a text such as `24h` or `2 days`, or `None` if it is none."""
    match = re.fullmatch(r"([+-]?[0-9]{1,15}(?:\.[0-9]+)?) ?([A-Za-z]+)", text.strip())
    if match and (unit := time_unit_named(match[2])):
        return Duration(float(match[1]), unit)
    return None


def time_unit_in_heading(heading: str) -> str | None:
    """Return the unit of a heading such as `day`, `Time (h)` or `minutes_since_start`, if it names just one."""
    units = {unit for word in heading_words(heading) if (unit := time_unit_named(word))}
    return units.pop() if len(units) == 1 else None


def heading_words(heading: str) -> list[str]:
    """Return a heading's words in lower case, split also at underscores, digits and capitals."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold())
