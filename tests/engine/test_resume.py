"""Resumes within one process, after an exception. `test_kill.py` has real signals."""

import random
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tiny
from support.photos import QUICK, class_folders
from support.tiny import At, Crashed, noisy_run, result
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, random_split

import treadle
from treadle import callbacks, schedules
from treadle.errors import SettingError, TreadleWarning


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run, history = noisy_run(folder)
    return tiny.weights(run.model), history, result(folder)


def crash(function, *args, **kwargs):
    with pytest.raises(Crashed):
        function(*args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "steps"), [("on_step", range(1, 13)), ("on_gradients", [0, 5]), ("on_eval", [4, 12]), ("on_end", [12])]
)
def test_a_resume_from_every_step_ends_on_the_same_bytes(unbroken, hook, steps):
    for step in steps:
        crash(noisy_run, "run", at=At(step, hook=hook))
    run, history = noisy_run("run")
    assert tiny.same(run.model, unbroken[0])
    assert history == unbroken[1]
    assert result("run") == unbroken[2]


@pytest.mark.slow
@pytest.mark.parametrize("epoch", [1, 3])
def test_a_stop_in_the_middle_of_a_validation_leaves_it_once_in_the_history(unbroken, monkeypatch, epoch):
    load = tiny.Noisy.__getitem__
    steps = []

    def fail_in_a_second_batch(self, index):
        if len(self) == 10 and index == 5 and steps and steps.pop():
            raise Crashed
        return load(self, index)

    monkeypatch.setattr(tiny.Noisy, "__getitem__", fail_in_a_second_batch)
    with pytest.raises((Crashed, treadle.TreadleError)):
        noisy_run("run", at=At(4 * epoch, lambda run: steps.append(run.step)))
    assert noisy_run("run")[1] == unbroken[1]
    assert result("run") == unbroken[2]


@pytest.mark.slow
def test_workers_save_interval_and_the_folders_place_change_nothing(unbroken):
    crash(noisy_run, "a/run", at=At(4), workers=2, checkpoint_every=3)
    shutil.move("a", "b é")
    crash(noisy_run, "b é/run", at=At(9), workers=0, checkpoint_every="1epoch")
    noisy_run("b é/run", workers=3, checkpoint_every="5min")
    assert result("b é/run") == unbroken[2]


@pytest.mark.slow
def test_workers_started_by_spawn_give_the_same_bytes():
    for folder, options in (("plain", {}), ("spawned", {"workers": 1, "context": "spawn"})):
        run = tiny.trainer(run_dir=folder)
        loading = {"num_workers": options.get("workers", 0), "multiprocessing_context": options.get("context")}
        run.fit(DataLoader(tiny.Noisy(12), 4, shuffle=True, **loading), epochs=2)
    assert result("plain") == result("spawned")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"micro_batch": 4}, {"precision": "bf16"}, {"precision": "fp16"}])
def test_micro_batches_and_mixed_precision_resume_exactly(options):
    noisy_run("whole", **options)
    for step in (2, 7):
        crash(noisy_run, "run", at=At(step), **options)
    noisy_run("run", **options)
    assert result("run") == result("whole")


def test_a_recipe_trains_on_when_the_last_batch_would_hold_one_sample(run):
    class_folders("data", 4)
    assert "9 train" in run("train", "classify", "data", "--out", "run", *QUICK[:2], "epochs=1", "batch_size=4")
    assert tiny.logged(key="step") == [1, 2]


def test_a_resume_loads_no_finished_sample():
    loaded = []

    class Recorded(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            loaded.append(index)
            return torch.ones(4), 0

    crash(
        tiny.trainer(checkpoint_every=1, callbacks=[At(3, hook="on_gradients")]).fit, DataLoader(Recorded()), epochs=1
    )
    loaded.clear()
    tiny.trainer(callbacks=[At()]).fit(DataLoader(Recorded()), epochs=1)
    assert loaded == [3, 4, 5, 6, 7]


SCHEDULES = {
    "multi-step": lambda: schedules.per_epoch(lambda o: lr_scheduler.MultiStepLR(o, [1, 3], 0.5)),
    "one-cycle": lambda: schedules.per_step(lambda o: lr_scheduler.OneCycleLR(o, 0.3, total_steps=8)),
    "plateau": lambda: schedules.per_epoch(lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.9)),
    "sequential": lambda: schedules.per_step(
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.8)], [3])
    ),
    "lambda": lambda: schedules.per_step(lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step))),
    "cyclic": lambda: schedules.per_step(lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2)),
    "our plateau": lambda: schedules.plateau("val/loss", 1, min_delta=10, restore_best=True),
    "our one-cycle": schedules.one_cycle,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rates_survive_a_stop_at_every_step(name):
    def fit(folder, step=None):
        run = tiny.trainer(schedule=SCHEDULES[name](), run_dir=folder, checkpoint_every=1, callbacks=[At(step)])
        run.fit(tiny.loader(8), tiny.loader(), epochs=4)

    fit("whole")
    for step in range(1, 9):
        crash(fit, "run", step)
    fit("run")
    assert len(set(tiny.logged("whole", "lr"))) > 2
    assert result("run") == result("whole")


def test_early_stopping_counts_across_resumes_and_stays_stopped(capsys):
    def fit(step=None, epochs=10, hook="on_gradients"):
        stoppers = [callbacks.EarlyStop("val/score", patience=3), At(step, hook=hook)]
        run = tiny.scripted([-1.0, -0.9, -0.95, -0.96, -0.97, 0], callbacks=stoppers, checkpoint_every=1, quiet=False)
        return run.fit(tiny.loader(4), tiny.loader(), epochs=epochs)

    for step in range(1, 5):
        crash(fit, step)
    crash(fit, 5, hook="on_eval")
    assert [row["epoch"] for row in fit()] == [1, 2, 3, 4, 5]
    capsys.readouterr()
    assert len(fit()) == 5
    assert "NOTHING TO TRAIN" in capsys.readouterr().out
    assert tiny.record()["status"] == "stopped"


def test_the_best_survives_a_resume_with_its_weights():
    seen = {}

    def make(*extra):
        keep = At(1, lambda run: seen.update(tiny.weights(run.model)))
        return tiny.scripted([0.9, 0.8, 0.7], monitor="val/score", callbacks=[keep, *extra], checkpoint_every=1)

    crash(make(At(2, hook="on_gradients")).fit, tiny.loader(4), tiny.loader(), epochs=3)
    run = make()
    run.fit(tiny.loader(4), tiny.loader(), epochs=3)
    assert tiny.record()["best"] == {"val/score": {"value": 0.9, "epoch": 1, "step": 1}}
    assert not tiny.same(run.model, seen)
    run.load("best")
    assert tiny.same(run.model, seen)


@pytest.mark.slow
def test_a_finished_run_gives_its_weights_and_says_so(unbroken, capsys):
    noisy_run("run")
    run, history = noisy_run("run", quiet=False)
    assert tiny.same(run.model, unbroken[0])
    assert (history, result("run")) == unbroken[1:]
    assert "has already finished" in capsys.readouterr().out


@pytest.mark.slow
def test_the_same_trainer_goes_back_to_its_checkpoint(unbroken):
    optimizers = []
    failures = [Crashed()]

    def fail_once(run):
        optimizers.append(run)
        if failures:
            raise failures.pop()

    crash(noisy_run, "run", at=At(7, fail_once), checkpoint_every=5)
    train = DataLoader(tiny.fingerprinted(22), 6, shuffle=True)
    optimizers[0].fit(train, DataLoader(tiny.fingerprinted(10, seed=1), 4), epochs=3)
    assert result("run") == unbroken[2]


def test_fit_leaves_the_global_generators_alone():
    run = tiny.trainer(tiny.network())
    treadle.seed(1)
    expected = torch.rand(1), np.random.rand(), random.random()
    treadle.seed(1)
    run.fit(DataLoader(tiny.Noisy(8), 4, shuffle=True), tiny.loader(num_workers=1), epochs=1)
    run.predict(DataLoader(tiny.Noisy(8), 4))
    assert (torch.rand(1), np.random.rand(), random.random()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, partial(torch.optim.SGD, lr=0.1, momentum=0.9)])
def test_channels_last_with_a_fused_optimizer(optimizer_class):
    def fit(folder, step=None):
        treadle.seed(0)
        data = torch.utils.data.TensorDataset(torch.randn(8, 3, 3, 3), torch.arange(8) % 4)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()).to(memory_format=torch.channels_last)
        run = tiny.trainer(
            model,
            optimizer_class(model.parameters(), fused=True),
            run_dir=folder,
            checkpoint_every=1,
            callbacks=[At(step)],
        )
        run.fit(DataLoader(data, 2), epochs=2)

    fit("whole")
    crash(fit, "run", 4)
    fit("run")
    assert result("run") == result("whole")


class WideMomentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter, dtype=torch.float64))
            parameter -= 0.1 * momentum.mul_(0.9).add_(parameter.grad).float()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.second = nn.Linear(4, 4)
        self.table = nn.Embedding(2, 4, sparse=True)
        self.second.weight = self.first.weight
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return self.second(self.first(x) + self.table((x[:, 0] > 0).long())) * (1 + 1 / (1 + self.calls)) + self.mask

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["state of another type", "tied, sparse and extra state", "outside", "two optimizers"])
def test_unusual_state_resumes_exactly(case):
    def fit(folder, step=None):
        model = tiny.linear()
        options = {}
        if case == "state of another type":
            optimizer = WideMomentum(model.parameters())
        elif case == "outside":
            temperature = torch.ones((), requires_grad=True)
            optimizer = torch.optim.Adam([*model.parameters(), temperature])
            options = {"objective": lambda model, batch: cross_entropy(model(batch[0]) * temperature, batch[1])}
        elif case == "two optimizers":
            optimizer = [torch.optim.Adam([model.weight]), torch.optim.RMSprop([model.bias])]
        else:
            model = Tied()
            optimizer = tiny.sgd
            options = {"ema": 0.5}
        run = tiny.trainer(model, optimizer, run_dir=folder, checkpoint_every=1, callbacks=[At(step)], **options)
        run.fit(tiny.loader(), tiny.loader(), epochs=2)

    fit("whole")
    crash(fit, "run", 4)
    fit("run")
    assert result("run") == result("whole")


def test_the_number_of_threads_is_the_first_attempts():
    seen = []
    crash(tiny.trainer(callbacks=[At(2)], checkpoint_every=1).fit, tiny.loader(), epochs=1)
    torch.set_num_threads(2)
    try:
        tiny.trainer(callbacks=[At(3, lambda _: seen.append(torch.get_num_threads()))]).fit(tiny.loader(), epochs=1)
        assert (seen, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(1)


class Holder(callbacks.Callback):
    def __init__(self, setting=1, value=None):
        self.setting = setting
        self.value = value

    def on_step(self, trainer):
        self.value = {"best": np.float32(0.25), "path": Path("a/b"), "counts": Counter({3: 1})}


def test_a_callback_gets_its_state_back_and_keeps_its_settings():
    tiny.trainer(callbacks=[Holder()]).fit(tiny.loader(), epochs=1)
    holder = Holder(setting=2)
    tiny.trainer(callbacks=[holder]).fit(tiny.loader(), epochs=1)
    assert holder.value == {"best": 0.25, "path": Path("a/b"), "counts": {3: 1}}
    assert (type(holder.value["best"]), holder.setting) == (np.float32, 2)


def test_state_that_cannot_be_saved_fails_by_name_before_a_step():
    class UserCallback(callbacks.Callback):
        def state_dict(self):
            return {"things": [object()]}

        def load_state_dict(self, state):
            pass

    with pytest.raises(SettingError, match=r"Holder\.value: it is a Crashed"):
        tiny.trainer(callbacks=[Holder(value=Crashed())])
    with pytest.raises(SettingError, match="UserCallback/things/0: it is a object"):
        tiny.trainer(callbacks=[UserCallback()]).fit(tiny.loader(), epochs=1)
    assert tiny.logged() == []


def fit_with(*, data=None, batch_size=4, shuffle=True, epochs=2, fit=None, **options):
    run = tiny.trainer(**{"metrics": {"accuracy": treadle.metrics.Accuracy()}, **options})
    loaders = DataLoader(data or tiny.points(12), batch_size, shuffle=shuffle), tiny.loader()
    return run, run.fit(*loaders, epochs=epochs, **(fit or {}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed 0, not 1"),
        ({"batch_size": 6}, "batch size 4, not 6"),
        ({"data": tiny.points(13)}, "12 samples, not 13 samples"),
        ({"shuffle": False}, "shuffled, not in order"),
        ({"model": nn.Linear(4, 5)}, r"weight of shape \(3, 4\), not of shape \(5, 4\)"),
        ({"optimizer": lambda model: torch.optim.Adam(model.parameters())}, "SGD, not Adam"),
        ({"monitor": "val/accuracy"}, r"\[val/loss\], not \[val/accuracy\]"),
    ],
)
def test_what_makes_it_another_run_is_refused_with_both_values(change, message):
    fit_with()
    before = result("run"), tiny.record()
    with pytest.raises(SettingError, match=f"{message}.*init_from=run"):
        fit_with(**change, fit={"accept_changes": True})
    assert (result("run"), tiny.record()) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)}, "lr 0.1, not 0.2"),
        ({"schedule": schedules.cosine()}, r"schedule none, not \[\(kind=cosine"),
        ({"clip": 1}, "clip none, not 1"),
        ({"loss": partial(cross_entropy, label_smoothing=0.1)}, "label_smoothing 0.0, not 0.1"),
        ({"settings": {"margin": 2}}, "margin absent, not 2"),
        ({"callbacks": [callbacks.EarlyStop()]}, "EarlyStop absent"),
    ],
)
def test_a_changed_setting_is_refused_unless_accepted_and_then_recorded(change, message):
    fit_with()
    with pytest.raises(SettingError, match=message):
        fit_with(**change)
    with pytest.raises(SettingError, match="has ended, so this change would do nothing"):
        fit_with(**change, fit={"accept_changes": True})
    _, history = fit_with(**change, epochs=3, fit={"accept_changes": True, "extend": "stretch"})
    assert len(history) == 3
    assert [entry["step"] for entry in tiny.record()["changes"]] == [6, 6]


def test_a_changed_layer_without_weights_is_refused():
    fit_with(model=tiny.network())
    model = tiny.network()
    model[3].p = 0.5
    with pytest.raises(SettingError, match=r"layer 3 Dropout\(p=0.3.*not Dropout\(p=0.5"):
        fit_with(model=model)


def test_an_accepted_rate_holds_through_the_next_resume_and_keeps_a_torch_schedulers_place():
    def fit(learning_rate, step=None, **options):
        optimizer = lambda model: torch.optim.SGD(model.parameters(), learning_rate)  # noqa: E731
        halving = schedules.per_step(lambda o: lr_scheduler.ExponentialLR(o, 0.5))
        fit_with(optimizer=optimizer, schedule=halving, callbacks=[At(step)], checkpoint_every=2, fit=options)

    crash(fit, 1.0, 3)
    crash(fit, 8.0, 3, accept_changes=True)
    fit(8.0)
    assert tiny.logged(key="lr") == [1, 0.5, 2, 1, 0.5, 0.25]


def test_a_rate_edited_between_two_fits_is_not_ignored():
    run, _ = fit_with(shuffle=False)
    run.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(SettingError, match=r"lr 0\.1, not 0\.5"):
        run.fit(tiny.loader(), tiny.loader(), epochs=3)
    run.fit(tiny.loader(), tiny.loader(), epochs=3, accept_changes=True)
    assert tiny.logged(key="lr") == [0.1] * 6 + [0.5] * 3


def test_an_unseeded_split_is_refused_even_inside_a_wrapper():
    class Wrapper(Dataset):
        def __init__(self):
            self.inner = random_split(tiny.points(40), [30, 10], torch.Generator().manual_seed(next(seeds)))[0]

        def __len__(self):
            return 30

        def __getitem__(self, index):
            return self.inner[index]

    seeds = iter(range(2))
    fit_with(data=Wrapper())
    with pytest.raises(SettingError, match=r"Subset indices.*treadle\.seed"):
        fit_with(data=Wrapper())


@pytest.mark.parametrize("change", [{"precision": "bf16"}, {"micro_batch": 2}])
def test_what_only_changes_the_bits_goes_on_with_a_warning_and_a_record(change):
    fit_with()
    with pytest.warns(TreadleWarning, match="no longer bit for bit"):
        _, history = fit_with(**change, epochs=3)
    assert (len(history), len(tiny.record()["changes"])) == (3, 2)
    assert "no longer bit for bit" in Path("run/log.txt").read_text()


def test_more_epochs_continue_a_finished_run_and_fewer_are_refused():
    whole, history = fit_with(run_dir="whole", epochs=4)
    fit_with()
    run, continued = fit_with(epochs=4)
    assert tiny.same(run.model, whole.model)
    assert continued == history
    with pytest.raises(SettingError, match=r"set to 4 epochs.*cannot end after 3 epochs"):
        fit_with(epochs=3)


@pytest.mark.parametrize(("extend", "shares"), [("stretch", [6 / 9, 7 / 9, 8 / 9]), ("keep", [5 / 6] * 3)])
def test_a_schedule_that_depends_on_the_length_needs_a_choice(extend, shares):
    fit_with(schedule=schedules.polynomial(1))
    with pytest.raises(SettingError, match=r"2 epochs, not 3 epochs.*stretch.*keep"):
        fit_with(schedule=schedules.polynomial(1), epochs=3)
    crash(fit_with, schedule=schedules.polynomial(1), epochs=3, fit={"extend": extend}, callbacks=[At(7)])
    fit_with(schedule=schedules.polynomial(1), epochs=3)
    assert tiny.logged(key="lr")[6:] == pytest.approx([0.1 * (1 - share) for share in shares])


def test_a_run_that_failed_before_its_first_update_may_start_afresh():
    crash(fit_with, callbacks=[At(0, hook="on_gradients")])
    fit_with(batch_size=6)
    assert tiny.logged(key="step") == [1, 2, 3, 4]


class Clamp(callbacks.Callback):
    def __init__(self, model, strength):
        self.parameters = list(model.parameters())
        self.shared = {"strength": strength, "calls": 0}
        self.before = model.bias.detach()

    @torch.no_grad()
    def on_step(self, trainer):
        self.before = trainer.model.bias + 1
        self.shared["strength"].mul_(0.5)
        self.shared["calls"] += 1
        for parameter in self.parameters:
            parameter.clamp_(-0.3, 0.3)


def test_a_callbacks_tensors_stay_shared_with_the_model_and_the_objective():
    def fit(folder, step=None):
        model = tiny.linear()
        strength = torch.ones(())
        objective = lambda model, batch: strength * cross_entropy(model(batch[0]), batch[1])  # noqa: E731
        user_callbacks = [Clamp(model, strength), At(step)]
        tiny.trainer(model, objective=objective, callbacks=user_callbacks, run_dir=folder, checkpoint_every=1).fit(
            tiny.loader(), epochs=2
        )

    fit("whole")
    crash(fit, "run", 4)
    fit("run")
    assert result("run") == result("whole")


def test_a_script_that_fits_in_stages_resumes():
    def script(folder, step=None):
        run = tiny.trainer(tiny.network(), run_dir=folder, checkpoint_every=1, callbacks=[At(step)])
        run.model[0].requires_grad_(False)
        run.fit(tiny.loader(), epochs=1)
        run.model[0].requires_grad_(True)
        run.optimizer.param_groups[0]["lr"] = 0.01
        run.fit(tiny.loader(), epochs=3, accept_changes=True)

    script("whole")
    for step in (2, 4, 6):
        crash(script, "run", step)
    script("run")
    assert result("run") == result("whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda epochs: schedules.per_step(lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=3 * epochs)),
        lambda epochs: schedules.per_epoch(lambda o: lr_scheduler.CosineAnnealingLR(o, epochs, 0.01)),
    ],
)
def test_a_torch_scheduler_that_ends_with_the_run_needs_a_choice_too(make):
    for folder in ("kept", "stretched"):
        fit_with(schedule=make(2), run_dir=folder)
    with pytest.raises(SettingError, match="extend=keep"):
        fit_with(schedule=make(2), run_dir="kept", epochs=5)
    with pytest.raises(SettingError, match="build it for the new length"):
        fit_with(schedule=make(2), run_dir="kept", epochs=5, fit={"extend": "stretch"})
    fit_with(schedule=make(2), run_dir="kept", epochs=5, fit={"extend": "keep"})
    assert len(set(tiny.logged("kept", "lr")[6:])) == 1
    fit_with(schedule=make(5), run_dir="stretched", epochs=5, fit={"accept_changes": True})
    fit_with(schedule=make(5), run_dir="whole", epochs=5)
    assert tiny.logged("stretched", "lr")[6:] == tiny.logged("whole", "lr")[6:]
