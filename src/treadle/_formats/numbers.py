"""Decimal marks and thousands separators: the one rule for whether `1,234` is about one or over a thousand.

The patterns suit both Python's `re` and Arrow's RE2, so whole columns are read by the same rule as single cells.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

DecimalMark = Literal["point", "comma"]


@dataclass(frozen=True)
class NumberFormat:
    """How numbers are written under one decimal mark, as regular expressions for Python's `re` or for Arrow.

    Args:
        mark: `point` or `comma`.
    """

    MINUS_SIGN: ClassVar[str] = "\N{MINUS SIGN}"
    """Some locales write it in place of a hyphen."""
    SPACES: ClassVar[str] = "[ \u00a0\u202f\u2009'\u2019]"
    """The spaces and apostrophes that separate thousands, whichever the decimal mark."""

    mark: DecimalMark

    @property
    def thousands(self) -> str:
        """The pattern of what separates thousands."""
        return f"(,|{self.SPACES})" if self.mark == "point" else rf"(\.|{self.SPACES})"

    @property
    def pattern(self) -> str:
        """The pattern of a number, without anchors. Only a number that fits a single mark's shows which is in use."""
        mark = r"\." if self.mark == "point" else ","
        whole = rf"(\d+|[1-9]\d{{0,2}}({self.thousands}\d\d\d)+)"
        return rf"[+{self.MINUS_SIGN}-]?({whole}({mark}\d*)?|{mark}\d+)([eE][+-]?\d+)?"

    @staticmethod
    def choose_mark(counts: Mapping[DecimalMark, int], ambiguous: str = "") -> DecimalMark | None:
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


_FORMATS = (NumberFormat("point"), NumberFormat("comma"))
_NUMBERS = {number_format.mark: re.compile(number_format.pattern) for number_format in _FORMATS}
_SEPARATORS = {number_format.mark: re.compile(number_format.thousands) for number_format in _FORMATS}
_AMBIGUOUS = re.compile(rf"[+{NumberFormat.MINUS_SIGN}-]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")


def is_ambiguous(text: str) -> bool:
    """Return whether a number's one mark may be a decimal mark or separate thousands, as in `1,234` and `1.234`."""
    return bool(_AMBIGUOUS.fullmatch(text))


def fitting_marks(text: str) -> list[DecimalMark]:
    """Return the decimal marks under which the text is a number: one for `1,5`, both for `15`, none for `1,5,5`."""
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]


def parse_number(text: str, mark: DecimalMark) -> float:
    """Return the value of a text that is a number under this decimal mark."""
    return float(_SEPARATORS[mark].sub("", text).replace(",", ".").replace(NumberFormat.MINUS_SIGN, "-"))
