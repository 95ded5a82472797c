"""Checking a count of steps or epochs. The loop would never arrive at a fraction of one."""

import operator
from contextlib import suppress
from typing import Any

from treadle.errors import SettingError


def whole_number(name: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if operator.index(value) >= least:
            return operator.index(value)
    raise SettingError(f"{name}={value!r} must be a whole number, {least} or more.")
