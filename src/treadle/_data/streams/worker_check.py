"""Trying a stream's workers, to learn whether each of them reads the whole dataset."""

import itertools
import multiprocessing.queues
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from treadle._data.streams.checksums import checksum
from treadle._data.workers.pool import end_workers, stop_signals_blocked

_BATCHES_COMPARED = 2
_MIN_SAMPLES_COMPARED = 32


def workers_repeat_each_other(loader: object, components: Iterable[object]) -> bool:
    """Return whether all the workers begin with the same samples, in any order.

    `components` are the datasets within `loader`.
    """
    if not isinstance(loader, DataLoader) or loader.num_workers < 2 or not isinstance(loader.dataset, IterableDataset):
        return False
    if any(_is_queue(value) for component in components for value in getattr(component, "__dict__", {}).values()):
        return False  # the workers share its rows out, and a trial would use some up
    first, *others = _first_checksums(loader)
    is_informative = len(first) > 1  # a constant sample is the same however the rows are split
    return is_informative and all(checksums == first for checksums in others)


def _is_queue(value: object) -> bool:
    return isinstance(value, multiprocessing.queues.Queue) or hasattr(type(value), "get_nowait")


def _first_checksums(loader: DataLoader) -> list[Counter[int]]:
    """Return, for each worker, the counts of its first samples' checksums. Each has its own seed, as in any pass."""
    trial_loader = DataLoader(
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
    samples_per_worker = max(_BATCHES_COMPARED * (loader.batch_size or 1), _MIN_SAMPLES_COMPARED)
    counts_by_worker: dict[int, Counter[int]] = defaultdict(Counter)
    with stop_signals_blocked(trial_loader):
        iterator: Any = iter(trial_loader)
    try:
        for worker_id, sample_checksum in itertools.islice(iterator, samples_per_worker * loader.num_workers):
            counts_by_worker[worker_id][sample_checksum] += 1
    finally:
        end_workers(iterator, iterator._workers)
    return [counts_by_worker[worker_id] for worker_id in range(loader.num_workers)]


def _worker_and_checksum(sample: object) -> tuple[int, int]:
    worker = get_worker_info()
    assert worker is not None
    return worker.id, checksum(sample)
