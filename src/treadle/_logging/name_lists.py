"""Listing names in a message."""

from collections.abc import Sequence


def first_names(names: Sequence[str], limit: int) -> str:
    """Return up to `limit` names and the number of the rest, such as `a, b and 3 more`."""
    listed = ", ".join(names[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed
