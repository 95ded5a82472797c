"""Lists of names in messages."""

from collections.abc import Sequence


def brief_list(names: Sequence[str]) -> str:
    """Join the first twelve names, with an ellipsis if there are more."""
    return ", ".join(names[:12]) + (", ..." if names[12:] else "")
