"""`from_checkpoint=`: a new run from another's weights, optimizer, EMA and step."""

import json
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import processes, tiny
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import treadle
from treadle import callbacks, metrics, schedules
from treadle.errors import RunError, SettingError


def checkpoint(step, run="parent"):
    return f"{run}/checkpoints/step-{step:010d}"


def noisy(folder, *, batch_size=6, samples=24, at=None, fit=None, **options):
    """Four steps an epoch, with every kind of state."""
    defaults = {
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.05),
        "metrics": {"accuracy": metrics.Accuracy()},
        "callbacks": [callbacks.EarlyStop(patience=99), tiny.Jitter(), at or tiny.At()],
        "schedule": [schedules.warmup(steps=3), schedules.cosine(), schedules.plateau(patience=1, restore_best=True)],
        "ema": 0.9,
        "checkpoint_every": 1,
    }
    trainer = tiny.trainer(tiny.network(), run_dir=folder, **{**defaults, **options})
    train = DataLoader(tiny.Noisy(samples), batch_size, shuffle=True)
    trainer.fit(train, DataLoader(tiny.Noisy(10, seed=1), 4), **{"epochs": 3, **(fit or {})})
    return trainer


class Seen(callbacks.Callback):
    """Collects the first input of each sample that is trained on."""

    def __init__(self):
        self._samples = []

    def on_batch(self, trainer):
        self._samples += [int(value) for value in trainer.batch[0][:, 0]]


def numbered(count, start=0):
    inputs = torch.zeros(count, 4)
    inputs[:, 0] = torch.arange(start, start + count)
    return TensorDataset(inputs, torch.arange(count) % 3)


class Rows(IterableDataset):
    """A stream that shuffles with a generator of its own."""

    def __init__(self, count, start=0):
        self.count = count
        self.start = start
        self.generator = random.Random(0)

    def __iter__(self):
        order = list(range(self.count))
        self.generator.shuffle(order)
        dataset = numbered(self.count, self.start)
        return (dataset[index] for index in order)


def samples_seen(folder, loader, **options):
    seen = Seen()
    trainer_options = {key: options.pop(key) for key in ("schedule", "pin_every") if key in options}
    trainer = tiny.trainer(
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e-4),
        run_dir=folder,
        callbacks=[seen],
        **trainer_options,
    )
    trainer.fit(loader, **options)
    return seen._samples, trainer


@pytest.mark.parametrize("step", [2, 4, 10, 12])
def test_a_branch_with_nothing_changed_ends_on_its_parents_bytes(step):
    noisy("parent", pin_every=2, seed=7)
    expected = tiny.result("parent")
    noisy("branch", pin_every=2, fit={"from_checkpoint": checkpoint(step)})
    shutil.rmtree("parent")
    actual = tiny.result("branch")
    for name in expected.keys() - {"manifest.json", "state.safetensors", "pinned"}:
        assert actual[name] == expected[name], name
    assert tiny.record("branch")["parent"]["run"] == "../parent"
    assert tiny.record("branch")["parent"]["step"] == step
    assert tiny.record("branch")["changes"] == []
    treadle.load("branch", tiny.network(), weights="best")


def test_a_branch_matches_a_plain_loop_that_changes_its_batch_size_and_learning_rate():
    dataset = tiny.points(24)
    tiny.trainer(run_dir="parent", optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.1)).fit(
        DataLoader(dataset, 4), steps=4
    )
    branch = tiny.trainer(run_dir="branch", optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.02))
    history = branch.fit(DataLoader(dataset, 8), epochs=2, from_checkpoint="parent")

    model = tiny.linear()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for start, stop in [(0, 4), (4, 8), (8, 12), (12, 16), (16, 24), (0, 8), (8, 16), (16, 24)]:
        optimizer.param_groups[0]["lr"] = 0.1 if stop - start == 4 else 0.02
        optimizer.zero_grad()
        inputs, targets = dataset[start:stop]
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert tiny.same(branch.model, model)
    assert [(row["epoch"], row["step"]) for row in history] == [(1, 4), (1, 5), (2, 8)]
    assert tiny.logged("branch", "step") == list(range(1, 9))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda size: DataLoader(numbered(48), size, shuffle=True),
        lambda size: DataLoader(numbered(48), size, sampler=WeightedRandomSampler([1.0] * 48, 48, replacement=False)),
        lambda size: DataLoader(Rows(48), size),
    ],
    ids=["shuffled", "sampler", "stream"],
)
def test_with_another_batch_size_the_epoch_goes_on_at_the_parents_next_sample(make_loader):
    before, _ = samples_seen("parent", make_loader(4), steps=4)
    after, _ = samples_seen("branch", make_loader(8), epochs=1, from_checkpoint="parent")
    assert sorted(before + after) == list(range(48))


@pytest.mark.parametrize("dataset", [numbered, Rows])
def test_other_data_gets_whole_epochs(dataset):
    samples_seen("parent", DataLoader(dataset(16), 4), steps=6)
    seen, trainer = samples_seen("branch", DataLoader(dataset(12, 100), 4), epochs=3, from_checkpoint="parent")
    assert sorted(seen) == sorted(list(range(100, 112)) * 2)
    assert [(row["epoch"], row["step"]) for row in trainer.history[-2:]] == [(2, 9), (3, 12)]


def test_the_same_stream_goes_on_where_it_was():
    whole, _ = samples_seen("parent", DataLoader(Rows(16), 4), epochs=3, pin_every=6)
    rest, _ = samples_seen("branch", DataLoader(Rows(16), 4), epochs=3, from_checkpoint=checkpoint(6))
    assert rest == whole[24:]


def test_a_schedule_over_epochs_stays_on_its_curve_when_the_batches_grow():
    options = {"epochs": 4, "schedule": schedules.polynomial(1.0)}
    samples_seen("parent", DataLoader(numbered(16), 2), pin_every="2epochs", **options)
    _, trainer = samples_seen("branch", DataLoader(numbered(16), 8), from_checkpoint=checkpoint(16), **options)
    assert tiny.logged("branch", "lr")[16:] == pytest.approx([1e-4 * share for share in (4 / 8, 3 / 8, 2 / 8, 1 / 8)])
    assert tiny.record("branch")["total_steps"] == trainer.step == 20


def test_a_cool_down_branch_equals_the_run_that_was_planned_so():
    def run(folder, steps, decay_steps, **options):
        schedule = schedules.warmup_stable_decay(warmup_steps=2, decay_steps=decay_steps)
        trainer = tiny.trainer(tiny.network(), run_dir=folder, schedule=schedule, ema=0.9, pin_every=5)
        trainer.fit(tiny.loader(shuffle=True), steps=steps, **options)
        return trainer

    run("parent", 12, 0)
    branch = run("branch", 9, 4, from_checkpoint=checkpoint(5))
    assert tiny.same(branch.model, run("planned", 9, 4).model)
    assert tiny.logged("branch") == tiny.logged("planned")
    assert (tiny.checkpoints("branch")[-1] / "ema.safetensors").read_bytes() == (
        tiny.checkpoints("planned")[-1] / "ema.safetensors"
    ).read_bytes()


def test_a_run_that_stopped_early_goes_on_in_a_branch_with_its_own_best():
    def run(folder, scores, stoppers, **options):
        trainer = tiny.scripted(scores, run_dir=folder, monitor="val/score", callbacks=stoppers)
        trainer.fit(tiny.loader(), tiny.loader(), epochs=6, **options)
        return trainer

    scores = [9, 1, 2, 3, 4, 3]
    assert run("parent", scores, [callbacks.EarlyStop("val/score", 1)]).epoch == 2
    assert run("same", scores, [callbacks.EarlyStop("val/score", 1)], from_checkpoint="parent").epoch == 2
    patient = run("patient", scores, [callbacks.EarlyStop("val/score", 2)], from_checkpoint="parent")
    assert patient.epoch == 6
    assert tiny.record("patient")["best"]["val/score"] == {"value": 4, "epoch": 5, "step": 15}
    assert tiny.same(run("free", scores, [], from_checkpoint="parent").model, run("unbroken", scores, []).model)


def branch_with_changes(folder, at=None):
    noisy(folder, batch_size=8, at=at, clip=0.5, fit={"from_checkpoint": checkpoint(6), "epochs": 4})


@pytest.mark.parametrize("step", [7, 9, 11])
def test_a_branch_resumes_exactly_also_without_its_parent(step):
    noisy("parent", pin_every=6)
    branch_with_changes("unbroken")
    with pytest.raises(tiny.Crashed):
        branch_with_changes("broken", tiny.At(step))
    shutil.rmtree("parent")
    branch_with_changes("broken")
    assert tiny.result("broken") == tiny.result("unbroken")


def test_replay_gives_a_branchs_batches():
    samples_seen("parent", DataLoader(numbered(16), 2, shuffle=True), steps=10)
    loader = DataLoader(numbered(16), 4, shuffle=True)
    seen, _ = samples_seen("branch", loader, steps=14, from_checkpoint="parent")
    trainer = tiny.trainer(run_dir="branch")
    assert [index for step in range(11, 15) for index in trainer.replay(loader, step).indices] == seen
    with pytest.raises(SettingError, match="the parent's"):
        trainer.replay(loader, 10)


def test_a_branch_that_failed_before_its_first_step_starts_afresh():
    tiny.trainer(run_dir="parent").fit(tiny.loader(), epochs=1)
    with pytest.raises(tiny.Crashed):
        crash = tiny.At(3, hook="on_gradients")
        tiny.trainer(callbacks=[crash]).fit(tiny.loader(), epochs=2, from_checkpoint="parent")
    assert tiny.trainer().fit(tiny.loader(batch_size=6), epochs=2, from_checkpoint="parent")[-1]["step"] == 5


def test_what_cannot_be_a_branch_is_refused_and_leaves_the_parent_alone():
    tiny.trainer(run_dir="parent", pin_every=3).fit(tiny.loader(), epochs=2)
    tiny.trainer(run_dir="other").fit(tiny.loader(), epochs=1)
    tiny.trainer(run_dir="branch").fit(tiny.loader(), epochs=3, from_checkpoint=checkpoint(3))
    before = tiny.result("parent")
    cases = [
        ({"model": nn.Linear(4, 5)}, {}, "weight of shape"),
        ({"optimizer": lambda model: torch.optim.Adam(model.parameters())}, {}, "optimizer SGD, not Adam"),
        ({}, {"epochs": 1}, "counts from its parent's start"),
        ({"clip": 1.0}, {"epochs": 2}, "would do nothing"),
        ({"run_dir": "parent"}, {}, "Name another folder"),
        ({"run_dir": "other"}, {}, "is no branch of parent"),
        ({"run_dir": "branch"}, {"from_checkpoint": "other"}, "was branched from step 3 of parent"),
        ({"run_dir": "branch"}, {"from_checkpoint": checkpoint(6)}, "was branched from step 3 of parent"),
    ]
    for trainer_options, fit_options, message in cases:
        with pytest.raises(SettingError, match=message):
            tiny.trainer(**trainer_options).fit(
                tiny.loader(), **{"epochs": 3, "from_checkpoint": "parent", **fit_options}
            )
    with pytest.raises(RunError, match="step-0000000003"):
        tiny.trainer().fit(tiny.loader(), epochs=3, from_checkpoint=checkpoint(4))
    assert tiny.result("parent") == before


@pytest.mark.parametrize(
    ("trainer_options", "loader", "epochs"),
    [
        ({"clip": 1.0}, tiny.loader(), 3),
        ({}, tiny.loader(batch_size=6), 3),
        ({}, DataLoader(tiny.points(12, seed=5), 4), 3),
        ({"model": nn.Linear(4, 5)}, tiny.loader(), 3),
        ({}, tiny.loader(), 3),
        ({}, tiny.loader(), 1),
    ],
)
def test_every_refusal_at_a_resume_names_branching(trainer_options, loader, epochs):
    tiny.trainer(schedule=schedules.cosine()).fit(tiny.loader(), epochs=2)
    with pytest.raises(SettingError, match="from_checkpoint"):
        tiny.trainer(schedule=schedules.cosine(), **trainer_options).fit(loader, epochs=epochs)


def test_pinned_checkpoints_stay():
    pin = tiny.At(5, lambda trainer: trainer.save(pin=True))
    tiny.trainer(checkpoint_every=1, pin_every="2epochs", callbacks=[pin]).fit(tiny.loader(), epochs=5)
    assert [int(path.name[5:]) for path in tiny.checkpoints("run")] == [5, 6, 12, 14, 15]


def parent_and_branches():
    noisy("parent", pin_every=6)
    noisy("same", fit={"from_checkpoint": checkpoint(6)})
    branch_with_changes("unbroken")


@pytest.mark.slow
def test_branches_on_three_processes():
    processes.results_on(3, parent_and_branches)
    assert tiny.result("same")["model.safetensors"] == tiny.result("parent")["model.safetensors"]
    assert Path("same/history.csv").read_bytes() == Path("parent/history.csv").read_bytes()
    assert any(processes.on_ranks(3, branch_with_changes, "killed", tiny.At(9, signal.SIGKILL, rank=1))[0])
    processes.results_on(3, branch_with_changes, "killed")
    assert tiny.result("killed") == tiny.result("unbroken")
    assert json.loads(Path("killed/run.json").read_text())["parent"]["step"] == 6
