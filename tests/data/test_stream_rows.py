"""A stream loses no row and repeats none: at a resume, over workers and over processes."""

import gc
import itertools
import multiprocessing
import os
import random
import threading
from contextlib import closing, suppress

import numpy as np
import pytest
import torch
from support import tiny
from support.processes import on_ranks, results_on
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from treadle import _codec, _seeding
from treadle._data.streams import reader
from treadle._data.streams.stream import StreamFeed
from treadle._distributed.world import World
from treadle._migration.data import migrate_stream_states
from treadle.errors import SettingError, TreadleWarning


def trainer_that_notes(seen, folder="run", **options):
    def objective(model, batch):
        ids = batch["id"] if isinstance(batch, dict) else batch
        if model.training:
            seen.extend(ids.tolist())
        return {"mean": model.weight.sum() * 0 + ids.float().mean()}

    return tiny.trainer(objective=objective, run_dir=folder, **options)


def rows_trained_on(make_stream, folder="run", pauses=(), epochs=2, **options):
    """Each pause ends an attempt, and the next is given a new stream."""
    seen = []
    for pause in [*pauses, None]:
        with closing(trainer_that_notes(seen, folder).fit_steps(make_stream(), epochs=epochs, **options)) as steps:
            for values in steps:
                if values["step"] == pause:
                    break
    return seen


def pause_at(step, stream, **options):
    seen = []
    with closing(trainer_that_notes(seen).fit_steps(stream, **{"epochs": 2, **options})) as steps:
        list(itertools.islice(steps, step))
    return seen


def hugging_face(rows=24):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"id": range(rows)}).to_iterable_dataset(4)


class Counting(IterableDataset):
    """Its state is exact. `reads` counts the rows that all instances have made."""

    reads = 0

    def __init__(self, rows=24):
        self.rows = rows
        self.position = 0

    def __iter__(self):
        while self.position < self.rows:
            Counting.reads += 1
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class HoldingBack(Counting):
    """The first row comes last, so a restored copy differs only in the last batch."""

    def __iter__(self):
        held = []
        for row in super().__iter__():
            if row == 0:
                held.append(row)
            else:
                yield row
        yield from held


class OwnGenerator(IterableDataset):
    def __init__(self, seed=0):
        self.generator = random.Random(seed)

    def __iter__(self):
        return iter(self.generator.sample(range(24), 24))


class Unsharded(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(24), 24))


class Sharded(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 24, worker.num_workers) if worker else range(24))


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


RESUMABLE = {
    "datasets": lambda: DataLoader(hugging_face(), 4),
    "shuffled datasets": lambda: DataLoader(hugging_face().shuffle(seed=1, buffer_size=8), 4),
    "torchdata over shuffled datasets": lambda: StatefulDataLoader(hugging_face().shuffle(seed=1, buffer_size=8), 4),
    "torchdata with workers": lambda: StatefulDataLoader(
        hugging_face().shuffle(seed=1, buffer_size=8), 4, num_workers=2
    ),
    "torchdata that shuffles": lambda: StatefulDataLoader(range(24), 4, shuffle=True),
    "a late loss": lambda: DataLoader(HoldingBack(), 4),
    "its own generator": lambda: DataLoader(OwnGenerator(), 4),
    "the loader's generator": lambda: DataLoader(
        Unsharded(), 4, num_workers=1, generator=torch.Generator().manual_seed(0)
    ),
    "persistent workers": lambda: DataLoader(Unsharded(), 4, num_workers=1, persistent_workers=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_resume_trains_on_the_rows_of_the_unbroken_run(name):
    def make_stream():
        torch.manual_seed(0)
        return RESUMABLE[name]()

    unbroken = rows_trained_on(make_stream, "whole")
    assert sorted(unbroken) == sorted([*range(24)] * 2)
    assert rows_trained_on(make_stream, pauses=(2, 6, 8)) == unbroken


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_a_data_set_whose_state_is_exact_goes_on_from_it(loader):
    pause_at(4, loader(Counting(), 4), epochs=1)
    Counting.reads = 0
    assert rows_trained_on(lambda: loader(Counting(), 4), epochs=1) == list(range(16, 24))
    assert Counting.reads == 8


def test_a_long_stream_in_workers_is_read_again_from_a_milestone_only(monkeypatch, tmp_path):
    class Logged(Counting):
        def __iter__(self):
            for row in super().__iter__():
                (tmp_path / f"read-{row}").touch()
                yield row

    monkeypatch.setattr(reader, "_MIN_READS_BETWEEN_MILESTONES", 4)
    pause_at(18, StatefulDataLoader(Logged(), 1, num_workers=1), epochs=1)
    for row in range(12):
        (tmp_path / f"read-{row}").unlink()
    assert rows_trained_on(lambda: StatefulDataLoader(Logged(), 1, num_workers=1), epochs=1) == list(range(18, 24))
    assert not any((tmp_path / f"read-{row}").exists() for row in range(12))


def test_a_trial_of_the_objective_does_not_put_an_own_generator_out_of_step():
    def fit(folder, at):
        seen = []
        trainer = trainer_that_notes(seen, folder, monitor="train/mean", callbacks=[tiny.At(at)], checkpoint_every=1)
        with suppress(tiny.Crashed):
            trainer.fit(DataLoader(OwnGenerator(), 4), epochs=1)
        return seen

    fit("run", 3)
    assert fit("run", None) == fit("whole", None)[-16:]


def negated(rows):
    return -torch.tensor(rows)


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 6])
@pytest.mark.parametrize(
    ("make_first", "make_other"),
    [
        (lambda: list(torch.arange(24).view(6, 4)), lambda: list(torch.arange(1, 25).view(6, 4))),
        (lambda: DataLoader(OwnGenerator(0), 4), lambda: DataLoader(OwnGenerator(1), 4)),
        (lambda: DataLoader(Counting(), 4), lambda: DataLoader(Counting(), 4, collate_fn=negated)),
    ],
)
def test_other_batches_are_refused_until_the_user_accepts_them(make_first, make_other, step):
    pause_at(step, make_first())
    with pytest.raises(SettingError, match=r"(does not give the batches|other data).*accept_changes=True"):
        rows_trained_on(make_other)
    assert len(rows_trained_on(make_other, accept_changes=True)) == 48 - 4 * step


@pytest.mark.parametrize(("make_stream", "cause"), [(list, "other data"), (iter, "stream begins with another batch")])
def test_a_finished_run_is_not_taken_for_one_on_another_stream(make_stream, cause):
    def rows_from(start):
        return rows_trained_on(lambda: make_stream(torch.arange(start, start + 24).view(6, 4)), epochs=1)

    rows_from(0)
    assert rows_from(0) == []
    with pytest.raises(SettingError, match=f"{cause}.*accept_changes=True"):
        rows_from(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")
@pytest.mark.parametrize("workers", [0, 3])
def test_another_number_of_workers_begins_with_the_next_epoch(workers):
    seen = pause_at(3, DataLoader(Sharded(), 4, num_workers=2))
    seen += rows_trained_on(lambda: DataLoader(Sharded(), 4, num_workers=workers))
    loaders = [DataLoader(Sharded(), 4, num_workers=count) for count in (2, workers)]
    assert seen == [row for loader in loaders for batch in loader for row in batch.tolist()]


def test_workers_that_do_not_split_a_data_set_give_each_sample_once():
    with pytest.warns(TreadleWarning, match="2 workers give the same samples, so it is read by one"):
        (row,) = trainer_that_notes(seen := []).fit(*[DataLoader(Unsharded(), 4, num_workers=2)] * 2, epochs=1)
    assert sorted(seen) == list(range(24))
    assert row["val/samples"] == 24


class FromGenerator(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.rand(8).tolist(),
        lambda: np.random.rand(8).tolist(),
        lambda: [0] * 8,
        lambda: [0, 1, 2, 3, *[get_worker_info().id] * 4],
    ],
)
def test_workers_that_give_samples_of_their_own_are_all_kept(make):
    assert len(rows_trained_on(lambda: DataLoader(FromGenerator(make), 4, num_workers=2), epochs=1)) == 16


def test_workers_that_each_give_a_data_sets_whole_length_are_named():
    class ByWorker(IterableDataset):
        def __len__(self):
            return 100

        def __iter__(self):
            return iter(random.sample(range(100), 100))

    with pytest.warns(UserWarning) as caught:
        trainer_that_notes([]).evaluate(DataLoader(ByWorker(), 4, num_workers=2))
    assert any("Each of the 2 workers has read all 100" in str(warning.message) for warning in caught)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
def test_no_worker_outlives_a_pause_and_the_loader_serves_its_user_as_before(loader_class, persistent):
    before = set(multiprocessing.active_children())
    loader = loader_class(Sharded(), 4, num_workers=1, persistent_workers=persistent)
    pause_at(2, loader)
    assert set(multiprocessing.active_children()) <= before
    rows_trained_on(lambda: loader)
    assert torch.cat(list(loader)).tolist() == list(range(24))
    loader._iterator = None  # the workers of the loop above
    loader = None
    gc.collect()
    gc.collect()
    assert set(multiprocessing.active_children()) <= before


SEEDED_DRAWS = {
    "torch": (torch.manual_seed, lambda: torch.rand(()).item()),
    "numpy": (np.random.seed, np.random.random),
    "random": (random.seed, random.random),
}


@pytest.mark.parametrize("name", SEEDED_DRAWS)
def test_a_seed_that_a_stream_sets_holds_for_all_its_batches(name):
    def draws():
        seed, draw = SEEDED_DRAWS[name]
        seed(100)
        for _ in range(12):
            yield int(1e6 * draw())

    assert rows_trained_on(lambda: DataLoader(FromGenerator(draws), 4), pauses=(2,)) == list(draws()) * 2


def test_a_run_of_the_first_release_keeps_its_seed_for_each_batch():
    def draw_of(number):
        _seeding.reseed((0, "train stream", 0, number))
        return random.random()

    states = migrate_stream_states([None])
    for number in (1, 2):
        resumed = feed(DataLoader(FromGenerator(lambda: (random.random() for _ in range(4))), 1))
        resumed.load_state_dict(states)
        assert rows_of(resumed.training_batches(0, number), 1) == [draw_of(number)]
        states = resumed.state_dict()


def test_a_stream_may_write_each_batch_over_the_last():
    class Reusing:
        def __iter__(self):
            batch = {"id": torch.empty(4, dtype=torch.int64)}
            for start in range(0, 24, 4):
                torch.arange(start, start + 4, out=batch["id"])
                yield batch

    assert rows_trained_on(Reusing, epochs=1) == list(range(24))


def test_set_epoch_reaches_a_wrapped_data_set():
    class ByEpoch(IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    assert rows_trained_on(lambda: DataLoader(Wrapper(Wrapper(ByEpoch()) + ByEpoch()), 2)) == [0, 0, 1, 1]


def feed(loader, training=True):
    return StreamFeed(loader, 0, World(), training=training)


def rows_of(batches, count):
    return [row for batch in itertools.islice(batches, count) for row in batch.micro_batches[0].data.tolist()]


def test_the_state_is_the_last_given_batchs_while_a_fetch_stalls_and_after_it_is_abandoned():
    class Stalling(Counting):
        def __iter__(self):
            for row in super().__iter__():
                if row == 13:
                    states.append(loop.stream.state_dict())
                    raise KeyboardInterrupt
                yield row

    states = []
    loop = threading.local()  # nothing in it counts as a part of the data set
    first = loop.stream = feed(DataLoader(Stalling(), 4))
    batches = first.training_batches(0, 0)
    assert rows_of(batches, 2) == list(range(8))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    for state in [*states, first.state_dict()]:
        second = feed(DataLoader(Counting(), 4))
        second.load_state_dict(_codec.decode(*_codec.encode(state)))
        assert rows_of(second.training_batches(0, 2), 4) == list(range(8, 24))


@pytest.mark.parametrize("dataset", [Counting, HoldingBack])
def test_a_bare_state_of_the_first_release_resumes(dataset):
    rows = iter(original := dataset())
    expected = list(dataset())[8:]
    list(itertools.islice(rows, 8))
    for states in ([original.state_dict()], [None], []):
        resumed = feed(DataLoader(dataset(), 4))
        resumed.load_state_dict(migrate_stream_states(states))
        assert rows_of(resumed.training_batches(0, 2), 4) == expected


def test_another_validation_stream_is_refused_but_not_one_that_shuffles_itself():
    def resume(before, after):
        first = feed(before, training=False)
        first.load_state_dict([])
        list(first.evaluation_batches(None))
        second = feed(after, training=False)
        second.load_state_dict(first.state_dict())
        return len(list(second.evaluation_batches(None)))

    assert resume(DataLoader(Counting(), 4), DataLoader(Counting(), 4)) == 6
    assert resume(DataLoader(OwnGenerator(0), 4), DataLoader(OwnGenerator(1), 4)) == 6
    with pytest.raises(SettingError, match="validation stream begins with another batch"):
        resume(DataLoader(Counting(), 4), DataLoader(HoldingBack(), 4))


def test_a_wrong_length_gives_way_to_the_count():
    class Boasting(Counting):
        def __len__(self):
            return 40

    stream = feed(DataLoader(Boasting(), 4))
    assert stream.steps_in(3) == 30
    rows_of(stream.training_batches(0, 0), 6)
    assert [stream.steps_in(epochs) for epochs in (0.5, 1, 2.5)] == [3, 6, 15]
    assert feed(DataLoader(Counting(), 4)).steps_in(1) is None


def _fit_whole_stream(folder, crash_at=None):
    trainer = tiny.trainer(run_dir=folder, checkpoint_every=1, callbacks=[tiny.At(crash_at)])
    with suppress(tiny.Crashed):
        trainer.fit(list(tiny.loader(14, 4)), epochs=2)
    return [row["train/samples"] for row in trainer.history], trainer.model.weight.tolist()


@pytest.mark.slow
def test_ranks_that_read_the_same_stream_give_one_processs_result_on_any_number():
    _, expected = _fit_whole_stream("alone")
    _fit_whole_stream("run", 3)
    results_on(2, _fit_whole_stream, "run", 6)
    for samples, weights in results_on(3, _fit_whole_stream, "run"):
        assert samples == [14, 14]
        assert torch.allclose(torch.tensor(weights), torch.tensor(expected), atol=1e-6)


def _fit_own_part(lengths, crash_at=None, **options):
    rank = int(os.environ.get("RANK", 0))
    batches = list(DataLoader(tiny.points(4 * (lengths[rank] or 1), seed=rank), 4))
    stream = itertools.cycle(batches) if lengths[rank] is None else batches[: lengths[rank]]
    trainer = tiny.trainer(checkpoint_every=1 if crash_at else "1h", callbacks=[tiny.At(crash_at)])
    with suppress(tiny.Crashed):
        trainer.fit(stream, epochs=1, **options)
    return trainer.model.weight.tolist()


@pytest.mark.slow
def test_ranks_that_have_run_out_add_nothing_to_the_update():
    model = tiny.linear()
    optimizer = tiny.sgd(model)
    parts = [list(DataLoader(tiny.points(4 * count, seed=rank), 4)) for rank, count in ((1, 3), (2, 1))]
    for shares in itertools.zip_longest(*parts):
        inputs, targets = map(torch.cat, zip(*filter(None, shares), strict=True))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert torch.allclose(torch.tensor(results_on(3, _fit_own_part, (0, 3, 1))[0]), model.weight, atol=1e-6)


def _fit_endless_part():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle._data.streams.sharding._SPARE_BATCHES", 5)
        _fit_own_part((2, None))


@pytest.mark.slow
def test_an_endless_stream_on_one_rank_is_refused():
    _, errors = on_ranks(2, _fit_endless_part)
    assert all("rank 1 seems endless" in str(error) for error in errors)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")
def test_split_streams_resume_on_another_number_of_processes_only_when_accepted():
    results_on(2, _fit_own_part, (4, 4), 3)
    with pytest.raises(SettingError, match=r"read by 2 process.*accept_changes=True"):
        _fit_own_part((4,))
    _fit_own_part((4,), accept_changes=True)
    assert len(tiny.logged()) == 2 + 4
