"""Decimal marks and thousands separators: the one rule for whether `1,234` is about one or over a thousand.

The patterns suit both Python's `re` and Arrow's RE2, so whole columns are read by the same rule as single cells.
"""

import re
from collections.abc import Mapping
from typing import Literal

DecimalMark = Literal["point", "comma"]

MINUS_SIGN = "\N{MINUS SIGN}"
"""Some locales write it in place of a hyphen."""
SPACES = "[ \u00a0\u202f\u2009'\u2019]"
"""The spaces and apostrophes that separate thousands, whichever the decimal mark."""
THOUSANDS_SEPARATORS: Mapping[DecimalMark, str] = {"point": f"(,|{SPACES})", "comma": rf"(\.|{SPACES})"}


def _number_pattern(mark: str, separator: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}({separator}\d\d\d)+)"
    return rf"[+{MINUS_SIGN}-]?({whole}({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?"


NUMBER_PATTERNS: Mapping[DecimalMark, str] = {
    "point": _number_pattern(r"\.", THOUSANDS_SEPARATORS["point"]),
    "comma": _number_pattern(",", THOUSANDS_SEPARATORS["comma"]),
}
"""A number under each decimal mark, without anchors. Only one that fits a single pattern shows which mark is in use."""

_NUMBERS = {mark: re.compile(pattern) for mark, pattern in NUMBER_PATTERNS.items()}
_SEPARATORS = {mark: re.compile(pattern) for mark, pattern in THOUSANDS_SEPARATORS.items()}
_AMBIGUOUS = re.compile(rf"[+{MINUS_SIGN}-]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")


def is_ambiguous(text: str) -> bool:
    """Return whether a number's one mark may be a decimal mark or separate thousands, as in `1,234` and `1.234`."""
    return bool(_AMBIGUOUS.fullmatch(text))


def fitting_marks(text: str) -> list[DecimalMark]:
    """Return the decimal marks under which the text is a number: one for `1,5`, both for `15`, none for `1,5,5`."""
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]


def choose_decimal_mark(counts: Mapping[DecimalMark, int], ambiguous: str = "") -> DecimalMark | None:
    """Return a table's decimal mark, or `None` if only the user can know it.

    Args:
        counts: For each mark, how many of the table's numbers fit only that one.
        ambiguous: One of its numbers that fits both, if it has any. Without other evidence `1.234` has a decimal
            point, and `1,234` cannot be read.
    """
    if counts.get("comma", 0) > counts.get("point", 0):
        return "comma"
    if counts.get("point", 0) or "," not in ambiguous:
        return "point"
    return None


def parse_number(text: str, mark: DecimalMark) -> float:
    """Return the value of a text that is a number under this decimal mark."""
    return float(_SEPARATORS[mark].sub("", text).replace(",", ".").replace(MINUS_SIGN, "-"))
