"""Migration of a script's `settings=`. Format 1 stored an enum as its `repr`, and today's stores its name."""

import re

_ENUM_REPR = re.compile(r"<\w+\.([\w|]+): .*>", re.DOTALL)


def migrate_user_settings(value: object) -> object:
    """Return the stored settings with the name of each enum in place of its `repr`."""
    if isinstance(value, dict):
        return {key: migrate_user_settings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [migrate_user_settings(item) for item in value]
    if isinstance(value, str) and (match := _ENUM_REPR.fullmatch(value)):
        return match[1]
    return value
