"""Codes: one integer for each value or colour that a mask can hold, and their spelling in settings and messages.

The values 0 to 65535 are their own codes, and so is a grey's level. Negative values, `NO_DATA` and colours follow.
"""

import re

from treadle.recipes.tables import tidy

COLOUR = 1 << 24
"""Added to a colour's 24 bits."""
LARGEST_VALUE = 65535
"""The negative values have the codes above it: -1 has 65536."""
LOWEST = COLOUR - 2
"""The code of the lowest value, and of any below it."""
NO_DATA = COLOUR - 1
"""The code of the pixels where a mask or its image has no data."""
CLEAR = COLOUR | 0xFFFFFF
"""The code of a painted layer's transparent pixels. It is free because white, being a grey, has the code 255."""

_HEX_COLOUR = r"#[0-9a-fA-F]{6}"
_NEGATIVE_VALUE = r"-[0-9]{1,99}"
_VALUE_OR_RANGE = r"[0-9]+( *- *[0-9]+)?"
_THREE_NUMBERS = r"[(\[]?[0-9]+([, ]+[0-9]+){2}[)\]]?"


def value_code(value: int) -> int:
    return value if value >= 0 else min(LARGEST_VALUE - value, LOWEST)


def value_of(code: int) -> int:
    return code if code <= LARGEST_VALUE else LARGEST_VALUE - code


def is_negative(code: int) -> bool:
    return LARGEST_VALUE < code <= LOWEST


def colour_code(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def colour_of(code: int) -> tuple[int, int, int]:
    """Return a code's red, green and blue. A value is a grey, and white if it is over 255 or negative."""
    if code & COLOUR:
        return code >> 16 & 255, code >> 8 & 255, code & 255
    level = min(code, 255)
    return level, level, level


def parse(text: str) -> tuple[int, int]:
    """Return the first and last code of `7`, `7.0`, `-1`, `1-254`, `#3c1098`, `60 16 152` or `clear`."""
    text = _normalized(text)
    numbers = [int(number) for number in re.findall(r"[0-9]{1,9}", text)]
    if re.fullmatch(_VALUE_OR_RANGE, text) and numbers[0] <= numbers[-1] <= LARGEST_VALUE:
        return numbers[0], numbers[-1]
    if re.fullmatch(_NEGATIVE_VALUE, text):
        code = value_code(int(text))
    elif re.fullmatch(_HEX_COLOUR, text):
        code = colour_code(*bytes.fromhex(text[1:]))
    elif re.fullmatch(_THREE_NUMBERS, text) and max(numbers) <= 255:
        code = colour_code(*numbers)
    elif text.casefold() == "clear":
        code = CLEAR
    else:
        raise ValueError(f"{text[:40]!r} is no value (7), range (1-254) or colour ('#3c1098', or '60 16 152')")
    return code, code


def is_colour(text: str) -> bool:
    """Return whether text that `parse` accepts is a colour, and no value or range."""
    return not re.fullmatch(r"[0-9]*( *- *[0-9]+)?", _normalized(text))


def format_code(code: int, *, as_colour: bool) -> str:
    """Return a code as `parse` reads it. With `as_colour`, a grey is spelled as a colour too."""
    if code == CLEAR:
        return "clear"
    if as_colour or code & COLOUR:
        return f"#{bytes(colour_of(code)).hex()}"
    return str(value_of(code))


def _normalized(text: str) -> str:
    """Return text with plain spaces, and with `7.0` as `7`."""
    return re.sub(r"(?<=[0-9])\.0+\b", "", tidy(text))
