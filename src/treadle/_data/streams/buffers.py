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

import numpy as np
from torch import Tensor

_MAX_OBJECTS = 20_000
_MAX_ITEMS_ENTERED = 256
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))


def count_held_items(roots: Iterable[object], ignored_ids: Collection[int]) -> int | None:
    """Return the number of items in all containers that `roots` lead to, or None if it cannot be told.

    The local variables of generators are included. `ignored_ids` are those of containers that do not count.
    """
    total = 0
    pending = deque(roots)
    seen: dict[int, object] = {}  # it keeps each object alive, so that no id is used twice
    while pending:
        node = pending.popleft()
        if isinstance(node, (str, bytes, int, float, type)) or id(node) in seen or id(node) in ignored_ids:
            continue
        seen[id(node)] = node
        if len(seen) > _MAX_OBJECTS or isinstance(node, (queue.Queue, queue.SimpleQueue)):  # a thread is filling it
            return None
        if isinstance(node, (Tensor, np.ndarray)):
            if node.ndim and not getattr(node, "is_nested", False):
                total += len(node)
        elif isinstance(node, list):
            total += list.__len__(node)
            pending += islice(list.__iter__(node), _MAX_ITEMS_ENTERED)  # a subclass's own may be the stream's
        elif isinstance(node, (tuple, deque, set)):
            total += len(node)
            if not isinstance(node, set):
                pending += islice(node, _MAX_ITEMS_ENTERED)
        elif isinstance(node, dict):
            if not isinstance(next(iter(node), ""), str):  # named fields are not rows
                total += len(node)
            pending += islice(node.values(), _MAX_ITEMS_ENTERED)
        elif isinstance(node, _SEQUENCE_ITERATORS):
            total += operator.length_hint(node)
        elif hasattr(node, "__dict__"):
            if _may_hold_rows(node):
                pending += vars(node).values()
        elif isinstance(node, Iterator) or type(node).__name__ == "cell":
            pending += gc.get_referents(node)
    return total


def _may_hold_rows(node: object) -> bool:
    is_torchs_fetcher = "dataset_iter" in vars(node)
    return isinstance(node, (Iterable, Sized)) or hasattr(type(node), "state_dict") or is_torchs_fetcher
