"""A resume is of the same run, or is refused: its loss, its seed, and a stop that the user lifts."""

import shutil
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import stored_script, tiny
from support.paths import STORED
from support.tiny import At
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import treadle
from treadle import callbacks
from treadle.errors import SettingError


def compiled(body, comment=""):
    """A function `loss` from its source, as an edited script would define it."""
    names = {"cross_entropy": cross_entropy, "__name__": "script"}
    exec(
        f"{comment}\ndef scale(value): return {body}\ndef loss(o, t):\n {comment}\n return scale(cross_entropy(o, t))",
        names,
    )
    return names["loss"]


def scaled(output, target, factor=1):
    return factor * cross_entropy(output, target)


def closed_over(factor):
    return lambda output, target: factor * cross_entropy(output, target)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, output, target):
        return scaled(output, target, self.factor)


SWAPS = {
    "torch's for one's own": ({"loss": cross_entropy}, {"loss": scaled}),
    "one's own for torch's": ({"loss": scaled}, {"loss": nn.CrossEntropyLoss()}),
    "a loss for an objective": ({"loss": cross_entropy}, {"objective": lambda m, b: cross_entropy(m(b[0]), b[1])}),
    "a function that it calls": ({"loss": compiled("value")}, {"loss": compiled("2 * value")}),
    "a keyword": ({"loss": partial(scaled, factor=2)}, {"loss": partial(scaled, factor=3)}),
    "an enclosed number": ({"loss": closed_over(0.5)}, {"loss": closed_over(0.7)}),
    "an attribute": ({"loss": Scaled(2)}, {"loss": Scaled(3)}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), SWAPS.values(), ids=SWAPS)
def test_another_loss_is_refused_unless_accepted_and_is_then_recorded(first, second):
    tiny.trainer(**first).fit(tiny.loader(), epochs=1)
    with pytest.raises(SettingError, match=r"was started with loss.*accept_changes"):
        tiny.trainer(**second).fit(tiny.loader(), epochs=2)
    assert len(tiny.trainer(**second).fit(tiny.loader(), epochs=2, accept_changes=True)) == 2
    assert tiny.record()["changes"][0]["change"].startswith("loss")


def test_comments_and_layout_are_no_change_of_the_loss():
    tiny.trainer(loss=compiled("2 * value")).fit(tiny.loader(), epochs=1)
    assert len(tiny.trainer(loss=compiled("2*value", '"""Now explained."""')).fit(tiny.loader(), epochs=2)) == 2


def losses_after(script_seed, folder, epochs=2, **options):
    model = tiny.network()
    treadle.seed(script_seed)
    trainer = tiny.trainer(model, run_dir=folder, **options)
    return [row["train/loss"] for row in trainer.fit(DataLoader(tiny.points(12), 4, shuffle=True), epochs=epochs)]


def test_an_unnamed_seed_follows_treadle_seed():
    assert losses_after(1, "one") != losses_after(2, "two") == losses_after(1, "named", seed=2)


def test_a_stored_run_keeps_its_seed_but_never_answers_for_another():
    losses_after(1, "run", epochs=1)
    with pytest.raises(SettingError, match=r"treadle.seed\(1\), not treadle.seed\(2\)"):
        losses_after(2, "run", epochs=1)
    assert losses_after(2, "run") == losses_after(1, "whole")


@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")
def test_a_run_of_the_first_release_keeps_its_seed():
    shutil.copytree(STORED / "script", "run")
    treadle.seed(42)
    trainer, loaders = stored_script.build("run")
    assert len(trainer.fit(*loaders, epochs=9)) == 5
    assert tiny.record()["settings"]["seed"] == 0


def fit_stopping(hooks, folder="run", **options):
    trainer = tiny.trainer(tiny.network(), callbacks=hooks, run_dir=folder)
    trainer.fit(tiny.loader(), **options)
    return trainer


@pytest.mark.parametrize(
    "fit_options", [{"steps": 12}, {"steps": 8, "accept_changes": True}], ids=["longer", "no stopper"]
)
def test_a_stopped_run_goes_on_with_its_optimizers_state_when_the_user_asks(fit_options):
    stopper = At(4, lambda run: run.stop("time limit"))
    assert fit_stopping([stopper], steps=8).step == 4
    assert fit_stopping([], steps=8).step == 4
    assert fit_stopping([stopper], steps=8, accept_changes=True).step == 4
    assert tiny.same(fit_stopping([], **fit_options).model, fit_stopping([], "whole", **fit_options).model)
    assert tiny.record()["status"] == "finished"


def test_early_stopping_waits_anew_in_a_run_that_goes_on():
    def fit(patience, **options):
        trainer = tiny.scripted(range(0, -20, -1), callbacks=[callbacks.EarlyStop("val/score", patience)])
        return len(trainer.fit(tiny.loader(4), tiny.loader(4), **options))

    assert fit(2, epochs=10) == 3
    assert fit(4, epochs=10, accept_changes=True) == 5
    assert fit(4, epochs=20) == 9


def fold(number, wrap=lambda points: points):
    return DataLoader(wrap(tiny.points(12, seed=number)), 4)


def as_table(points):
    import datasets

    inputs, labels = points.tensors
    return datasets.Dataset.from_dict({"x": inputs.tolist(), "y": labels.tolist()}).with_format("torch")


def either_batch(model, batch):
    inputs, labels = batch.values() if isinstance(batch, dict) else batch
    return cross_entropy(model(inputs), labels)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda points: points, list, as_table], ids=["tensors", "list", "datasets"])
@pytest.mark.parametrize(("train", "val", "name"), [(2, 1, "train"), (0, 2, "val")])
def test_another_fold_in_a_finished_runs_folder_is_refused(wrap, train, val, name):
    history = tiny.trainer(objective=either_batch).fit(fold(0, wrap), fold(1, wrap), epochs=2)
    before = tiny.result("run")
    with pytest.raises(SettingError, match=f"other data: the samples of '{name}'"):
        tiny.trainer(objective=either_batch).fit(fold(train, wrap), fold(val, wrap), epochs=2)
    assert tiny.result("run") == before
    assert tiny.trainer(objective=either_batch).fit(fold(0, wrap), fold(1, wrap), epochs=2) == history


def test_other_data_is_recorded_once_it_is_accepted():
    tiny.trainer().fit(fold(0, list), epochs=1)
    with pytest.raises(SettingError, match="other data"):
        tiny.trainer().fit(fold(1, list), epochs=2)
    tiny.trainer().fit(fold(1, list), epochs=2, accept_changes=True)
    assert "data of train: other samples" in str(tiny.record())


def test_a_script_may_train_its_stages_on_different_data_but_not_its_folds():
    def script(folder, first=0, crash=None):
        run = tiny.trainer(run_dir=folder, callbacks=[At(crash)], checkpoint_every=1)
        run.fit(fold(first, list), epochs=1)
        run.fit(fold(1, list), epochs=3)
        return run

    whole = script("whole")
    for step in (2, 4, 7):
        with pytest.raises(tiny.Crashed):
            script("run", crash=step)
    assert tiny.same(script("run").model, whole.model)
    with pytest.raises(SettingError, match="other data"):
        script("run", first=2)
    with pytest.raises(SettingError, match="other data"):
        whole.fit(fold(2, list), epochs=3)


def with_options(strength=0, smoothing=0.0, mode="mean", log_every=10):
    options = SimpleNamespace(strength=strength, mode=mode, log_every=log_every, unread=log_every, most=log_every)
    criterion = nn.CrossEntropyLoss(label_smoothing=smoothing)
    began = time.time()

    def objective(model, batch):
        output = model(batch[0])
        assert options.log_every > 0 < began
        if len(output) > options.most:
            raise ValueError("too many")
        return criterion(output, batch[1]) + options.strength * getattr(output, options.mode)()

    return tiny.trainer(objective=objective)


@pytest.mark.parametrize("change", [{"strength": 1}, {"smoothing": 0.5}, {"mode": "sum"}], ids=str)
def test_the_options_that_an_objective_reads_are_compared_and_side_matters_are_not(change):
    history = with_options().fit(tiny.loader(), epochs=1)
    with pytest.raises(SettingError, match=f"loss setting .*{next(iter(change))}"):
        with_options(**change).fit(tiny.loader(), epochs=1)
    assert with_options(log_every=5).fit(tiny.loader(), epochs=1) == history


def test_a_script_may_change_a_weight_of_its_loss_between_stages():
    strength = 0.0
    trainer = tiny.trainer(objective=lambda model, batch: model(batch[0]).square().mean() * strength)
    trainer.fit(tiny.loader(), epochs=1)
    strength = 0.5
    assert trainer.fit(tiny.loader(), epochs=2)[-1]["train/loss"] > 0
    assert "loss setting strength: 0.0 -> 0.5" in str(tiny.record()["changes"])


def with_a_scale_outside(folder):
    model = tiny.linear()
    scale = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1)
    objective = lambda model, batch: cross_entropy(model(batch[0]) * scale, batch[1])  # noqa: E731
    tiny.trainer(model, optimizer, objective=objective, run_dir=folder).fit(tiny.loader(), epochs=2)
    return scale.item()


@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")
def test_a_run_of_the_first_release_gives_back_what_it_trained_outside_the_model():
    shutil.copytree(STORED / "format-1/outside", "stored")
    assert with_a_scale_outside("stored") == pytest.approx(with_a_scale_outside("new"))
    assert with_a_scale_outside("stored") != 1
