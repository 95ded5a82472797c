"""Learning from a `DataLoader`'s collate function how many samples go into each batch, in whichever process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeGuard

from torch.utils.data import DataLoader

from treadle._data.collating import CollateFn


class CountedBatch(NamedTuple):
    """A batch, and the number of samples that its collate function was given, if that is known."""

    batch: object
    num_samples: int | None


@contextmanager
def counting_samples(loader: object) -> Iterator[None]:
    """Have an iterator that is made of `loader` in here give `CountedBatch`es, unless the user might see them."""
    if not _can_count(loader):
        yield
        return
    collate_fn = loader.collate_fn
    loader.collate_fn = partial(_collate_and_count, collate_fn)
    try:
        yield
    finally:
        loader.collate_fn = collate_fn


def has_stock_iterator(loader: object) -> TypeGuard[DataLoader]:
    """Return whether this is torch's or torchdata's loader, with no `__iter__` of the user's around it."""
    return isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


def _can_count(loader: object) -> TypeGuard[DataLoader]:
    if not has_stock_iterator(loader) or loader.batch_sampler is None:
        return False
    # Persistent workers would go on to serve the user's own loops, unless they are those of a copy of the loader.
    return not loader.persistent_workers or type(loader).__iter__ is DataLoader.__iter__


def _collate_and_count(collate_fn: CollateFn, samples: object) -> CountedBatch:
    num_samples = sum(sample is not None for sample in samples) if type(samples) is list else None
    return CountedBatch(collate_fn(samples), num_samples or None)
