"""Counting the rows that wait inside a stream, such as those in a shuffle buffer.

A `state_dict` often leaves them out, and they may not be missed until many batches later. A stream that was restored
from a complete state holds as many as the original did.
"""

import gc
import operator
import queue
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

_MAX_OBJECTS = 20_000
_MAX_ITEMS_ENTERED = 256
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))


def count_held_items(roots: Iterable[Any], ignored: Collection[int]) -> int | None:
    """The items in all containers that `roots` lead to, generators' variables included. None if it cannot be told.

    `ignored` are the ids of containers that do not count.
    """
    total = 0
    waiting = deque(roots)
    seen: dict[int, Any] = {}  # it keeps each object alive, so that no id is used twice
    while waiting:
        node = waiting.popleft()
        if isinstance(node, (str, bytes, int, float, type)) or id(node) in seen or id(node) in ignored:
            continue
        seen[id(node)] = node
        if len(seen) > _MAX_OBJECTS or isinstance(node, (queue.Queue, queue.SimpleQueue)):  # a thread is filling it
            return None
        if isinstance(node, (Tensor, np.ndarray)):
            total += len(node) if node.ndim and not getattr(node, "is_nested", False) else 0
        elif isinstance(node, list):
            total += list.__len__(node)
            waiting += islice(list.__iter__(node), _MAX_ITEMS_ENTERED)  # a subclass's own may be the stream's
        elif isinstance(node, (tuple, deque, set)):
            total += len(node)
            waiting += () if isinstance(node, set) else islice(node, _MAX_ITEMS_ENTERED)
        elif isinstance(node, dict):
            total += len(node) if not isinstance(next(iter(node), ""), str) else 0  # named fields are not rows
            waiting += islice(node.values(), _MAX_ITEMS_ENTERED)
        elif isinstance(node, _SEQUENCE_ITERATORS):
            total += operator.length_hint(node)
        elif hasattr(node, "__dict__"):
            waiting += vars(node).values() if _may_hold_rows(node) else ()
        elif isinstance(node, Iterator) or type(node).__name__ == "cell":
            waiting += gc.get_referents(node)
    return total


def _may_hold_rows(node: Any) -> bool:
    is_torchs_fetcher = "dataset_iter" in vars(node)
    return isinstance(node, (Iterable, Sized)) or hasattr(type(node), "state_dict") or is_torchs_fetcher
