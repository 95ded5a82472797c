"""The dry run, overfitting one batch, and the check of the validation sets before the first step."""

from pathlib import Path

import pytest
import torch
from support import processes, tiny
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from treadle import callbacks, metrics, schedules
from treadle.errors import SettingError


class Meddler(callbacks.Callback):
    """Changes all that a callback can: the data, a layer's option, the optimizer, a hook and its own private count."""

    def __init__(self, dataset):
        self._dataset = dataset
        self._calls = 0

    def on_start(self, trainer):
        trainer.model[0].register_forward_hook(lambda layer, inputs, output: output * 0.9)

    def on_step(self, trainer):
        self._calls += 1
        self._dataset.scale *= 0.9
        trainer.model[3].p = 0.3 / self._calls
        trainer.optimizer.param_groups[0]["weight_decay"] += 0.01


class Scaled(tiny.Noisy):
    scale = 1.0

    def __init__(self, count):
        super().__init__(count)
        self.scale = 1.0

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs * self.scale, target


def job(folder, first=None):
    dataset = Scaled(16)
    trainer = tiny.trainer(
        tiny.network(),
        lambda model: torch.optim.AdamW(model.parameters(), 0.05),
        run_dir=folder,
        metrics={"accuracy": metrics.Accuracy()},
        callbacks=[callbacks.EarlyStop(patience=9), callbacks.Freeze("0", steps=2), tiny.Jitter(), Meddler(dataset)],
        schedule=[schedules.cosine(), schedules.per_step(lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.5))],
        ema=0.9,
    )
    train = DataLoader(dataset, 6, shuffle=True)
    val = {"day": DataLoader(tiny.Noisy(12, 1), 4), "val": list(tiny.loader())}
    if first == "dry_run":
        before = tiny.weights(trainer.model)
        row = trainer.dry_run(train, val)
        assert {"train/accuracy", "day/accuracy", "val/loss", "day_ema/loss"} <= row.keys()
        assert (row["step"], row["day/samples"], trainer.step) == (3, 8, 0)
        assert tiny.same(before, trainer.model)
        assert not Path(folder).exists()
    if first == "overfit":
        trainer.overfit(train, steps=3)
    trainer.fit(train, val, epochs=2)


def all_three_jobs():
    for first in ("nothing", "dry_run", "overfit"):
        job(first, first)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_fit_after_a_dry_run_or_overfitting_gives_the_same_bytes(ranks):
    if ranks == 1:
        all_three_jobs()
    else:
        processes.results_on(ranks, all_three_jobs)
    assert tiny.result("dry_run") == tiny.result("nothing")
    assert tiny.result("overfit") == tiny.result("nothing")
    assert not list(Path().glob(".treadle*"))


def broken(*_):
    raise tiny.Crashed


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [tiny.At(1)]},
        {"callbacks": [tiny.At(3, hook="on_eval")]},
        {"callbacks": [tiny.At(3, hook="on_end")]},
        {"metrics": {"broken": broken}, "train_metrics": False},
        {"val_objective": broken},
    ],
)
def test_a_dry_run_meets_the_fault_and_leaves_nothing(options):
    trainer = tiny.trainer(run_dir=None, **options)
    with pytest.raises(tiny.Crashed):
        trainer.dry_run(tiny.loader(400), tiny.loader(400))
    assert tiny.same(trainer.model, tiny.linear())
    assert not trainer.optimizer.state
    assert trainer.run_dir is None
    assert not list(Path().iterdir())


def test_a_dry_run_between_two_fits_leaves_the_run_alone():
    def script(folder, tries):
        trainer = tiny.trainer(tiny.network(), run_dir=folder, ema=0.9)
        loader = tiny.loader(shuffle=True)
        trainer.fit(loader, epochs=1)
        if tries:
            trainer.dry_run(loader)
        with trainer.averaged():
            averaged = tiny.weights(trainer.model)
        trainer.fit(loader, epochs=2)
        return averaged

    assert tiny.same(script("tried", True), script("plain", False))
    assert tiny.result("tried") == tiny.result("plain")


def test_a_dry_run_does_not_use_up_a_generator():
    batches = iter(tiny.loader())
    with pytest.raises(SettingError, match="use up"):
        tiny.trainer().dry_run(batches)
    assert len(list(batches)) == 3


def test_overfitting_is_a_plain_loop_on_the_first_batch(capsys):
    trainer = tiny.trainer(metrics={"accuracy": metrics.Accuracy()}, quiet=False)
    rows = trainer.overfit(tiny.loader(), steps=60)
    model = tiny.linear()
    assert tiny.same(trainer.model, model)
    optimizer = tiny.sgd(model)
    inputs, targets = tiny.points(12)[:4]
    for row in rows:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        assert row["loss"] == loss.item()
    assert rows[-1]["accuracy"] == 1
    assert "has not halved" not in capsys.readouterr().out
    tiny.trainer(optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e-9), quiet=False).overfit(tiny.loader())
    assert "has not halved" in capsys.readouterr().out


def test_a_broken_validation_set_fails_before_the_first_step():
    val = {"fine": tiny.loader(), "night": DataLoader(TensorDataset(torch.zeros(4, 5), torch.zeros(4).long()), 2)}
    trainer = tiny.trainer()
    with pytest.raises(RuntimeError, match="validation set 'night'"):
        trainer.fit(tiny.loader(), val, epochs=1)
    assert trainer.step == 0
    with pytest.raises(RuntimeError):
        trainer.fit(tiny.loader(), val, epochs=1, check_validation=False)
    assert trainer.step == 3


class Rewire(callbacks.Callback):
    def on_start(self, trainer):
        trainer.model.bias.register_hook(lambda gradient: gradient * 0.5)
        nn.utils.parametrize.register_parametrization(trainer.model, "weight", nn.Tanh())


class SelfShuffling(IterableDataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        points = tiny.points(12, seed=self.passes)
        return (points[index] for index in torch.randperm(12, generator=self.generator))


def test_gradient_hooks_parametrizations_and_a_streams_own_state_are_undone():
    def history(folder, tries):
        trainer = tiny.trainer(run_dir=folder, callbacks=[Rewire()])
        loader = DataLoader(SelfShuffling(), 4)
        if tries:
            trainer.dry_run(loader)
        return trainer.fit(loader, epochs=2)

    assert history("tried", True) == history("plain", False)


def test_a_dry_run_validates_whatever_validate_every_says():
    assert "val/loss" in tiny.trainer().dry_run(tiny.loader(), tiny.loader(), epochs=10, validate_every="5epochs")


class CountOutputs(callbacks.Callback):
    def __init__(self):
        self._sizes = []

    def on_start(self, trainer):
        trainer.model.register_forward_hook(self._count)

    def _count(self, model, inputs, output):
        if not model.training:
            self._sizes.append(len(output))

    def row_values(self, trainer):
        return {"validated": sum(self._sizes)}


def test_a_callbacks_hooks_keep_nothing_of_the_check_of_the_validation_set():
    assert tiny.trainer(callbacks=[CountOutputs()]).fit(tiny.loader(), tiny.loader(), epochs=1)[0]["validated"] == 12


def test_a_model_with_an_expanded_buffer_passes_the_check():
    model = tiny.linear()
    model.register_buffer("mask", torch.ones(1, 4).expand(4, 4), persistent=False)
    assert tiny.trainer(model).fit(tiny.loader(), tiny.loader(), epochs=1)[0]["val/samples"] == 12


def test_a_dry_run_of_a_branch_starts_at_its_parents_step():
    tiny.trainer(run_dir="parent").fit(tiny.loader(), epochs=2)
    assert tiny.trainer().dry_run(tiny.loader(), epochs=9, from_checkpoint="parent")["step"] == 9
    with pytest.raises(SettingError, match="no step to try"):
        tiny.trainer().dry_run(tiny.loader(), epochs=2, from_checkpoint="parent")
