"""Lists of names in messages."""

from collections.abc import Sequence


def join_first_names(names: Sequence[str]) -> str:
    """Join the first twelve names, with an ellipsis if there are more."""
    return ", ".join(names[:12]) + (", ..." if names[12:] else "")
