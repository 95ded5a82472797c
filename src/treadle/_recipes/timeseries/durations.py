"""Units of time, and lengths of time as people write them: `24h`, `2 days`."""

import re
from typing import NamedTuple

_DAY = 86_400
SECONDS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY, "mo": 30.4375 * _DAY, "y": 365.25 * _DAY}
"""The length of each unit."""
NAMES = {"ms": "milliseconds", "s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}
NAMES |= {"mo": "months", "y": "years"}

_SPELLINGS = {spelt: unit for unit, name in NAMES.items() for spelt in (unit, name, name.removesuffix("s"))}
_SPELLINGS |= {"msec": "ms", "sec": "s", "secs": "s", "mins": "min", "hr": "h", "hrs": "h", "wk": "w", "wks": "w"}
_SPELLINGS |= {"mos": "mo", "yr": "y", "yrs": "y"}


class Duration(NamedTuple):
    amount: float
    unit: str

    def to(self, unit: str) -> float:
        return self.amount * SECONDS[self.unit] / SECONDS[unit]


def unit_named(word: str) -> str | None:
    return _SPELLINGS.get(word.casefold())


def parse_duration(text: str) -> Duration | None:
    match = re.fullmatch(r"([+-]?[0-9]{1,15}(?:\.[0-9]+)?) ?([A-Za-z]+)", text.strip())
    unit = unit_named(match[2]) if match else None
    return Duration(float(match[1]), unit) if match and unit else None


def unit_in_heading(heading: str) -> str | None:
    """That of `day`, `Time (h)` or `minutes_since_start`."""
    units = {unit for word in heading_words(heading) if (unit := unit_named(word))}
    return units.pop() if len(units) == 1 else None


def heading_words(heading: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold())
