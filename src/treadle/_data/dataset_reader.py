"""Loading the requested batches of a map-style dataset, with workers that are replaced when the run changes it."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import closing

import torch
from torch.utils.data import DataLoader

from treadle import _seeding
from treadle._data import generators
from treadle._data.batch import Batch
from treadle._data.changes.tracker import DataChangeTracker
from treadle._data.dataset_epochs import DatasetEpochs
from treadle._data.fetch import BatchFetcher, BatchRequest, fetch_in_process, raising_errors
from treadle._data.workers.pool import WorkerPool
from treadle._distributed.world import World
from treadle.errors import SettingError


class DatasetReader:
    """Runs a `BatchFetcher` in this process or in workers, and keeps it up to date with the dataset.

    Args:
        loader: It gives the dataset, the collate function and the workers' settings.
        key: The start of every sample's seed key.
        world: The processes. All of them must make their readers together.
        device: Where the batches will go.
        tracker: Tells what the run has changed in the data.
        training: Whether the dataset is given its epochs. An evaluation takes it at whatever epoch it is.
        previous: The reader that had the same role in the Trainer's last `fit`.
    """

    def __init__(
        self,
        loader: DataLoader,
        key: _seeding.Key,
        world: World,
        device: torch.device,
        tracker: DataChangeTracker,
        *,
        training: bool,
        previous: "DatasetReader | None",
    ) -> None:
        self._loader: DataLoader = loader
        self._key = key
        self._world = world
        self._tracker = tracker
        self._pin_memory = device.type == "cuda" or (loader.pin_memory and torch.cuda.is_available())
        self._workers: WorkerPool | None = None
        self._has_loaded = False
        self._fetcher_revision = tracker.loading_revision

        self.seed_digests: dict[str, str] = self._find_seed_digests()
        """Of the dataset's generators, as they were before the run drew from them."""
        if previous and previous._loader.dataset is loader.dataset and previous._loader.collate_fn is loader.collate_fn:
            self.seed_digests = previous.seed_digests

        self.epochs: DatasetEpochs = previous.epochs if previous else DatasetEpochs(tracker)
        if training:
            if previous:
                tracker.scan()
            self.epochs.start(self.new_fetcher())
        self.fetcher = self.new_fetcher()

    # Loading batches

    def new_fetcher(self) -> BatchFetcher:
        """Return a fetcher for the dataset as it is now."""
        return BatchFetcher(
            self._loader.dataset,
            self._loader.collate_fn,
            self._key,
            items_are_batches=self._loader.batch_sampler is None,
            epoch=self.epochs.epoch if self.epochs.uses_set_epoch else None,
            seed_digests=self.seed_digests,
        )

    def renew_fetcher(self) -> None:
        """Call this when the dataset, its epoch or its seeds have changed."""
        self.fetcher = self.new_fetcher()

    def fetch(self, requests: Iterable[BatchRequest]) -> Iterator[Batch]:
        """Return the requested batches as an iterator. Workers load them, if the loader has any."""
        if not self._loader.num_workers:
            return raising_errors(fetch_in_process(self.fetcher, requests, pin_memory=self._pin_memory))
        if self._workers is None:
            self._workers = WorkerPool(self._loader, self.new_fetcher(), pin_memory=self._pin_memory)
        return raising_errors(self._workers.fetch(requests))

    def fetch_separately(self, requests: list[BatchRequest], *, in_process: bool = False) -> list[Batch]:
        """Load batches that are no part of a pass.

        A worker loads them if there are any: a file that this process opened would be shared by all later workers.
        """
        fetcher = self.new_fetcher()
        sets_epoch = self.epochs.uses_set_epoch and requests[0].epoch != self.epochs.epoch
        with self._tracker.loading(), self._tracker.reverting_changes(enabled=sets_epoch), _seeding.preserving_rng():
            if in_process or not self._loader.num_workers or fetcher.only_indexes_tensors:
                return list(raising_errors(fetch_in_process(fetcher, requests, pin_memory=self._pin_memory)))
            one_worker_loader = copy.copy(self._loader)
            one_worker_loader.num_workers = 1
            with closing(WorkerPool(one_worker_loader, fetcher, pin_memory=False)) as workers:
                return list(raising_errors(workers.fetch(requests)))

    def next_batch(self, batches: Iterator[Batch]) -> Batch:
        """Return the next batch, and tell the tracker that what has changed meanwhile was changed by loading."""
        if not self.needs_tracking():
            return next(batches)
        try:
            batch = next(batches)
        finally:
            self._tracker.record_loading(thorough=not self._has_loaded)
        self._has_loaded = True
        if batch.ends_epoch:
            self._tracker.finish_loading()
        return batch

    def stop_workers(self) -> None:
        if self._workers:
            self._workers.close()
            self._workers = None

    # Following changes to the dataset

    def needs_tracking(self) -> bool:
        """Tensors that are indexed in this process need none: loading changes nothing, and they are never stale."""
        return self._workers is not None or not self.fetcher.only_indexes_tensors

    def refresh_if_data_changed(self) -> bool:
        """Return whether what loading reads was changed. If so, stop the workers, which have the old dataset."""
        if self._fetcher_revision == self._tracker.loading_revision:
            return False
        self._fetcher_revision = self._tracker.loading_revision
        self.stop_workers()
        self.renew_fetcher()
        return True

    def set_epoch(self, epoch: int) -> None:
        """Bring each dataset that has a `set_epoch` to `epoch`."""
        epoch_before = self.epochs.epoch
        revision_before = self._tracker.revision
        self.epochs.advance(epoch, self.new_fetcher())
        has_changed = epoch != epoch_before or self._tracker.revision != revision_before
        if self.epochs.uses_set_epoch and has_changed:
            self.renew_fetcher()

    def require_restored(self) -> None:
        """Raise if a change that the checkpoint could not hold has not been made again."""
        try:
            self._tracker.require_restored()
        except SettingError:  # a dataset that `on_start` has put back may only lack its epoch
            self.set_epoch(self.epochs.epoch)
            self._tracker.require_restored()

    def _find_seed_digests(self) -> dict[str, str]:
        """Return those of the dataset's generators. All ranks take rank 0's, since any of them may load any sample."""
        slots = [slot for slot in self._tracker.loading_slots() if generators.can_be_seeded(slot.value)]
        digests = generators.seed_digests(generators.generators_by_path(slots))
        return self._world.gather(digests)[0] if self._world.size > 1 else digests
