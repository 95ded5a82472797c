"""Printing a command's messages."""

from treadle._logging.terminal import Terminal
from treadle.errors import is_rank_zero


def say(text: str) -> None:
    """Print a line once, whatever the number of processes."""
    if is_rank_zero():
        Terminal().line(text)
