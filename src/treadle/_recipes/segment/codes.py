"""A mask's values and colours as numbers of one kind, and as people write them. A grey is the value of its level."""

import re

from treadle._formats.labels import tidy

COLOUR = 1 << 24
"""Added to a colour's 24 bits."""
LARGEST_VALUE = 65535
"""The negative values have the codes above it: -1 has 65536."""
LOWEST = COLOUR - 2
"""The code of the lowest value, and of any below it."""
NO_DATA = COLOUR - 1
"""The code of the pixels that a file declares to hold no data."""
CLEAR = COLOUR | 0xFFFFFF
"""The code of a painted layer's transparent pixels. It is free because white, being a grey, has the code 255."""


def value_code(value: int) -> int:
    return value if value >= 0 else min(LARGEST_VALUE - value, LOWEST)


def value_of(code: int) -> int:
    return code if code <= LARGEST_VALUE else LARGEST_VALUE - code


def is_negative(code: int) -> bool:
    return LARGEST_VALUE < code <= LOWEST


def colour_code(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def colour_of(code: int) -> tuple[int, int, int]:
    level = min(code, 255)
    return (code >> 16 & 255, code >> 8 & 255, code & 255) if code & COLOUR else (level, level, level)


def parse(text: str) -> tuple[int, int]:
    """The first and last code of `7`, `7.0`, `-1`, `1-254`, `#3c1098`, `60 16 152` or `clear`."""
    text = _plain(text)
    if text.casefold() == "clear":
        return CLEAR, CLEAR
    numbers = [int(number) for number in re.findall(r"[0-9]{1,9}", text)]
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        numbers = list(bytes.fromhex(text[1:]))
    elif re.fullmatch(r"-[0-9]{1,99}", text):
        return value_code(int(text)), value_code(int(text))
    elif re.fullmatch(r"[0-9]+( *- *[0-9]+)?", text) and numbers[0] <= numbers[-1] <= LARGEST_VALUE:
        return numbers[0], numbers[-1]
    elif not re.fullmatch(r"[(\[]?[0-9]+([, ]+[0-9]+){2}[)\]]?", text) or max(numbers) > 255:
        raise ValueError(f"{text[:40]!r} is no value (7), range (1-254) or colour ('#3c1098', or '60 16 152')")
    return colour_code(*numbers), colour_code(*numbers)


def is_colour(text: str) -> bool:
    return not re.fullmatch(r"[0-9]*( *- *[0-9]+)?", _plain(text))


def written(code: int, *, as_colour: bool) -> str:
    if code == CLEAR:
        return "clear"
    return f"#{bytes(colour_of(code)).hex()}" if as_colour or code & COLOUR else str(value_of(code))


def _plain(text: str) -> str:
    return re.sub(r"(?<=[0-9])\.0+\b", "", tidy(text))
