"""Reading a DataLoader: each argument is honoured or refused, and batches follow from the seed and the position."""

import itertools
import random
import time
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import tiny
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import treadle
from treadle import _nest, _seeding
from treadle.errors import DataError, SettingError


class FromFunction(Dataset):
    def __init__(self, make, count=8):
        self.make = make
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def batches(loader, epochs=2, stop=None, **options):
    """The training batches, as lists."""
    seen = []

    def objective(model, batch):
        seen.append(_nest.map_tensors(torch.Tensor.tolist, batch))
        return model.weight.sum()

    steps = tiny.trainer(objective=objective, **{"run_dir": None, **options}).fit_steps(loader, epochs=epochs)
    for values in steps:
        if values["step"] == stop:
            steps.close()
    return seen


def draws(index):
    return torch.tensor([index, torch.rand(()), np.random.rand(), random.random(), treadle.rng().random()])


def test_the_seed_derivation_and_the_permutation_are_pinned():
    assert _seeding.derive_seeds((0, "step", 1, 0))[0] == 13463413546086847688
    assert _seeding.permutation(10, (0, "order", 0)).tolist() == [5, 9, 7, 3, 6, 2, 0, 1, 8, 4]
    assert batches(DataLoader(FromFunction(lambda i: i + random.random()), 2, shuffle=True), 1)[0] == [
        5.374976113914986,
        7.686768774179958,
    ]


def test_libraries_epochs_and_seeds_share_no_stream():
    def values(seed):
        return [
            value
            for batch in batches(DataLoader(FromFunction(draws), 4), seed=seed)
            for row in batch
            for value in row[1:]
        ]

    drawn_values = values(0) + values(1)
    assert len(set(drawn_values)) == len(drawn_values) == 128


def test_a_shuffle_is_even_and_new_each_epoch():
    firsts = np.bincount([_seeding.permutation(5, (0, "order", epoch))[0] for epoch in range(5000)])
    assert firsts.min() > 900
    one, two = batches(DataLoader(range(20), 20, shuffle=True))
    assert sorted(one) == sorted(two) == list(range(20))
    assert one != two


@pytest.mark.slow
@pytest.mark.parametrize(
    "dataset",
    [
        FromFunction(draws),
        Subset(FromFunction(draws), [7, 1, 2, 3, 5]),
        FromFunction(lambda i: draws(i) if i == 5 else torch.zeros(5)),
    ],
)
def test_workers_and_micro_batches_change_no_sample(dataset):
    def rows(workers, **options):
        return [
            row
            for batch in batches(DataLoader(dataset, 3, shuffle=True, num_workers=workers), **options)
            for row in batch
        ]

    assert rows(0) == rows(2) == rows(0, micro_batch=2)


def test_a_sample_drawn_twice_is_augmented_in_two_ways():
    (batch,) = batches(DataLoader(FromFunction(draws), 2, sampler=[3, 3]), 1)
    assert batch[0][0] == batch[1][0] == 3
    assert batch[0][1:] != batch[1][1:]


class InPlace:
    """Carries its last order, a counter and an unseeded generator from epoch to epoch, and has no length."""

    def __init__(self):
        self.order = list(range(8))
        self.epoch = 0
        self.rng = np.random.default_rng()

    def __iter__(self):
        self.rng.shuffle(self.order)
        self.epoch += 1
        width = 2 + self.epoch % 2
        return (self.order[start : start + width] for start in range(0, 8, width))


class Rolling:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(8), self.epoch))


LOADERS = {
    "weighted": lambda: {"batch_size": 3, "sampler": WeightedRandomSampler([0, 1, 1, 1, 5, 5, 5, 5], 9)},
    "subset": lambda: {"batch_size": 2, "sampler": SubsetRandomSampler([1, 2, 4, 5, 7], torch.Generator())},
    "replacement": lambda: {"batch_size": 3, "sampler": RandomSampler(range(8), True, 7)},
    "own sampler": lambda: {"batch_size": 3, "sampler": Rolling()},
    "own batch sampler": lambda: {"batch_sampler": InPlace()},
    "random collate": lambda: {"batch_size": 3, "collate_fn": lambda rows: torch.stack(rows) * random.random()},
    "drop_last": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "ready-made": lambda: {"batch_size": None, "shuffle": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADERS)
def test_any_sampler_or_collate_resumes_on_the_same_batches(name):
    whole = batches(DataLoader(FromFunction(draws), **LOADERS[name]()), 4)
    first = batches(DataLoader(FromFunction(draws), num_workers=2, **LOADERS[name]()), 4, stop=7, run_dir="run")
    assert len(first) == 7
    assert first + batches(DataLoader(FromFunction(draws), **LOADERS[name]()), 4, run_dir="run") == whole


@pytest.mark.slow
def test_samplers_are_honoured():
    assert batches(DataLoader(range(8), 5, sampler=Rolling())) == [
        [0, 1, 2, 3, 4],
        [5, 6, 7],
        [7, 0, 1, 2, 3],
        [4, 5, 6],
    ]
    assert batches(DataLoader(range(8), 5, drop_last=True)) == [[0, 1, 2, 3, 4]] * 2
    assert [len(batch) for batch in batches(DataLoader(range(8), batch_sampler=InPlace()))] == [3, 3, 2, 2, 2, 2, 2]
    (drawn,) = batches(DataLoader(range(3), 900, sampler=WeightedRandomSampler([0, 1, 2], 900)), 1)
    assert np.bincount(drawn).tolist() == pytest.approx([0, 300, 600], abs=50)
    seeded = [batches(DataLoader(range(9), 9, True, generator=torch.Generator().manual_seed(n))) for n in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    whole = DataLoader(
        TensorDataset(torch.arange(5)), None, sampler=BatchSampler(SequentialSampler(range(5)), 3, False)
    )
    assert batches(whole, 1, micro_batch=2) == [[[0, 1]], [[2]], [[3, 4]]]


def test_other_sampling_weights_are_refused_at_a_resume():
    batches(DataLoader(range(3), 30, sampler=WeightedRandomSampler([1, 1, 1], 30)), run_dir="run")
    with pytest.raises(SettingError, match="order first epoch"):
        batches(DataLoader(range(3), 30, sampler=WeightedRandomSampler([1, 1, 9], 30)), run_dir="run")


class Epochal(Dataset):
    offset = epoch = 0

    def __len__(self):
        return 2

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.offset + self.epoch


def test_workers_see_the_epoch_and_run_the_users_init_on_the_users_data_set():
    def init(worker):
        get_worker_info().dataset.offset = 10

    loader = DataLoader(Epochal(), 2, num_workers=2, persistent_workers=True, worker_init_fn=init)
    assert batches(loader, 3) == [[10, 10], [11, 11], [12, 12]]


def test_getitems_is_used_but_a_forwarding_wrapper_is_not_bypassed():
    class Many(FromFunction):
        def __getitems__(self, indices):
            return [100 + index + random.random() for index in indices]

    class Wrapper:
        inner = Many(int, 2)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return -index

    assert batches(DataLoader(Wrapper(), 2), 1) == [[0, -1]]
    direct = batches(DataLoader(Many(int, 2), 2), 1)
    assert direct == batches(DataLoader(Many(int, 2), 2, num_workers=1), 1)
    assert np.floor(direct).tolist() == [[100, 101]]


def test_samples_load_on_one_thread_as_in_a_worker():
    torch.set_num_threads(2)
    try:
        assert batches(DataLoader(FromFunction(lambda index: torch.get_num_threads(), 2), 2), 1) == [[1, 1]]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_workers_error_and_its_timeout_reach_the_caller(monkeypatch):
    def refuse(index):
        raise DataError("a.jpg is cut short.")

    with pytest.raises(DataError, match=r"^a\.jpg is cut short\.$"):
        batches(DataLoader(FromFunction(refuse), num_workers=1))
    monkeypatch.setattr("treadle._data.workers.pool._SECONDS_TO_FINISH_A_BATCH", 0.2)
    with pytest.raises(RuntimeError, match="timed out"):
        batches(
            DataLoader(FromFunction(lambda index: get_worker_info() and time.sleep(60)), num_workers=1, timeout=0.2)
        )
    assert not torch.multiprocessing.active_children()


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        (lambda: tiny.loader(sampler=DistributedSampler(range(12), 2, 0)), None, "shuffle=True"),
        (lambda: tiny.loader(in_order=False, num_workers=1), None, "in_order=False"),
        (lambda: tiny.loader(3, drop_last=True), None, "no batches.*drop_last"),
        (lambda: tiny.loader(12, 1000, sampler=itertools.cycle(range(12))), None, "endless"),
        (lambda: tiny.points(4), None, "DataLoader"),
        (tiny.loader, lambda: tiny.loader(drop_last=True), "leave samples out"),
        (tiny.loader, lambda: tiny.loader(sampler=WeightedRandomSampler([1] * 12, 12)), "with replacement"),
    ],
)
def test_what_cannot_be_honoured_is_refused(train, val, message):
    with pytest.raises(treadle.TreadleError, match=message):
        tiny.trainer().fit(train(), val and val(), epochs=1)


@dataclass(frozen=True)
class Record:
    value: torch.Tensor
    name: str


def test_any_nesting_moves_to_the_device():
    pair = namedtuple("pair", "left right")
    batch = {"a": [pair(torch.ones(1), "text"), (Record(torch.ones(1), "x"),)], "b": None}
    moved = _nest.to_device(batch, torch.device("meta"))
    assert (moved["a"][0].left.is_meta, moved["a"][1][0].value.is_meta) == (True, True)
    assert (moved["a"][0].right, moved["b"], batch["a"][1][0].value.is_meta) == ("text", None, False)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 4, "shuffle": True, "num_workers": 1}, {"batch_sampler": [[9, 2, 5], [0, 1], [8, 7, 6, 4, 3]]}],
)
def test_predictions_come_in_data_set_order_without_labels(options):
    x = tiny.points(10).tensors[0]
    run = tiny.trainer(micro_batch=3)
    assert torch.allclose(run.predict(DataLoader(x, **options)), run.model(x), atol=1e-6)
    named = DataLoader([{"x": row, "name": str(n)} for n, row in enumerate(x)], **options)
    predictions = run.predict(named, lambda model, batch: (batch["name"], {"x": batch["x"]}))
    assert predictions[0] == list("0123456789")
    assert torch.equal(predictions[1]["x"], x)


def test_predictions_of_unlike_shapes_come_as_a_list():
    predictions = tiny.trainer().predict(DataLoader([torch.ones(n) for n in (2, 3)]), lambda model, batch: batch)
    assert [row.tolist() for row in predictions] == [[1, 1], [1, 1, 1]]


@pytest.mark.parametrize("count", [6, 7])
@pytest.mark.parametrize("item", [lambda n: {"boxes": torch.full((n, 4), n)}, lambda n: [n] * (n + 1), torch.tensor])
def test_predictions_with_an_item_per_sample_stay_in_order(count, item):
    predictions = tiny.trainer().predict(
        DataLoader(range(count), 3), lambda model, batch: [item(n) for n in batch.tolist()]
    )
    assert repr(predictions) == repr([item(n) for n in range(count)])


def test_a_validation_set_that_shares_the_data_set_does_not_reset_its_epoch():
    def objective(model, batch):
        seen.extend(batch.tolist() if model.training else [])
        return model.weight.sum()

    seen = []
    shared = Epochal()
    tiny.trainer(objective=objective).fit(
        DataLoader(shared), DataLoader(Subset(shared, [0])), epochs=2, validate_every=1
    )
    assert seen == [0, 0, 1, 1]
