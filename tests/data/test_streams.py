"""Training on streams, which are iterables of batches."""

import os
import random
import signal

import pytest
import torch
from support import tiny
from support.processes import on_ranks, results_on
from support.tiny import At, Crashed, result
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from treadle import metrics, schedules
from treadle.errors import DataError, SettingError


class Samples(IterableDataset):
    def __iter__(self):
        rows = list(tiny.points(12))
        random.shuffle(rows)
        return ((x + torch.rand(4), y) for x, y in rows)


class Seekable:
    """Carries a count from epoch to epoch, which only its `state_dict` can restore."""

    def __init__(self, count=3, seed=0):
        self.batches = list(DataLoader(tiny.points(4 * count, seed), 4))
        self.position = 0
        self.passes = 0
        self.read = []

    def __iter__(self):
        while self.position < len(self.batches):
            x, y = self.batches[self.position]
            self.read.append(self.position)
            self.position += 1
            yield x + self.passes + torch.rand(4), y
        self.position = 0
        self.passes = self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


STREAMS = {
    "list": lambda: list(tiny.loader()),
    "loader": lambda: DataLoader(Samples(), 4),
    "loader with a worker": lambda: DataLoader(Samples(), 4, num_workers=1),
    "state_dict": Seekable,
    "torchdata": lambda: StatefulDataLoader(tiny.points(12), 4),
}


def fit(stream, folder, at=None, **options):
    run = tiny.trainer(tiny.network(), run_dir=folder, checkpoint_every=1, callbacks=[at or At()], **options)
    return run.fit(stream, DataLoader(Samples(), 5), epochs=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_from_every_step(name):
    history = fit(STREAMS[name](), "whole")
    assert [(row["step"], row["train/samples"], row["val/samples"]) for row in history] == [
        (n, 12, 12) for n in (3, 6, 9)
    ]
    for step in range(1, 10):
        with pytest.raises(Crashed):
            fit(STREAMS[name](), "run", At(step))
    fit(STREAMS[name](), "run")
    assert result("run") == result("whole")


def test_a_stream_with_state_is_not_read_again():
    with pytest.raises(Crashed):
        fit(Seekable(), "run", At(9))
    fit(stream := Seekable(), "run")
    assert stream.read == [2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The loss hardly fell")
@pytest.mark.parametrize("name", ["state_dict", "torchdata"])
def test_a_range_test_and_a_replay_leave_a_stream_where_it_was(name):
    stream = STREAMS[name]()
    probe = tiny.trainer()
    probe.find_rate(stream, high=0.1, steps=10)
    probe.replay(stream, 5)
    assert fit(stream, "run") == fit(STREAMS[name](), "plain")


def test_a_list_of_batches_trains_scores_and_predicts_like_its_loader():
    runs = [tiny.trainer(run_dir=None, micro_batch=3, metrics={"f1": metrics.F1()}) for _ in range(2)]
    assert runs[0].fit(tiny.loader(), tiny.loader(), epochs=2) == runs[1].fit(*[list(tiny.loader())] * 2, epochs=2)
    assert torch.equal(runs[0].predict(tiny.loader()), runs[1].predict(iter(tiny.loader())))


def test_an_endless_generator_runs_by_steps_and_loses_no_batch_to_a_trial():
    def endless():
        while True:
            yield torch.full((2, 4), float(next(counter)))

    def objective(model, batch):
        return {"mean": model.weight.sum() * 0 + batch.mean()}

    counter = iter(range(99))
    run = tiny.trainer(objective=objective, monitor="train/mean", schedule=schedules.cosine())
    run.fit(endless(), steps=4)
    assert tiny.logged(key="mean") == [0, 1, 2, 3]


def test_what_a_stream_cannot_do_is_named():
    with pytest.raises(DataError, match="only once"):
        fit(iter(tiny.loader()), None)
    with pytest.raises(SettingError, match="only once"):
        tiny.trainer().fit(tiny.loader(), iter(tiny.loader()), epochs=1)
    with pytest.raises(SettingError, match=r"needs the run's length.*steps="):
        fit(Seekable(), None, schedule=schedules.cosine())


def _validation(rank):
    return list(DataLoader(tiny.points(4 * (5, 3, 0)[rank], seed=rank), 4)) if rank < 2 else []


def _uneven(folder, parallel, at=None):
    rank = int(os.environ["RANK"])
    run = tiny.trainer(tiny.network(), run_dir=folder, parallel=parallel, callbacks=[at or At()])
    history = run.fit(Seekable((7, 10, 8)[rank], seed=rank), _validation(rank), epochs=2)
    return history, len(run.predict(_validation(rank)))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_uneven_streams_do_not_hang_count_once_and_resume(parallel):
    history, predicted = results_on(3, _uneven, "whole", parallel)[0]
    assert [(row["step"], row["train/samples"], row["val/samples"]) for row in history] == [
        (10, 100, 32),
        (20, 100, 32),
    ]
    alone = tiny.trainer(tiny.network(), run_dir="whole")
    alone.load("last")
    assert alone.evaluate(_validation(0) + _validation(1))["loss"] == pytest.approx(history[1]["val/loss"], abs=1e-12)
    assert predicted == 32
    for step in (4, 9, 10):
        assert on_ranks(3, _uneven, "run", parallel, At(step, signal.SIGTERM))[0] == [143] * 3
    results_on(3, _uneven, "run", parallel)
    assert result("run") == result("whole")


def _ragged():
    """Each rank holds 5, 1 or 2 of a batch's 8 samples."""
    rows = [slice(0, 5), slice(5, 6), slice(6, 8)][int(os.environ["RANK"])]
    run = tiny.trainer(micro_batch=2)
    run.fit([[tensor[rows] for tensor in tiny.points(8).tensors]], epochs=2)
    return run.model.weight.tolist()


@pytest.mark.slow
def test_unequal_shares_of_a_stream_give_the_whole_batchs_update():
    alone = tiny.trainer(run_dir=None)
    alone.fit(tiny.loader(8, 8), epochs=2)
    assert torch.allclose(torch.tensor(results_on(3, _ragged)[2]), alone.model.weight, atol=1e-6)


def _shared():
    run = tiny.trainer()
    return run.evaluate(DataLoader(Samples(), 5)), run.predict(list(tiny.loader())).tolist()


@pytest.mark.slow
def test_one_validation_stream_on_every_rank_counts_once():
    assert results_on(3, _shared) == [_shared()] * 3


def test_a_streams_loader_is_checked_like_any_other():
    fit(DataLoader(Samples(), 4), "run")
    with pytest.raises(SettingError, match="batch size 4, not 6"):
        fit(DataLoader(Samples(), 6), "run")
    with pytest.raises(SettingError, match="drop_last"):
        tiny.trainer().evaluate(DataLoader(Samples(), 5, drop_last=True))


def test_a_second_fit_on_one_generator_misses_no_batch():
    numbers = (torch.full((2,), float(n)) for n in range(99))
    run = tiny.trainer(objective=lambda model, batch: model.weight.sum() * 0 + batch.mean())
    for steps in (3, 6, 7):
        run.fit(numbers, steps=steps)
    assert tiny.logged(key="loss") == list(range(7))


def test_a_list_of_images_is_cut_by_samples_and_an_unclear_batch_is_refused():
    def objective(model, batch):
        seen.append(([tuple(image.shape) for image in batch[0]], batch[1].tolist()))
        return model.weight.sum()

    seen = []
    run = tiny.trainer(objective=objective, micro_batch=2)
    assert run.evaluate([([torch.ones(3, 5)] * 4, torch.arange(4))])["samples"] == 4
    assert seen == [([(3, 5)] * 2, [0, 1]), ([(3, 5)] * 2, [2, 3])]
    with pytest.raises(DataError, match="Cannot cut"):
        run.evaluate([(torch.ones(5, 3), torch.arange(4))])


def test_a_set_epoch_that_rewinds_does_not_undo_a_restored_state():
    class Rewinding(Seekable):
        def set_epoch(self, epoch):
            self.position = 0

    fit(Rewinding(), "whole")
    for step in (2, 4, 6):
        with pytest.raises(Crashed):
            fit(Rewinding(), "run", At(step))
    fit(Rewinding(), "run")
    assert result("run") == result("whole")
