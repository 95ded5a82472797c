"""Settings that come from environment variables."""

import os
from contextlib import suppress

from treadle.errors import SettingError


def seconds_from_environment(variable: str, default: float) -> float:
    """Return the length of time that a variable gives, or the default if it is not set."""
    text = os.environ.get(variable)
    if not text:
        return default
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise SettingError(f"{variable}={text!r} must be a number of seconds above 0, or inf.")
