"""Trying a stream's workers, to learn whether each of them reads the whole data set."""

import itertools
import multiprocessing.queues
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from treadle._data.streams.checksums import checksum
from treadle._data.workers.pool import end_workers, signals_held

_BATCHES_COMPARED = 2
_MIN_SAMPLES_COMPARED = 32


def workers_repeat_each_other(loader: Any, parts: Iterable[Any]) -> bool:
    """Whether all the workers begin with the same samples, in any order. `parts` are the data sets in `loader`."""
    if not isinstance(loader, DataLoader) or loader.num_workers < 2 or not isinstance(loader.dataset, IterableDataset):
        return False
    if any(_is_queue(value) for part in parts for value in getattr(part, "__dict__", {}).values()):
        return False  # the workers share its rows out, and a trial would use some up
    first, *others = _first_samples(loader)
    is_telling = len(first) > 1  # a constant sample is the same however the rows are split
    return is_telling and all(samples == first for samples in others)


def _is_queue(value: Any) -> bool:
    return isinstance(value, multiprocessing.queues.Queue) or hasattr(type(value), "get_nowait")


def _first_samples(loader: DataLoader) -> list[Counter[int]]:
    """For each worker, how often each checksum came. The workers have a seed each, as in any pass."""
    trial = DataLoader(
        loader.dataset,
        batch_size=None,
        num_workers=loader.num_workers,
        collate_fn=_worker_and_checksum,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # or `iter` would draw from the global one
        prefetch_factor=1,
    )
    each = max(_BATCHES_COMPARED * (loader.batch_size or 1), _MIN_SAMPLES_COMPARED)
    found: dict[int, Counter[int]] = defaultdict(Counter)
    with signals_held(trial):
        samples: Any = iter(trial)
    try:
        for worker, value in itertools.islice(samples, each * loader.num_workers):
            found[worker][value] += 1
    finally:
        end_workers(samples, samples._workers)
    return [found[worker] for worker in range(loader.num_workers)]


def _worker_and_checksum(sample: Any) -> tuple[int, int]:
    worker = get_worker_info()
    assert worker is not None
    return worker.id, checksum(sample)
