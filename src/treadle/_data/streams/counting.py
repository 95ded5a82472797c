"""Learning from a `DataLoader`'s collate function how many samples go into each batch, in whichever process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader


class Counted(NamedTuple):
    batch: Any
    samples: int | None


@contextmanager
def counting(loader: Any) -> Iterator[None]:
    """An iterator that is made of `loader` in here gives `Counted` batches, if nobody else can get to see those."""
    if not _can_count(loader):
        yield
        return
    collate = loader.collate_fn
    loader.collate_fn = partial(_collate_and_count, collate)
    try:
        yield
    finally:
        loader.collate_fn = collate


def has_stock_iterator(loader: Any) -> bool:
    """Whether this is torch's or torchdata's loader, with no `__iter__` of the user's around it."""
    return isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


def _can_count(loader: Any) -> bool:
    if not has_stock_iterator(loader) or loader.batch_sampler is None:
        return False
    # Persistent workers would go on to serve the user's own loops, unless they are those of a copy of the loader.
    return not loader.persistent_workers or type(loader).__iter__ is DataLoader.__iter__


def _collate_and_count(collate: Callable[[Any], Any], loaded: Any) -> Counted:
    samples = sum(sample is not None for sample in loaded) if type(loaded) is list else None
    return Counted(collate(loaded), samples or None)
