"""Choosing how to read what the user passed as data."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from treadle._data.batch import Replayed
from treadle._data.map_style import MapStyleFeed
from treadle._data.sampling.order import untouched
from treadle._data.streams.stream import StreamFeed
from treadle._distributed.world import World
from treadle.errors import SettingError

Feed = MapStyleFeed | StreamFeed


def replayed(loader: Any, seed: int, step: int, feed: Feed | None = None) -> Replayed:
    """`feed` is that of the last `fit`, which knows the sampler as it was before."""
    if isinstance(feed, MapStyleFeed) and feed.loader is loader:
        batch = feed.batch_at(step)
    else:
        feed = feed_for(untouched(loader), seed, World(), torch.device("cpu"), training=True)
        with feed.rewinding() if isinstance(feed, MapStyleFeed) else nullcontext():
            batch = feed.batch_at(step)
    return Replayed(batch.parts[0].data, list(batch.indices), [feed.name_sample(index) for index in batch.indices])


def feed_for(
    loader: Any, seed: int, world: World, device: torch.device, *, training: bool, previous: Feed | None = None
) -> Feed:
    """`previous` is the feed that had the same place in the Trainer's last `fit`."""
    if previous is not None and previous.loader is loader:
        return previous  # it knows how far its sampler has come
    if isinstance(loader, DataLoader):
        if not loader.in_order:
            raise SettingError("in_order=False would make the batches depend on the workers' timing. Remove it.")
        # A subclass with an `__iter__` of its own does more than its arguments describe.
        if not isinstance(loader.dataset, IterableDataset) and type(loader).__iter__ is DataLoader.__iter__:
            indexed = previous if isinstance(previous, MapStyleFeed) else None
            return MapStyleFeed(loader, seed, world, device, training=training, previous=indexed)
    elif not isinstance(loader, Iterable) or isinstance(loader, (torch.Tensor, np.ndarray, Mapping, str)):
        raise SettingError(f"Expected a DataLoader, or an iterable of batches, not a {type(loader).__name__}.")
    return StreamFeed(loader, seed, world, training=training)
