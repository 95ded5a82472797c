"""Reading many files on threads, so that each bad file is reported and none stops the rest."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from treadle.errors import DataError

T = TypeVar("T")
ResultT = TypeVar("ResultT")

_MAX_THREADS = 8
"""Each may be holding a whole tile."""
_MAX_QUEUED = 1024
"""A queued call takes 2 kB."""


def map_catching_data_errors(
    function: Callable[[T], ResultT], items: Iterable[T], *, in_order: bool = False
) -> list[ResultT | DataError]:
    """Return `function` of each item, in order. In place of a result stands the `DataError` that it raised.

    Args:
        function: It is called on several threads at once.
        items: Its arguments, such as paths.
        in_order: Use one thread. A video's frame that is asked for out of order is decoded from a key frame again.
    """

    def result_or_error(item: T) -> ResultT | DataError:
        try:
            return function(item)
        except DataError as error:
            return DataError(str(error))  # without the traceback, whose frames hold pixels

    pool = ThreadPoolExecutor(1 if in_order else min(torch.get_num_threads(), _MAX_THREADS))
    try:
        results: list[ResultT | DataError] = []
        remaining = iter(items)
        while chunk := list(itertools.islice(remaining, _MAX_QUEUED)):
            results += pool.map(result_or_error, chunk)
        return results
    finally:
        pool.shutdown(cancel_futures=True)
