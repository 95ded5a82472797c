"""Lists of names in messages."""

from collections.abc import Iterable


def brief_list(names: Iterable[str], limit: int = 12) -> str:
    """Join names for a message, with an ellipsis if there are too many.

    Args:
        names: In the order in which to show them.
        limit: The most to show.
    """
    all_names = list(names)
    ellipsis = ", ..." if len(all_names) > limit else ""
    return ", ".join(all_names[:limit]) + ellipsis
