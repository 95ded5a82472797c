"""A run may change its data sets and samplers. It goes as a plain loop would, and resumes on the same batches."""

import io
import itertools
import os
import queue
import random
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import processes, tiny
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    RandomSampler,
    StackDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import treadle
from treadle import _codec, _seeding
from treadle._data.changes import signatures, snapshot
from treadle._data.feeds import feed_for
from treadle._data.sampling import samplers, shuffle
from treadle._distributed.world import World
from treadle._migration.data import migrate_order
from treadle.errors import DataError, SettingError

OFFSET = 0
GENERATOR = np.random.default_rng()


class Job:
    """A trainer that notes each batch by its step, calls `change(step)` after each step, and may crash at one."""

    def __init__(self, change=None, crash=None, start=None, **options):
        self.batches = {}
        self.scored = {}

        class Changing(treadle.callbacks.Callback):
            def on_start(self, trainer):
                if start:
                    start(trainer.step)

            def on_step(self, trainer):
                if change:
                    change(trainer.step)

        def objective(model, batch):
            if model.training:
                note_batch(step_now() + 1, batch.tolist())
            else:
                note_scored(step_now(), batch.tolist())
            return model.weight.sum()

        # A resume restores what an objective holds, so this one has only the methods of the logs.
        note_batch = self.batches.__setitem__
        note_scored = self.scored.__setitem__
        options = {"checkpoint_every": 1, "run_dir": None, **options}
        self.trainer = tiny.trainer(objective=objective, callbacks=[Changing(), tiny.At(crash)], **options)
        step_now = partial(getattr, self.trainer, "step")

    def fit(self, *loaders, **length):
        self.trainer.fit(*loaders, **length)
        return list(self.batches.values())


def broken_and_resumed(make, crash, **length):
    """The training and validation batches of a run that crashes. `make()` builds its loaders and its change anew."""
    jobs = []
    for step in (crash, None):
        *loaders, change = make()
        jobs.append(Job(change, step, run_dir=f"crashed at {crash}"))
        try:
            jobs[-1].fit(*loaders, **length)
        except tiny.Crashed:
            assert step
    assert min(jobs[1].batches) == crash
    return jobs[0].batches | jobs[1].batches, jobs[0].scored | jobs[1].scored


def unbroken(make, **length):
    *loaders, change = make()
    job = Job(change)
    job.fit(*loaders, **length)
    return job.batches, job.scored


def feed_of(loader):
    return feed_for(loader, 0, World(), torch.device("cpu"), training=True)


class Scale:
    def __init__(self, factor=1):
        self.factor = factor

    def __call__(self, value):
        return value * self.factor


class Numbers(Dataset):
    """It counts, caches and opens a file as it loads, none of which is state."""

    shift = 0

    def __init__(self, count=4):
        self.count = count
        self.labels = np.arange(100)
        self.weights = torch.zeros(100, dtype=torch.int64)
        self.listed = [0] * 100
        self.options = {"extra": 0}
        self.transforms = [Scale()]
        self.loads = 0
        self.cache = {}
        self.file = None

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loads += 1
        self.cache[index] = object()
        self.file = self.file or io.StringIO()
        value = self.labels[index] + int(self.weights[index]) + self.listed[index] + self.options["extra"]
        return self.transforms[0](value + self.shift + OFFSET)


def add_to_global(_):
    global OFFSET
    OFFSET += 10


CHANGES = {
    "new attribute": lambda data: setattr(data, "shift", data.shift + 10),
    "transform": lambda data: setattr(data.transforms[0], "factor", data.transforms[0].factor + 1),
    "array in place": lambda data: data.labels.__iadd__(10),
    "tensor in place": lambda data: data.weights.add_(10),
    "list in place": lambda data: data.listed.__setitem__(3, data.listed[3] + 10),
    "dict": lambda data: data.options.update(extra=data.options["extra"] + 10),
    "global": add_to_global,
    "length": lambda data: setattr(data, "count", data.count + 2),
}


@pytest.fixture(autouse=True)
def _global_as_at_first(monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 0)


def changing(name, steps, **loading):
    globals()["OFFSET"] = 0
    data = Numbers()
    return DataLoader(data, 2, **loading), lambda step: step in steps and CHANGES[name](data)


def plain_loop(loader, change, epochs):
    batches = []
    for _ in range(epochs):
        for batch in loader:
            batches.append(batch.tolist())
            change(len(batches))
    return batches


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_the_workers_at_once_and_survives_a_crash(name):
    expected = plain_loop(*changing(name, (1, 2)), epochs=2)
    loading = {"num_workers": 1, "persistent_workers": True}
    loader, change = changing(name, (1, 2), **loading)
    assert Job(change).fit(loader, epochs=2) == expected
    for crash in (2, 4):
        batches, _ = broken_and_resumed(partial(changing, name, (1, 2)), crash, epochs=2)
        assert list(batches.values()) == expected


@pytest.mark.slow
def test_new_workers_see_even_a_change_that_is_out_of_reach(monkeypatch):
    class Reading(Numbers):
        def __getitem__(self, index):
            return int(os.environ["SIZE"])

    monkeypatch.setenv("SIZE", "0")
    job = Job(lambda step: monkeypatch.setenv("SIZE", str(step)))
    assert job.fit(DataLoader(Reading(1), num_workers=1), epochs=3) == [[0], [1], [2]]


def test_persistent_workers_last_while_nothing_changes():
    class Naming(Numbers):
        def __getitem__(self, index):
            return get_worker_info() and os.getpid()

    batches = Job(deterministic=False).fit(DataLoader(Naming(1), num_workers=1, persistent_workers=True), epochs=3)
    assert batches[0] == batches[1] == batches[2]


def test_what_loading_changes_is_not_saved_even_if_validation_shares_the_data_set():
    data = Numbers()
    train = feed_of(DataLoader(Subset(data, [0, 1]), 2))
    list(feed_for(DataLoader(data, 2), 0, World(), torch.device("cpu"), training=False).evaluation_batches(None))
    next(train.training_batches(0, 0))
    assert data.loads > 4
    assert train.state_dict() == []
    data.shift = 1
    assert [path for path, _ in train.state_dict()[0]["changes"]["values"]] == [("dataset", ".dataset", ".shift")]


def test_changes_to_validation_data_survive_a_crash():
    def make():
        val = Numbers(2)
        return DataLoader(range(2)), DataLoader(val, 99), lambda _: (CHANGES["length"](val), CHANGES["dict"](val))

    _, scored = broken_and_resumed(make, 4, epochs=2)
    assert scored == {0: [0, 1], 2: list(range(20, 26)), 4: list(range(40, 50))}


class Epochal(Dataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.epoch


class Wrapper:
    def __init__(self, *inner):
        self._parts = {"all": list(inner)}

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.tensor([value for part in self._parts["all"] for value in np.ravel(part[0])])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_set_epoch_reaches_every_wrapped_data_set(workers):
    data = Wrapper(Subset(ConcatDataset([Epochal()]), [0]), StackDataset(Epochal(), Epochal()), Epochal())
    assert Job().fit(DataLoader(data, num_workers=workers), epochs=2) == [[[0] * 4], [[1] * 4]]


class Card:
    def __init__(self, value):
        self.value = value


class Shuffling(Dataset):
    """Each epoch builds on the last, in objects that a checkpoint cannot hold, and in a number that it can."""

    def __init__(self):
        self.cards = [Card(value) for value in range(4)]
        self.raise_by = 0
        self.raised = 0

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.cards)
        self.raised += self.raise_by

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.cards[index].value + self.raised


def shuffling(raises=False, **loading):
    data = Shuffling()
    return DataLoader(ConcatDataset([data]), 2, **loading), lambda step: raises and setattr(data, "raise_by", 10 * step)


def plain_shuffling(raises):
    loader, change = shuffling(raises)
    batches = []
    for epoch in range(4):
        loader.dataset.datasets[0].set_epoch(epoch)
        for batch in loader:
            batches.append(batch.tolist())
            change(len(batches))
    return batches


@pytest.mark.slow
@pytest.mark.parametrize("raises", [False, True])
def test_set_epoch_is_called_once_an_epoch_and_a_resume_makes_up_for_the_calls(raises):
    expected = plain_shuffling(raises)
    loader, change = shuffling(raises, num_workers=2, persistent_workers=True)
    assert Job(change).fit(loader, epochs=4) == expected
    for crash in (5, 6):
        batches, _ = broken_and_resumed(partial(shuffling, raises), crash, epochs=4)
        assert list(batches.values()) == expected


def test_a_second_fit_goes_on_from_the_epoch_of_its_checkpoint():
    def crash_once(step):
        if step == 7 and not Path("crashed").exists():  # a variable would go back with the run
            Path("crashed").touch()
            raise tiny.Crashed

    data = shuffling()[0].dataset
    job = Job(crash_once, checkpoint_every=100)
    job.fit(DataLoader(data, 2), steps=3)
    with pytest.raises(tiny.Crashed):
        job.fit(DataLoader(data, 2), epochs=4)
    assert job.fit(DataLoader(data, 2), epochs=4) == plain_shuffling(raises=False)


def test_a_range_test_undoes_its_calls_of_set_epoch():
    loader, _ = shuffling()
    job = Job()
    job.trainer.find_rate(loader)
    assert job.fit(loader, epochs=4) == plain_shuffling(raises=False)


def test_what_set_epoch_makes_is_not_saved():
    feed = feed_of(shuffling()[0])
    list(itertools.islice(feed.training_batches(0, 0), 5))
    assert list(feed.state_dict()[0]) == ["set_epoch"]


def test_a_replay_leaves_the_epoch_as_it_was():
    loader = DataLoader(Epochal())
    job = Job()
    job.fit(loader, epochs=3)
    for same_data in (loader, DataLoader(loader.dataset)):
        assert job.trainer.replay(same_data, 2).batch.tolist() == [1]
        assert loader.dataset.epoch == 2


def test_evaluation_leaves_the_epoch_that_the_user_set():
    val = Epochal()
    val.set_epoch(7)
    job = Job()
    job.fit(DataLoader(range(1)), DataLoader(ConcatDataset([val])), epochs=2)
    assert job.scored == {0: [7], 1: [7], 2: [7]}
    assert job.trainer.predict(DataLoader(val), lambda model, batch: batch).tolist() == [7]


def size_in(args):
    return args.size


class Configured(Dataset):
    def __init__(self):
        self.args = Namespace(size=0, step=0)
        self.losses = np.zeros(100)

    def record(self, step):
        self.args.step = step
        self.losses[step] = 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([size_in(self.args), os.getpid()])


def test_workers_start_again_only_for_a_change_that_loading_may_read():
    def change(step):
        data.record(step)
        data.args.size = int(step >= 2)

    data = Configured()
    batches = Job(change, deterministic=False).fit(DataLoader(data, num_workers=1), epochs=1)
    sizes, workers = zip(*(row for (row,) in batches), strict=True)
    assert sizes == (0, 0, 1, 1)
    assert workers[0] == workers[1] != workers[2] == workers[3]


def test_a_look_at_much_data_hashes_little_and_walks_nothing(monkeypatch):
    def crc32(data):
        hashed.append(memoryview(data).nbytes)
        return 0

    def walk(*arguments):
        walks.append(arguments)
        return real_walk(*arguments)

    hashed = []
    walks = []
    real_walk = snapshot.walk_slots
    data = ConcatDataset([Numbers() for _ in range(300)])
    data.large = [[[0]] + [list(range(300))] * 200_000, set(range(100_000)), *[np.zeros(2**22)] * 8]
    monkeypatch.setattr(signatures, "zlib", Namespace(crc32=crc32))
    monkeypatch.setattr(snapshot, "walk_slots", walk)
    feed = feed_of(DataLoader(data))
    hashed.clear()
    walks.clear()
    assert feed.state_dict() == []
    assert sum(hashed) < 2**22
    assert len(hashed) < 2000
    assert not walks
    data.datasets[299].options["extra"] = 1
    assert len(feed.state_dict()[0]["changes"]["values"]) == 1


def test_a_length_that_follows_set_epoch_is_honoured():
    class Growing(Epochal):
        def __len__(self):
            return self.epoch + 2

    assert Job().fit(DataLoader(Growing(), 9, num_workers=1), epochs=2) == [[0, 0], [1, 1, 1]]


def swapping():
    data = Numbers()
    return data, lambda step: step >= 1 and data.transforms.__setitem__(0, Scale(5))


def test_a_new_object_must_be_put_back_after_a_resume():
    data, swap = swapping()
    with pytest.raises(tiny.Crashed):
        Job(swap, crash=3, run_dir="run").fit(DataLoader(data, 2), epochs=2)
    data, swap = swapping()
    with pytest.raises(SettingError, match=r"dataset.transforms\[0\].factor was 5, and is 1.*on_start"):
        Job(swap, run_dir="run").fit(DataLoader(data, 2), epochs=2)
    data, swap = swapping()
    assert Job(swap, start=swap, run_dir="run").fit(DataLoader(data, 2), epochs=2) == [[0, 5], [10, 15]]


@pytest.mark.slow
@pytest.mark.parametrize("new_loaders", [False, True])
@pytest.mark.parametrize("crash", [None, 2, 3, 4])
def test_what_the_script_changes_between_two_fits_counts_once(crash, new_loaders):
    def script(crash):
        data = Numbers(1)
        job = Job(lambda _: CHANGES["new attribute"](data), crash, run_dir="run")
        loaders = DataLoader(data), DataLoader(data)
        try:
            job.fit(*loaders, epochs=2)
            data.shift += 1000
            job.fit(*((DataLoader(data), DataLoader(data)) if new_loaders else loaders), epochs=4)
        except tiny.Crashed:
            return job.batches | script(None)
        return job.batches

    assert list(script(crash).values()) == [[0], [10], [1020], [1030]]


def test_a_second_fit_undoes_what_a_crashed_one_changed_after_its_checkpoint():
    def change(step):
        CHANGES["array in place"](data)
        if step == 3 and not Path("crashed").exists():  # a variable would go back with the run
            Path("crashed").touch()
            raise tiny.Crashed

    data = Numbers(1)
    loader = DataLoader(data)
    job = Job(change, checkpoint_every=100)
    with pytest.raises(tiny.Crashed):
        job.fit(loader, epochs=4)
    assert job.fit(loader, epochs=4) == [[0], [10], [20], [30]]


class Mining:
    """Goes through the samples by their scores, and by how many epochs it has drawn."""

    def __init__(self):
        self.scores = np.arange(6.0)
        self.epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(np.roll(np.argsort(self.scores), self.epochs))


def mining(**loading):
    sampler = Mining()
    return DataLoader(range(6), 2, sampler=sampler, **loading), lambda step: sampler.scores.put(step % 5, -step)


def weighted():
    sampler = WeightedRandomSampler([1] * 6, 6)
    return DataLoader(range(6), 2, sampler=sampler), lambda step: sampler.weights.copy_(torch.eye(6)[step % 6])


def continuing():
    class Continuing:
        stream = None

        def __iter__(self):
            self.stream = self.stream or (index for index in itertools.count())
            return itertools.islice(self.stream, 6)

    return DataLoader(range(99), 2, sampler=Continuing()), lambda step: None


def out_of_reach():
    class Listening:
        def __iter__(self):
            return iter([int(Path("told").read_text()) + index for index in range(6)])

    Path("told").write_text("0")
    return DataLoader(range(99), 2, sampler=Listening()), lambda step: Path("told").write_text(str(step))


@pytest.mark.slow
def test_an_epoch_is_drawn_when_a_plain_loop_would_draw_it():
    loader, change = mining(num_workers=1, persistent_workers=True)
    assert Job(change).fit(loader, epochs=3) == plain_loop(*mining(), epochs=3)
    assert Job().fit(continuing()[0], epochs=2) == plain_loop(*continuing(), epochs=2)
    loader, change = weighted()
    batches = Job(change, start=change).fit(loader, epochs=2)
    assert batches == [[0, 0]] * 3 + [[3, 3]] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "crash"),
    [(mining, 2), (mining, 4), (mining, 6), (weighted, 3), (weighted, 5), (out_of_reach, 5), (continuing, 5)],
)
def test_a_sampler_that_depends_on_training_resumes(make, crash):
    assert broken_and_resumed(make, crash, epochs=3) == unbroken(make, epochs=3)


def test_a_sampler_that_shuffles_its_lists_in_place_is_not_disturbed_by_being_measured():
    class Turning:
        def __init__(self):
            self.groups = {name: list(range(10)) for name in range(70)}

        def __iter__(self):
            for group in self.groups.values():
                group.append(group.pop(0))
            return iter(self.groups[69][:2])

    assert Job().fit(DataLoader(range(10), 2, sampler=Turning()), epochs=3) == [[1, 2], [2, 3], [3, 4]]


def test_a_sampler_that_is_fed_by_a_queue_loses_no_index():
    class Fed:
        def __init__(self):
            self.waiting = queue.Queue()
            for index in range(99):
                self.waiting.put(index)

        def __len__(self):
            return 2

        def __iter__(self):
            return iter([self.waiting.get(), self.waiting.get()])

    job = Job(schedule=treadle.schedules.cosine())
    assert job.fit(DataLoader(range(99), 2, sampler=Fed()), epochs=3) == [[0, 1], [2, 3], [4, 5]]


def test_a_sampler_may_set_the_data_set_for_an_epoch_but_not_for_a_batch():
    class Scaling:
        def __init__(self, data, shifts):
            self.data = data
            self.shifts = shifts

        def __iter__(self):
            for index, shift in enumerate(self.shifts):
                self.data.shift = shift
                self.data[index]  # which counts and caches
                yield [index]

    def fit(shifts):
        data = Numbers()
        return Job().fit(DataLoader(data, batch_sampler=Scaling(data, shifts)), epochs=1)

    assert fit([10, 10, 10]) == [[10], [11], [12]]
    with pytest.raises(SettingError, match=r"sets dataset.shift from batch to batch.*\(index, value\)"):
        fit([10, 20, 30])


class Offsets(Dataset):
    def __len__(self):
        return 9_000_000_000

    def __getitem__(self, index):
        return index


class Endless:
    base = 0

    def __iter__(self):
        while True:
            yield self.base + random.randrange(1000)


HUGE = {
    "replacement": lambda: {"sampler": RandomSampler(Offsets(), replacement=True)},
    "shuffled": lambda: {"shuffle": True},
    "in order": lambda: {},
    "endless": lambda: {"sampler": Endless()},
    "iterator": lambda: {"sampler": (index for index in itertools.count())},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HUGE)
def test_a_huge_or_endless_order_starts_and_resumes(name, monkeypatch):
    def make():
        return DataLoader(Offsets(), 4, **HUGE[name]()), None

    expected = unbroken(make, steps=6)
    assert len({tuple(batch) for batch in expected[0].values()}) == 6
    monkeypatch.setattr(samplers, "_CHUNK_SAMPLES", 8)
    assert broken_and_resumed(make, 3, steps=6) == broken_and_resumed(make, 4, steps=6) == expected


@pytest.mark.slow
@pytest.mark.parametrize("crash", [2, 5, 10])
def test_an_endless_sampler_that_is_changed_resumes(crash, monkeypatch):
    def make():
        sampler = Endless()
        return DataLoader(Offsets(), 4, sampler=sampler), lambda step: setattr(sampler, "base", 1000 * step)

    monkeypatch.setattr(samplers, "_CHUNK_SAMPLES", 8)
    expected = unbroken(make, steps=12)
    assert min(expected[0][12]) >= 8000
    assert broken_and_resumed(make, crash, steps=12) == expected


def test_a_long_epoch_that_cannot_be_drawn_again_is_refused(monkeypatch):
    class Listening:
        def __iter__(self):
            return (index + int(Path("told").read_text()) for index in itertools.count())

    def make():
        Path("told").write_text("0")
        return DataLoader(Offsets(), 4, sampler=Listening()), lambda step: Path("told").write_text(str(step))

    monkeypatch.setattr(samplers, "_CHUNK_SAMPLES", 8)
    with pytest.raises(SettingError, match="depends on something that is not saved"):
        broken_and_resumed(make, 6, steps=9)


def test_a_long_epoch_is_what_the_sampler_gives_in_one_go_and_its_whole_digest_is_known(monkeypatch):
    class Long:
        def __iter__(self):
            return (int(torch.randint(99, ())) + np.random.randint(99) + random.randrange(99) for _ in range(40))

    _seeding.reseed((0, "order", 0))
    indices = list(Long())
    expected = [indices[start : start + 4] for start in range(0, 40, 4)]
    monkeypatch.setattr(samplers, "_CHUNK_SAMPLES", 8)
    loader = DataLoader(range(300), 4, sampler=Long())
    assert Job().fit(loader, epochs=1) == expected
    feed = feed_of(loader)
    stored = f"first epoch {_codec.digest(repr(expected))}"
    assert migrate_order(stored, feed.describe_order) == feed.describe()["order"]
    assert migrate_order("first epoch 000000000000", feed.describe_order) == "first epoch 000000000000"


@pytest.mark.parametrize("size", [2, 1000, 1025])
def test_a_shuffle_that_is_not_listed_gives_each_sample_once(size, monkeypatch):
    monkeypatch.setattr(shuffle, "MAX_SHUFFLE_IN_MEMORY", 1)
    first, second = ([i for batch in shuffle.ComputedBatches(size, (0, n), 64, False) for i in batch] for n in (0, 1))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size == 2 or abs(np.corrcoef([first, second, range(size)])[np.triu_indices(3, 1)]).max() < 0.15


class Halving:
    """Epochs of 8, 4, 2 and 1 batches, by its own count."""

    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(np.arange(8).reshape(16 >> self.epochs, -1).tolist())


class ToldHalving:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8 >> self.epoch

    def __iter__(self):
        return iter(np.arange(8).reshape(len(self), -1).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("sampler_class", [Halving, ToldHalving])
def test_the_steps_of_uneven_epochs_are_counted_and_a_schedule_ends_on_the_last(sampler_class):
    loader = DataLoader(range(8), batch_sampler=sampler_class())
    feed = feed_of(loader)
    assert [feed.steps_in(epochs) for epochs in (0, 0.5, 1, 2.5, 4)] == [0, 4, 8, 13, 15]
    assert vars(loader.batch_sampler) == {}
    assert len(Job(schedule=treadle.schedules.cosine(), run_dir="uneven").fit(loader, epochs=3)) == 14
    Job(schedule=treadle.schedules.cosine(), run_dir="even").fit(DataLoader(range(14)), epochs=1)
    assert tiny.logged("uneven", "lr") == tiny.logged("even", "lr")


def test_the_steps_in_epochs_follow_a_data_set_that_grows():
    data = Numbers(2)
    feed = feed_of(DataLoader(data))
    assert feed.steps_in(3) == 6
    batches = feed.training_batches(0, 0)
    next(batches)
    data.count = 5
    assert feed.steps_in(3) == 12
    assert [next(batches).ends_epoch for _ in range(3)] == [True, False, False]
    resumed = feed_of(DataLoader(Numbers(2)))
    resumed.load_state_dict(feed.state_dict())
    assert resumed.steps_in(3) == 12


class Drawing(Dataset):
    def __init__(self, draw=None):
        self.draw = draw

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return float(self.draw())


class DrawingLate(Drawing):
    def __getitem__(self, index):
        self.draw = self.draw or random.Random().random
        return self.draw()


def in_a_closure():
    generator = torch.Generator()
    generator.seed()
    return lambda: torch.rand((), generator=generator)


def give_generator(worker):
    get_worker_info().dataset.draw = np.random.default_rng(worker).random


HOLDERS = {
    "method": lambda: {"dataset": Drawing(np.random.RandomState().rand)},
    "closure": lambda: {"dataset": Drawing(in_a_closure())},
    "global": lambda: {"dataset": Drawing(lambda: GENERATOR.random())},
    "made late": lambda: {"dataset": DrawingLate()},
    "collate": lambda: {
        "dataset": range(4),
        "collate_fn": partial(lambda rng, rows: torch.tensor(rng.random(len(rows))), np.random.default_rng()),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HOLDERS)
def test_a_generator_of_the_data_sets_own_is_seeded_for_each_sample(name):
    def make(workers=0):
        return DataLoader(batch_size=2, num_workers=workers, **HOLDERS[name]()), None

    batches, _ = unbroken(partial(make, 2), epochs=2)
    assert len({value for batch in batches.values() for value in batch}) == 8
    assert broken_and_resumed(make, 2, epochs=2)[0] == batches


class DrawingSeveral(Drawing):
    def __init__(self, *generators):
        self.generators = generators

    def __getitem__(self, index):
        is_torch = isinstance(self.generators[0], torch.Generator)
        return torch.tensor(
            [torch.rand((), generator=generator) if is_torch else generator.random() for generator in self.generators]
        )


SEEDED = [np.random.default_rng, np.random.RandomState, random.Random, lambda s: torch.Generator().manual_seed(s)]


def first_draws(*generators, **loading):
    return (
        next(feed_of(DataLoader(DrawingSeveral(*generators), 4, **loading)).training_batches(0, 0))
        .micro_batches[0]
        .data.T.tolist()
    )


@pytest.mark.parametrize("make_generator", SEEDED)
def test_generators_with_one_seed_draw_alike_and_another_seed_counts(make_generator):
    image, mask, other = first_draws(make_generator(42), make_generator(42), make_generator(1))
    assert image == mask != other
    assert first_draws(make_generator(42), make_generator(42), make_generator(1), num_workers=1) == [image, mask, other]
    assert first_draws(make_generator(43)) != [image]


@pytest.mark.parametrize("make_generator", SEEDED[:3])
def test_generators_without_a_seed_follow_the_runs(make_generator):
    first, second = first_draws(make_generator(), make_generator())
    assert first != second
    assert first_draws(make_generator(), make_generator()) == [first, second]


def test_a_resume_keeps_the_seed_that_the_run_began_with():
    def make():
        return DataLoader(DrawingSeveral(random.Random(next(seeds)))), None

    seeds = iter([1, 1, 2])
    assert unbroken(make, epochs=1) == broken_and_resumed(make, 3, epochs=1)


def test_a_generator_that_is_made_again_in_each_process_is_seeded():
    class Masking:
        process = None

        def __call__(self, rows):
            if self.process != os.getpid():
                self.process = os.getpid()
                self.generator = np.random.default_rng(1)
            return torch.tensor(self.generator.random(len(rows)))

    collate = Masking()
    for workers in (0, 2):
        batches = Job().fit(DataLoader(range(4), collate_fn=collate, num_workers=workers), epochs=1)
        assert len({value for (value,) in batches}) == 4


def test_a_generator_from_worker_init_fn_is_seeded_too():
    one, two = (
        Job().fit(DataLoader(Drawing(), num_workers=n, worker_init_fn=give_generator), epochs=1) for n in (1, 2)
    )
    assert one == two
    assert len({value for (value,) in one}) == 4


def test_loading_leaves_a_generator_that_the_script_shares_as_it_was():
    generator = np.random.default_rng(0)
    Job().fit(DataLoader(Drawing(generator.random)), epochs=1)
    assert generator.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_that_cannot_be_repeated_are_refused(workers):
    loader = DataLoader(Drawing(lambda: np.random.default_rng().random()), 4, num_workers=workers)
    with pytest.raises(DataError, match=r"Drawing gave two results.*treadle\.rng.*deterministic=False"):
        Job().fit(loader, epochs=1)
    assert len(Job(deterministic=False).fit(loader, epochs=1)) == 1


def _on_each_rank():
    rank = int(os.environ["RANK"])
    with pytest.raises(SettingError, match="content of the data set"):
        Job().fit(DataLoader(TensorDataset(torch.full((4,), rank)), 2), epochs=1)

    def make():
        data = Numbers(2)
        return DataLoader(data, 2), lambda _: setattr(data, "shift", data.shift + 10 + 90 * rank)

    batches, _ = broken_and_resumed(make, 3, epochs=3)
    loader, change = weighted()
    with pytest.raises(SettingError, match="different batches in epoch 2"):
        Job(lambda step: change(step + rank), run_dir="apart").fit(loader, epochs=2)
    return list(batches.values())


@pytest.mark.slow
def test_each_rank_gets_its_own_changes_back_and_ranks_that_disagree_are_refused():
    assert processes.results_on(2, _on_each_rank) == [[[0], [10], [20]], [[1], [101], [201]]]
