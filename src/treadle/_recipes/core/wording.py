"""Lists of names in messages."""

from collections.abc import Iterable


def brief_list(names: Iterable[str], limit: int = 12) -> str:
    """Join the first `limit` names, with an ellipsis if there are more."""
    all_names = list(names)
    ellipsis = ", ..." if len(all_names) > limit else ""
    return ", ".join(all_names[:limit]) + ellipsis
