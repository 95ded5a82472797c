"""Diagnostics: non-finite losses, hardest samples, replay, the learning rate finder and `verify`."""

import copy
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from support import processes, tiny
from support.photos import QUICK, class_folders, command
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler

import treadle
from treadle import callbacks, metrics
from treadle._step.updater import Updater
from treadle.errors import MismatchError, NonFiniteError, SettingError, TreadleWarning


class Named(Dataset):
    def __init__(self, count=40, change=lambda index, x, y: (x, y)):
        self.points = tiny.points(count)
        self.change = change

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.change(index, *self.points[index])

    def sample_name(self, index):
        return f"photo-{index}.jpg"


def slowly(index, x, y):
    time.sleep(0.01)
    return x, y


@pytest.mark.parametrize(("train", "val", "advice"), [(slowly, None, "num_workers="), (None, slowly, "validate_every")])
def test_the_verdict_names_what_is_slow(train, val, advice, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    tiny.trainer().fit(
        *(DataLoader(Named(40, wrong_index) if wrong_index else Named(), 20) for wrong_index in (train, val)), epochs=2
    )
    assert advice in tiny.record()["attempts"][-1]["advice"]
    assert "% waiting for data" in Path("run/log.txt").read_text()


def test_a_trace_holds_the_steps_asked_for_and_changes_nothing():
    for name, more in (("run", [callbacks.Profile(2, skip=1)]), ("plain", [])):
        tiny.trainer(run_dir=name, callbacks=more).fit(tiny.loader(), epochs=2)
    events = json.loads(Path("run/profile.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 2
    assert tiny.logged("run") == tiny.logged("plain")


def wrong(index, x, y):
    return (torch.tensor([2.0, 2, 0, 0]), torch.tensor(0)) if index == 317 else (x, y)


def learn_with_a_wrong_label(folder="run", at=None, **options):
    trainer = tiny.trainer(run_dir=folder, callbacks=[at or tiny.At()], checkpoint_every=7, **options)
    trainer.fit(DataLoader(Named(500, wrong), 25, shuffle=True), DataLoader(Named(320, wrong), 50), epochs=3)
    return trainer, None


@pytest.mark.slow
def test_a_wrong_label_is_the_hardest_sample_also_after_a_resume_and_on_three_ranks():
    model = learn_with_a_wrong_label()[0].model
    hardest = json.loads(Path("run/hardest.json").read_text())
    assert [samples[0]["name"] for samples in hardest.values()] == ["photo-317.jpg"] * 2
    inputs, labels = next(iter(DataLoader(Named(320, wrong), 320)))
    wanted = cross_entropy(model(inputs), labels, reduction="none").topk(20)
    assert [sample["name"] for sample in hardest["val"]] == [f"photo-{index}.jpg" for index in wanted.indices]
    assert [sample["loss"] for sample in hardest["val"]] == pytest.approx(wanted.values.tolist(), abs=1e-5)
    assert "photo-317.jpg" in Path("run/report.html").read_text()
    with pytest.raises(tiny.Crashed):
        learn_with_a_wrong_label("broken", tiny.At(58))
    learn_with_a_wrong_label("broken")
    assert json.loads(Path("broken/hardest.json").read_text()) == hardest
    processes.results_on(3, learn_with_a_wrong_label, "three", micro_batch=4)
    on_three = json.loads(Path("three/hardest.json").read_text())
    assert [sample["name"] for sample in on_three["train"][:5]] == [sample["name"] for sample in hardest["train"][:5]]


def test_a_misfiled_photo_is_named(run):
    class_folders("data", 20)
    Path("data/red/3.jpg").rename("data/blue/misfiled.jpg")
    run("train", "classify", "data", "--out", "run", *QUICK)
    samples = [sample for split in json.loads(Path("run/hardest.json").read_text()).values() for sample in split]
    assert max(samples, key=lambda sample: sample["loss"])["name"] == "blue/misfiled.jpg"


class Root(nn.Module):
    def forward(self, inputs):
        return inputs.sqrt()


def set_one_sample_to(value):
    return lambda index, x, y: (x.abs() + 1, y) if index != 22 else (torch.full_like(x, value), y)


def fail_on(change, model=None, **options):
    trainer = tiny.trainer(model or nn.Sequential(nn.Identity(), Root(), tiny.network()), **options)
    with pytest.raises(NonFiniteError) as caught:
        trainer.fit(DataLoader(Named(40, change), 8, shuffle=True), epochs=2)
    return str(caught.value)


@pytest.mark.parametrize(
    ("value", "finding"),
    [(np.nan, "that of 0 (Identity), whose input already was not."), (-1, "is that of 1 (Root).")],
)
def test_a_nan_names_its_sample_and_the_first_module(value, finding):
    for text in (fail_on(set_one_sample_to(value), micro_batch=4), tiny.record()["reason"]):
        assert f"{finding} The sample(s) that cause it: photo-22.jpg." in text


def test_a_gradient_that_is_not_finite_names_where_it_began():
    first = nn.Linear(4, 4, bias=False)
    nn.init.ones_(first.weight)
    text = fail_on(
        set_one_sample_to(0),
        nn.Sequential(first, Root(), nn.Linear(4, 3)),
        optimizer=lambda m: torch.optim.SGD(m.parameters(), 1e-3),
    )
    assert "first not finite at the output of 0 (Linear), so look at what comes after that" in text
    assert text.endswith("cause it: photo-22.jpg.")


@pytest.mark.slow
def test_a_nan_that_is_noticed_late_is_found_with_the_checkpoints_weights():
    text = processes.results_on(2, fail_late)[0]
    assert "with the last checkpoint's weights" in text
    assert text.endswith("is that of 1 (Root). The sample(s) that cause it: photo-22.jpg.")


def fail_late():
    Updater._found_non_finite_gradient = lambda *_: False  # as on a GPU
    return fail_on(set_one_sample_to(-1))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [None, WeightedRandomSampler([1.0] * 22, 15)], ids=["shuffled", "weighted"])
def test_any_steps_batch_is_made_again(sampler):
    seen = []
    loader = DataLoader(tiny.Noisy(22), 6, shuffle=sampler is None, sampler=sampler, num_workers=1)
    trainer = tiny.trainer(objective=lambda model, batch: seen.append(batch) or model(batch[0]).sum(), seed=3)
    trainer.fit(loader, steps=9)
    for step in (9, 1, 4, 5):
        replayed = tiny.trainer(seed=3).replay(loader, step)
        assert all(map(torch.equal, replayed.batch, seen[step - 1]))
        assert torch.equal(replayed.batch[1], loader.dataset.points[replayed.indices][1])


class Drifting(Dataset):
    """Its samples depend on how many it has loaded, though not in its first batches."""

    def __init__(self):
        self.points = tiny.points(40)
        self.loaded = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.loaded += 1
        return self.points[index][0] + self.loaded * (index >= 12), self.points[index][1]


class Scaling(callbacks.Callback):
    """An attribute whose name starts with an underscore is not saved."""

    def __init__(self):
        self._calls = 0

    def on_start(self, trainer):
        trainer.model[1].register_forward_hook(self._scale)

    def _scale(self, layer, inputs, output):
        self._calls += layer.training
        return output * self._calls


def reading_a_file():
    Path("weights.txt").write_text("123456789")
    file = Path("weights.txt").open()  # noqa: SIM115
    return lambda model, batch: model(batch[0]).square().mean() * int(file.read(1))


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("job", "findings"),
    [
        (
            lambda: tiny.trainer().fit(DataLoader(Drifting(), 4), epochs=1),
            ["resume from step 3", "field 0 of the batch at step 4", "dataset.loaded"],
        ),
        (
            lambda: tiny.trainer(nn.Sequential(tiny.linear(), nn.Identity()), callbacks=[Scaling()]).fit(
                tiny.loader(), epochs=2
            ),
            ["the output of the model (Sequential) at step 4", "does not hold: Scaling._calls"],
        ),
        (
            lambda: tiny.trainer(objective=reading_a_file()).fit(tiny.loader(), epochs=2),
            ["is the loss at step 4"],
        ),
        (lambda: tiny.trainer(nn.Linear(4, 3)).fit(tiny.loader(), epochs=1), ["Call treadle.seed(0) before"]),
    ],
    ids=["data", "model", "objective", "unseeded"],
)
def test_verify_names_hidden_state(job, findings):
    with pytest.raises(MismatchError) as caught:
        treadle.verify(job)
    assert all(finding in str(caught.value) for finding in findings), caught.value
    assert not Path("run").exists()


@pytest.mark.slow
def test_verify_passes_a_sound_job_and_needs_one(capsys):
    treadle.verify(lambda: tiny.noisy_run("run", workers=1), steps=10)
    assert "10 steps are the same" in capsys.readouterr().out
    with pytest.raises(SettingError, match="without calling a Trainer's fit"):
        treadle.verify(tiny.linear)


@pytest.mark.slow
def test_the_command_verifies_a_script_in_new_processes(capsys):
    Path("job.py").write_text(
        "import random, sys, torch, treadle\n"
        "treadle.seed(0)\n"
        "class Noise(treadle.callbacks.Callback):\n"
        "    def __init__(self): self._own = random.Random(int(sys.argv[2]))\n"
        "    def on_gradients(self, trainer): trainer.model.bias.grad *= self._own.random()\n"
        "model, objective = torch.nn.Linear(2, 1), lambda model, batch: model(batch).sum()\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "trainer = treadle.Trainer(model, optimizer, objective=objective, callbacks=[Noise()])\n"
        "trainer.fit([torch.ones(2, 2)], steps=9)\n"
    )
    code, _, err = command(capsys, "verify", "--steps", "4", "job.py", "--seed", "1")
    assert (code, "gradient of bias at step 3" in err, "generator Noise._own" in err) == (1, True, True), err
    assert not Path("runs").exists()


def test_the_range_test_finds_where_descent_turns_and_leaves_no_trace():
    def trainer(folder):
        more = [callbacks.Freeze("4.bias")]
        return tiny.trainer(
            tiny.network(), lambda m: torch.optim.Adam(m.parameters()), run_dir=folder, ema=0.9, callbacks=more
        )

    tried = trainer("run")
    loader = tiny.loader(200, 50, shuffle=True)
    before = copy.deepcopy(tried.model)
    generator = torch.get_rng_state()
    assert 0.003 < tried.find_rate(loader).rate < 0.5
    assert tiny.same(tried.model, before)
    assert torch.equal(generator, torch.get_rng_state())
    assert not Path("run").exists()
    tried.fit(loader, epochs=2)
    trainer("plain").fit(loader, epochs=2)
    assert tiny.result("run") == tiny.result("plain")
    bowl = nn.Linear(1, 1, bias=False)  # descent on 50 w^2 diverges above a rate of 0.02
    nn.init.ones_(bowl.weight)
    test = tiny.trainer(
        bowl, lambda m: torch.optim.SGD(m.parameters()), objective=lambda m, x: 50 * m(x).square().mean()
    ).find_rate([torch.ones(1, 1)])
    assert 0.002 < test.rate < 0.01 < test.rates[-1] < 0.2


@pytest.mark.slow
def test_the_command_suggests_a_rate(run):
    class_folders("data")
    assert "Try lr=" in run("rate", "classify", "data", *QUICK, "--steps", "30", "--out", "rate.png")
    assert Path("rate.png").stat().st_size


def intervals(count):
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(2, size=count))
    scores = (labels + rng.normal(size=count)).astype(np.float32) - 0.5
    both = {"accuracy": metrics.Accuracy(), "auroc": metrics.AUROC(), "confusion": metrics.ConfusionMatrix(2)}
    trainer = tiny.trainer(nn.Identity(), None, loss=lambda output, target: output.sum(), metrics=both)
    loader = DataLoader(TensorDataset(torch.from_numpy(scores), torch.from_numpy(labels)), 64)
    return labels, scores, trainer.evaluate(loader, intervals=True)


def area_by_ranks(labels, scores):
    """Scikit-learn's AUROC, without the checks of its input that take most of its time."""
    positives = np.sum(labels == 1)
    return (stats.rankdata(scores)[labels == 1].mean() - (positives + 1) / 2) / (len(labels) - positives)


@pytest.mark.slow
@pytest.mark.parametrize("count", [200, 3000])
def test_intervals_are_those_of_scipys_bootstrap(count):
    labels, scores, estimates = intervals(count)
    assert area_by_ranks(labels, scores) == pytest.approx(roc_auc_score(labels, scores))
    for name, score in (("accuracy", lambda y, s: np.mean(y == (s > 0))), ("auroc", area_by_ranks)):
        low, high = stats.bootstrap(
            (labels, scores),
            score,
            paired=True,
            vectorized=False,
            n_resamples=600,
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
        assert (estimates[f"{name}_low"], estimates[f"{name}_high"]) == pytest.approx(
            (low, high), abs=0.12 * (high - low)
        )
    assert sum(key.endswith("_low") for key in estimates) == 2


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.calls = 0
        self.seen = []
        self.register_buffer("count", torch.zeros(()))

    def forward(self, inputs):
        self.calls = self.calls + 1
        self.count = self.count + 1
        self.seen.append(len(inputs))
        return super().forward(inputs.mul_(0.5))


def test_measuring_a_model_leaves_its_state_and_its_data_alone():
    model = Stateful()
    batches = [(torch.ones(4, 4), torch.zeros(4).long()) for _ in range(3)]
    tiny.trainer(model).fit(batches, epochs=1)
    assert (model.calls, model.count, model.seen, batches[0][0].unique().tolist()) == (3, 3, [4] * 3, [0.5])
    assert tiny.record()["model"]["latency_s"] > 0


def test_the_range_test_leaves_a_models_own_attributes_alone():
    model = Stateful().eval()
    with pytest.warns(TreadleWarning, match="hardly fell"):
        tiny.trainer(model).find_rate(tiny.loader(), high=1e-5, steps=10)
    assert (model.calls, model.count, model.seen, model.training) == (0, 0, [], False)


def test_flops_count_what_fused_kernels_do():
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), nn.LSTM(32, 8, batch_first=True))
    tiny.trainer(model, objective=lambda network, x: network(x)[0].sum()).fit([torch.ones(2, 5, 32)], epochs=1)
    assert tiny.record()["model"]["flops"] == 2 * 5 * (4 * 32 * 32 + 2 * 5 * 32 + 2 * 32 * 64 + 4 * 8 * (32 + 8))


def test_odd_losses_and_odd_names_still_train():
    class Squeezing(nn.BCEWithLogitsLoss):
        def __call__(self, output, target):
            return super().__call__(output[:, 0], target.clamp(max=1).float())

    data = Named()
    data.sample_name = ["not a function"]
    for number, loss in enumerate([Squeezing(), nn.CrossEntropyLoss()]):
        assert tiny.trainer(loss=loss, run_dir=str(number)).fit(DataLoader(data, 8), epochs=1)
    assert json.loads(Path("1/hardest.json").read_text())["train"][0]["name"].isdecimal()


def test_the_hardest_sample_is_judged_by_its_labelled_part_and_a_nan_comes_first():
    logits = torch.zeros(6, 3, 10)
    labels = torch.zeros(6, 10).long()
    logits[4, 1] = 1
    labels[4, 1:] = -100
    logits[2] = torch.nan
    train, val = (DataLoader(Subset(TensorDataset(logits, labels), rows), 3) for rows in ([0, 1], [1, 2, 3, 4, 5]))
    tiny.trainer(nn.PReLU()).fit(train, val, epochs=1)
    assert [sample["name"] for sample in json.loads(Path("run/hardest.json").read_text())["val"][:2]] == ["2", "4"]


class CountingEpochs:
    epoch = 0

    def __len__(self):
        return 40

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(40).tolist())


def test_a_sampler_that_counts_its_epochs_is_replayed_and_left_alone():
    trainer = tiny.trainer()
    loader = DataLoader(Named(), 8, sampler=CountingEpochs())
    wanted = np.random.default_rng(2).permutation(40)[:8].tolist()
    trainer.find_rate(loader)
    assert (trainer.replay(loader, 6).indices, loader.sampler.epoch) == (wanted, 0)
    trainer.fit(loader, epochs=3)
    assert trainer.replay(loader, 6).indices == wanted


def test_intervals_bear_a_rare_class_and_refuse_a_misspelt_name():
    recall = lambda output, target: int((output[target == 1] > 0).sum()) / int((target == 1).sum())  # noqa: E731
    trainer = tiny.trainer(nn.Identity(), None, loss=lambda output, target: output.sum(), metrics={"top/1": recall})
    loader = DataLoader(TensorDataset(torch.tensor([1.0, -1] * 10), (torch.arange(20) < 2).long()), 8)
    assert trainer.evaluate(loader, intervals=["top/1"])["top/1_high"] == 1
    with pytest.raises(SettingError, match="Did you mean 'top/1'"):
        trainer.evaluate(loader, intervals=["top1"])
