"""The batches that a stock `DataLoader` describes, from any position."""

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from treadle import _codec, _nest, _seeding
from treadle._data import generators
from treadle._data.batch import Batch, BatchSharding, MicroBatch
from treadle._data.changes.reach import SAMPLER
from treadle._data.changes.tracker import DataChangeTracker
from treadle._data.dataset_epochs import DatasetEpochs
from treadle._data.fetch import Fetcher, Request
from treadle._data.fingerprints.description import describe_content, describe_dataset, digest_of_batch
from treadle._data.sampling.order import Order, digest_of_indices, size_of
from treadle._data.sampling.samplers import Stretch, chain_of
from treadle._data.sampling.training_order import TrainingOrder
from treadle._data.workers.pool import WorkerPool
from treadle._distributed.world import World
from treadle.errors import DataError, SettingError, TreadleError

_MAX_NAMES = 64
_SAMPLES_LOADED_TWICE = 4


class MapStyleFeed:
    """`previous` served the same purpose in the Trainer's last `fit`, and knows what the run has done to the data."""

    was_a_copy = False

    def __init__(
        self,
        loader: DataLoader,
        seed: int,
        world: World,
        device: torch.device,
        *,
        training: bool,
        previous: "MapStyleFeed | None" = None,
    ) -> None:
        self.loader = loader
        self.micro_batch: int | None = None
        self._world = world
        self._key = (seed, "train" if training else "evaluate")
        self._pin = device.type == "cuda" or (loader.pin_memory and torch.cuda.is_available())
        self._workers: WorkerPool | None = None
        if previous:
            self._changes: DataChangeTracker = previous._changes
            self._changes.follow(_roots_of(loader), has_workers=loader.num_workers > 0)
        else:
            self._changes = DataChangeTracker(_roots_of(loader), has_workers=loader.num_workers > 0)
        self._script_is_behind: bool = previous._script_is_behind if previous else False
        self._revision = self._changes.loading_revision
        self._has_loaded = False
        self._state_before_draw: list[Any] | None = None
        """Until the first batch of a draw arrives. A signal may ask for a checkpoint during that wait."""
        if previous and previous.loader.dataset is loader.dataset:
            self._description: dict[str, Any] = {"data set": previous._description["data set"]}
            self._content: str | None = previous._content
        else:
            self._description = {"data set": describe_dataset(loader.dataset)}
            self._content = describe_content(loader.dataset)
        self._seeds: dict[str, str] = self._find_seeds()
        if previous and previous.loader.dataset is loader.dataset and previous.loader.collate_fn is loader.collate_fn:
            self._seeds = previous._seeds
        self._scoring_order: tuple[int, list[Stretch]] | None = None
        self._sampling: TrainingOrder | None = None
        self._epochs: DatasetEpochs = previous._epochs if previous else DatasetEpochs(self._changes)
        """Only training sets the epoch. An evaluation takes the data set as it is."""
        if training:
            if previous:
                self._changes.look()
            self._epochs.start(self._new_fetcher())
        self._fetcher = self._new_fetcher()
        if training:
            sampling = self._sampling = TrainingOrder(loader, seed, self._changes)
            self._description = {"batch size": sampling.batch_size, **self._description, "order": sampling.description}
            self.batches_per_epoch: int | None = sampling.batches_per_epoch
            """Those of the first epoch. `steps_in` knows of later ones."""
        else:
            self.batches_per_epoch = self._scoring_stretches()[-1].stop
        if world.size > 1:
            self._check_alike(seed)

    def describe(self) -> dict[str, Any]:
        """What must not change at a resume. It tells of the data as it was before the run changed anything."""
        return dict(self._description)

    def describe_content(self) -> str | None:
        return self._content

    def has_order(self, stored: str) -> bool:
        """Whether a run's stored order is this one. Release 0.1.0 described even a very long epoch as a whole."""
        now = self._training.description
        if stored.startswith("first epoch") and now.startswith("first batches"):
            now = self._training.describe_whole_epoch()
        return stored == now

    def steps_in(self, epochs: float) -> float:
        """The steps in the first so many epochs: counted for those that have begun, and foreseen for the rest."""
        return self._training.steps_in(epochs)

    def state_dict(self) -> list[Any]:
        """What the run has changed in the data, by rank if the ranks differ. Every rank must call this."""
        if self._state_before_draw is not None:
            return self._state_before_draw
        changes = self._changes.state_dict()
        order = self._sampling.state_dict(changes) if self._sampling else {}
        parts = {"changes": changes, "order": order, "set_epoch": self._epochs.state_dict(), "seeds": self._seeds}
        state = {name: part for name, part in parts.items() if part}
        if self._world.size > 1 and len(set(self._world.gather(_codec.digest(state)))) > 1:
            return self._world.gather(_nest.map_tensors(torch.Tensor.cpu, state))
        return [state] if state else []

    def load_state_dict(self, states: list[Any]) -> None:
        """What the script has changed since the last `fit` stays, unless the checkpoint is from after that."""
        state = states[self._world.rank if len(states) == self._world.size else 0] if states else {}
        by_script = self._changes.take_recent_changes()
        keep = [] if self._script_is_behind else by_script
        self._script_is_behind = False
        if states and ("dataset",) not in keep and ("collate_fn",) not in keep:
            self._seeds = dict(state.get("seeds", {}))  # the script's may differ this time, if they come from a clock
        if self._sampling:
            self._epochs.load_state_dict(
                state.get("set_epoch", {}), state.get("changes", {}), keep, self._new_fetcher()
            )
            self._sampling.load_state_dict(state.get("order", {}), keep)
        self._changes.load_state_dict(state.get("changes", {}), keep)
        self._fetcher = self._new_fetcher()

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """Around the whole use of a feed that is only a trial: what `set_epoch` did is undone."""
        try:
            yield
        finally:
            self._epochs.undo([])

    def note_script_is_behind(self) -> None:
        """The run is past this `fit`, so its checkpoint already holds what the script does before the next one."""
        self._script_is_behind = True

    def epochs(self, epoch: int, number: int) -> Generator[Batch, None, None]:
        """This process's share of every batch from a position on. One is given again if `micro_batch` changes."""
        sampling = self._training
        stretch: Stretch | None = None
        arrivals: Iterator[Batch] | None = None
        split = BatchSharding()
        with closing(self):
            self._require_restored()
            while True:
                if stretch is None or not stretch.holds(epoch, number):
                    before = stretch
                    if self._world.size == 1 and not sampling.is_plain:
                        self._state_before_draw = copy.deepcopy(self.state_dict())
                    stretch = self._begin_stretch(epoch, number)
                    if not (before and self._loads_across_epochs() and size_of(before) == size_of(stretch)):
                        arrivals = None
                elif self._is_watched():
                    self._changes.glance()
                if self._drop_what_is_stale() or arrivals is None:
                    self._tell_epoch(epoch)  # for a data set that has just been put in
                    split = BatchSharding(self._world.rank, self._world.size, self.micro_batch)
                    arrivals = self._fetch(self._requests_from(stretch, number, split))
                batch = self._next(arrivals)
                self._state_before_draw = None
                sampling.position = (epoch + 1, 0) if batch.ends_epoch else (epoch, number + 1)
                yield batch
                if self.micro_batch == split.micro_batch:
                    epoch, number = sampling.position
                else:
                    arrivals = None

    def one_pass(self, micro_batch: int | None) -> Generator[Batch, None, None]:
        """Whole batches, dealt to the processes in turn: a matrix product's bits change with its number of rows."""
        self._changes.require_restored()
        self._changes.look()
        self._drop_what_is_stale()
        split = BatchSharding(micro_batch=micro_batch)
        stretches = self._scoring_stretches()
        dealt = range(self._world.rank, stretches[-1].stop, self._world.size)
        requests = itertools.chain.from_iterable(_requests(each, each.start, split) for each in stretches)
        try:
            arrivals = self._fetch(itertools.islice(requests, dealt.start, None, dealt.step))
            for _ in dealt:
                if self._is_watched():  # or what the objective changes would be put down to loading
                    self._changes.glance()
                yield self._next(arrivals)
            self._changes.finish_loading()
        finally:
            if not self.loader.persistent_workers:
                self._stop_workers()

    def first(self, micro_batch: int | None) -> MicroBatch | None:
        """The first micro-batch, to try the objective on."""
        return self._load_aside([self._first_request(BatchSharding(micro_batch=micro_batch))])[0].parts[0]

    def refuse_if_unrepeatable(self) -> None:
        """Load the first samples more than once. They differ if they depend on something that cannot be seeded."""
        if self._fetcher.is_tensors:
            return
        request = self._first_request(BatchSharding())
        request = request._replace(indices=request.indices[:_SAMPLES_LOADED_TWICE])
        digests = set()
        with suppress(Exception):  # a sample that fails is for the loop to report
            batches = self._load_aside([request] * 2)
            digests = {digest_of_batch(batch.parts) for batch in batches}
        if len(digests) > 1:
            raise DataError(
                f"{type(self._fetcher.base).__name__} gave two results for the same samples and seed, so the run could "
                "not be repeated or resumed exactly. It may make an unseeded generator, read the clock, or alter its "
                "data in place as it loads. Draw from treadle.rng() and alter only copies, or pass "
                "deterministic=False to the Trainer to train without exact resumes."
            )

    def batch_at(self, step: int, micro_batch: int | None = None) -> Batch:
        """The whole job's batch of a step, from 1, loaded in this process."""
        stretch, number = self._training.batch_of_step(step)
        request = next(_requests(stretch, number, BatchSharding(micro_batch=micro_batch)))
        return self._load_aside([request], in_process=True)[0]

    def name_sample(self, index: Any) -> str:
        """Failing all else, by its index in the data set under any `Subset`."""
        fetcher = self._fetcher
        with suppress(Exception):  # a name must not cost a run
            base, (index,) = fetcher.base, fetcher.resolve([index])
            if hasattr(base, "sample_name"):
                return str(base.sample_name(index))
            is_folder = any(kind.__name__ == "DatasetFolder" for kind in type(base).__mro__)  # torchvision's
            if is_folder and len(base.samples) == len(base):
                return str(base.samples[index][0])
        return str(index)

    def name_samples(self, indices: Sequence[Any]) -> str:
        more = f" and {len(indices) - _MAX_NAMES} more" if len(indices) > _MAX_NAMES else ""
        return ", ".join(map(self.name_sample, indices[:_MAX_NAMES])) + more

    def close(self) -> None:
        self._state_before_draw = None
        self._stop_workers()
        with suppress(Exception):  # nothing may hide the error that ended the run
            self._changes.take_recent_changes()  # what changes from now on is the script's doing

    @property
    def _training(self) -> TrainingOrder:
        assert self._sampling is not None
        return self._sampling

    def _begin_stretch(self, epoch: int, number: int) -> Stretch:
        if number == 0 and not self.loader.persistent_workers:  # as in a plain loop, new workers see every change
            self._stop_workers()
        self._changes.look()
        self._tell_epoch(epoch)
        stretch = self._training.stretch_at(epoch, number)
        if not self._training.is_plain:
            self._changes.look()
        if self._world.size > 1 and not self._training.is_plain:
            self._check_same_batches(stretch, number)
        return stretch

    def _require_restored(self) -> None:
        try:
            self._changes.require_restored()
        except SettingError:  # a data set that `on_start` has put back may only lack its epoch
            self._tell_epoch(self._epochs.epoch)
            self._changes.require_restored()

    def _tell_epoch(self, epoch: int) -> None:
        before = self._epochs.epoch, self._changes.revision
        self._epochs.advance(epoch, self._new_fetcher())
        if self._epochs.are_taken and before != (epoch, self._changes.revision):
            self._fetcher = self._new_fetcher()

    def _find_seeds(self) -> dict[str, str]:
        """All ranks take those of rank 0, since any of them may load any sample."""
        slots = [slot for slot in self._changes.loading_slots() if generators.can_be_seeded(slot.value)]
        seeds = generators.seeds_of(generators.held_in(slots))
        return self._world.gather(seeds)[0] if self._world.size > 1 else seeds

    def _loads_across_epochs(self) -> bool:
        return self.loader.persistent_workers and self._training.is_plain and not self._epochs.are_taken

    def _is_watched(self) -> bool:
        """Tensors that are indexed in this process change nothing as they load, and are never out of date."""
        return self._workers is not None or not self._fetcher.is_tensors

    def _drop_what_is_stale(self) -> bool:
        """If what loading reads was changed, end the workers, which have the old data set. Says whether it was."""
        if self._revision == self._changes.loading_revision:
            return False
        self._revision = self._changes.loading_revision
        self._stop_workers()
        self._fetcher = self._new_fetcher()
        return True

    def _next(self, arrivals: Iterator[Batch]) -> Batch:
        if not self._is_watched():
            return next(arrivals)
        try:
            batch = next(arrivals)
        finally:
            self._changes.note_loading(thorough=not self._has_loaded)
        self._has_loaded = True
        if batch.ends_epoch:
            self._changes.finish_loading()
        return batch

    def _scoring_stretches(self) -> list[Stretch]:
        """The order of an evaluation, which is the same for every pass unless the data or the sampler is changed."""
        edition = self._changes.revision + self._changes.sampler_revision
        if self._scoring_order is None or self._scoring_order[0] != edition:
            order = Order(self.loader, self._key[0], training=False)
            with self._changes.undoing(enabled=not order.is_stock):
                self._scoring_order = edition, list(order.finite_stretches(0))
        return self._scoring_order[1]

    def _first_request(self, split: BatchSharding) -> Request:
        stretch = self._sampling.first_stretch if self._sampling else self._scoring_stretches()[0]
        return next(_requests(stretch, 0, split))

    def _requests_from(self, stretch: Stretch, number: int, split: BatchSharding) -> Iterator[Request]:
        """To the end of the stretch, or without end if the workers may load on into the next epoch."""
        yield from _requests(stretch, number, split)
        for later in itertools.count(stretch.epoch + 1) if self._loads_across_epochs() else ():
            yield from _requests(self._training.upcoming(later, size_of(stretch)), 0, split)

    def _load_aside(self, requests: list[Request], *, in_process: bool = False) -> list[Batch]:
        """Batches that are no part of a pass.

        A worker loads them if there are any: a file that this process opened would be shared by all later workers.
        """
        fetcher = self._new_fetcher()
        sets_epoch = self._epochs.are_taken and requests[0].epoch != self._epochs.epoch
        with self._changes.loading(), self._changes.undoing(enabled=sets_epoch), _seeding.preserved():
            if in_process or not self.loader.num_workers or fetcher.is_tensors:
                return list(self._arrivals(self._in_process(fetcher, requests)))
            alone = copy.copy(self.loader)
            alone.num_workers = 1
            with closing(WorkerPool(alone, fetcher, pin=False)) as worker:
                return list(self._arrivals(worker.run(requests)))

    def _stop_workers(self) -> None:
        if self._workers:
            self._workers.close()
            self._workers = None

    def _check_alike(self, seed: int) -> None:
        """Each process takes its rows of the same batch. From batches that differ, samples would be lost."""
        first_batch = self._first_request(BatchSharding()).indices
        here = {
            "seed": seed,
            "data set": self._description["data set"],
            "order": f"{self.batches_per_epoch} batches, from {digest_of_indices([first_batch])}",
            "content of the data set": self._content,
        }
        first, *others = self._world.gather(here)
        for rank, other in enumerate(others, 1):
            for name in (name for name in here if other[name] != first[name]):
                raise SettingError(
                    f"The {name} is {first[name]} on rank 0, and {other[name]} on rank {rank}. Treadle deals each "
                    "batch to the processes itself, so give all of them the same seed and the whole data set. "
                    "Call treadle.seed(0) before making random data."
                )

    def _check_same_batches(self, stretch: Stretch, number: int) -> None:
        if len(set(self._world.gather(digest_of_indices(stretch.batches[number - stretch.start :])))) > 1:
            raise SettingError(
                f"The sampler gives the processes different batches in epoch {stretch.epoch + 1}, and each would take "
                "only its share of them. Make the same change to the sampler on every process."
            )

    def _new_fetcher(self) -> Fetcher:
        loader = self.loader
        return Fetcher(
            loader.dataset,
            loader.collate_fn,
            self._key,
            ready_made=loader.batch_sampler is None,
            epoch=self._epochs.epoch if self._epochs.are_taken else None,
            seeds=self._seeds,
        )

    def _fetch(self, requests: Iterable[Request]) -> Iterator[Batch]:
        if not self.loader.num_workers:
            return self._arrivals(self._in_process(self._fetcher, requests))
        self._workers = self._workers or WorkerPool(self.loader, self._new_fetcher(), pin=self._pin)
        return self._arrivals(self._workers.run(requests))

    def _in_process(self, fetcher: Fetcher, requests: Iterable[Request]) -> Iterator[Any]:
        for request in requests:
            threads = torch.get_num_threads()
            alone = threads > 1 and not fetcher.is_tensors
            if alone:  # as in a worker: an image's mean depends on the number of threads
                torch.set_num_threads(1)
            try:
                batch = fetcher[request]
            finally:
                if alone:
                    torch.set_num_threads(threads)
            yield _nest.map_tensors(lambda t: t.pin_memory() if t.is_cpu else t, batch) if self._pin else batch

    def _arrivals(self, batches: Iterable[Any]) -> Iterator[Batch]:
        for batch in batches:
            if isinstance(batch, TreadleError):
                raise batch
            yield batch


def _roots_of(loader: DataLoader) -> dict[str, Any]:
    chain = chain_of(loader)
    sampler = chain[1] if type(chain[0]) is BatchSampler else chain[0]
    return {"dataset": loader.dataset, "collate_fn": loader.collate_fn, SAMPLER: sampler}


def _requests(stretch: Stretch, start: int, split: BatchSharding) -> Iterator[Request]:
    last = stretch.stop - 1 if stretch.ends_epoch else None
    for number in range(start, stretch.stop):
        yield Request(stretch.epoch, number, number == last, stretch.batches[number - stretch.start], split)
