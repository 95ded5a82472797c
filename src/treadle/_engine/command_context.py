"""Whether a `fit` was started by the `treadle` command or by a script. Advice names the settings of one or other."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_run_by_command: ContextVar[bool] = ContextVar("is_run_by_command", default=False)


@contextmanager
def run_by_command() -> Iterator[None]:
    """Mark every `fit` within as the command's. It also works as a decorator."""
    token = _is_run_by_command.set(True)
    try:
        yield
    finally:
        _is_run_by_command.reset(token)


def is_run_by_command() -> bool:
    return _is_run_by_command.get()
