"""The time limit, limits on batches, and a run with no checkpoints."""

from datetime import timedelta
from pathlib import Path

import pytest
import torch
from support import processes, tiny
from torch.utils.data import DataLoader

from treadle import metrics, schedules
from treadle._engine.intervals import parse_duration
from treadle.errors import SettingError

AT_ONCE = "0.000001s"


def noisy(folder, at=None, **options):
    trainer = tiny.trainer(
        tiny.network(),
        run_dir=folder,
        metrics={"accuracy": metrics.Accuracy()},
        callbacks=[tiny.Jitter(), at or tiny.At()],
        schedule=schedules.cosine(),
        ema=0.9,
        checkpoint_every=1,
    )
    trainer.fit(DataLoader(tiny.Noisy(18), 6, shuffle=True), DataLoader(tiny.Noisy(10, 1), 4), epochs=2, **options)
    return trainer


def pause_at_every_step():
    noisy("unbroken")
    for step in range(1, 6):
        trainer = noisy("paused", max_time=AT_ONCE)
        assert (trainer.step, trainer.finished) == (step, False)
        assert not trainer.is_main or tiny.record("paused")["status"] == "paused"
    assert noisy("paused", max_time=AT_ONCE).finished


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_run_cut_by_its_time_limit_ends_on_the_unbroken_runs_bytes(ranks):
    if ranks == 1:
        pause_at_every_step()
    else:
        processes.results_on(ranks, pause_at_every_step)
    assert tiny.result("paused") == tiny.result("unbroken")


def test_a_script_in_stages_does_not_begin_the_next_while_one_is_paused():
    def script(folder, **options):
        trainer = tiny.trainer(run_dir=folder)
        loader = tiny.loader()
        trainer.fit(loader, epochs=1, **options)
        trainer.optimizer.param_groups[0]["lr"] = 0.01
        trainer.fit(loader, epochs=2, accept_changes=True, **options)
        return trainer

    steps = [script("paused", max_time=AT_ONCE).step for _ in range(5)]
    assert steps == [1, 2, 4, 5, 6]
    script("unbroken")
    assert tiny.logged("paused") == tiny.logged("unbroken")


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("90s", 90), ("2h", 7200), ("1h 30min", 5400), ("1.5 hours", 5400), ("01:30:00", 5400), ("1-00:00:10", 86410),
     ("00:12:00:00", 43200), (timedelta(minutes=2), 120)],
)  # fmt: skip
def test_lengths_of_time(value, seconds):
    assert parse_duration("max_time", value) == seconds


@pytest.mark.parametrize("value", [60, "60", "12:30", "2epochs", "0s", "-1h", "", timedelta(seconds=-1)])
def test_what_is_no_length_of_time_is_refused(value):
    with pytest.raises(SettingError, match="with its unit"):
        tiny.trainer().fit(tiny.loader(), epochs=1, max_time=value)


@pytest.mark.parametrize("make_loader", [lambda: tiny.loader(20, shuffle=True), lambda: list(tiny.loader(20))])
def test_steps_per_epoch_ends_epochs_and_the_data_goes_on(make_loader):
    limited = tiny.trainer(run_dir="limited", schedule=schedules.cosine())
    history = limited.fit(make_loader(), epochs=4, steps_per_epoch=3)
    assert [(row["epoch"], row["step"], row["train/samples"]) for row in history] == [
        (n, 3 * n, 12) for n in (1, 2, 3, 4)
    ]
    plain = tiny.trainer(schedule=schedules.cosine())
    plain.fit(make_loader(), steps=12)
    assert tiny.same(limited.model, plain.model)


def test_limited_epochs_resume_exactly_and_keep_their_limits():
    limits = {"steps_per_epoch": 4, "validation_steps": 2}
    noisy("unbroken", **limits)
    with pytest.raises(tiny.Crashed):
        noisy("broken", tiny.At(6), **limits)
    with pytest.raises(SettingError, match="steps_per_epoch 4, not none"):
        noisy("broken", validation_steps=2)
    noisy("broken", **limits)
    assert tiny.result("broken") == tiny.result("unbroken")


@pytest.mark.parametrize("as_stream", [False, True])
def test_validation_steps_scores_the_first_batches(as_stream):
    trainer = tiny.trainer()
    val = list(tiny.loader(20)) if as_stream else tiny.loader(20)
    row = trainer.fit(tiny.loader(), val, epochs=1, validation_steps=2)[-1]
    inputs, targets = tiny.points(20)[:8]
    assert row["val/samples"] == 8
    assert row["val/loss"] == pytest.approx(torch.nn.functional.cross_entropy(trainer.model(inputs), targets).item())
    assert trainer.evaluate(val)["samples"] == 20


def test_a_run_without_checkpoints_keeps_its_logs_and_its_best_weights():
    trainer = tiny.scripted([1, 3, 2], checkpoint_every=None, monitor="val/score")
    trainer.fit(tiny.loader(), tiny.loader(), epochs=3)
    assert not tiny.checkpoints("run")
    assert len(tiny.logged()) == 9
    trainer.load("best")
    two_epochs = tiny.trainer(run_dir="other")
    two_epochs.fit(tiny.loader(), epochs=2)
    assert tiny.same(trainer.model, two_epochs.model)


def test_with_monitor_off_too_no_tensor_is_written():
    tiny.trainer(checkpoint_every=None, monitor=False).fit(tiny.loader(), tiny.loader(), epochs=2)
    assert not list(Path("run").rglob("*.safetensors"))
    assert tiny.record()["status"] == "finished"


def test_a_run_without_checkpoints_starts_again_only_as_the_same_run():
    with pytest.raises(tiny.Crashed):
        tiny.trainer(checkpoint_every=None, callbacks=[tiny.At(5)]).fit(tiny.loader(), epochs=2)
    trainer = tiny.trainer(checkpoint_every=None)
    assert trainer.fit(tiny.loader(), epochs=2) == tiny.trainer(run_dir="other").fit(tiny.loader(), epochs=2)
    for again, epochs in [(trainer, 2), (tiny.trainer(checkpoint_every=None), 3), (tiny.trainer(clip=1.0), 2)]:
        with pytest.raises(SettingError, match="no checkpoint to go on from"):
            again.fit(tiny.loader(), epochs=epochs)
    with pytest.raises(SettingError, match="no checkpoint to go on from"):  # another fold of the same size
        tiny.trainer(checkpoint_every=None).fit(DataLoader(tiny.points(12, seed=5), 4), epochs=2)
    assert tiny.logged() == tiny.logged("other")


def test_what_needs_checkpoints_is_refused_without_them():
    with pytest.raises(SettingError, match="pin_every needs"):
        tiny.trainer(checkpoint_every=None, pin_every=5)
    with pytest.raises(SettingError, match="max_time needs"):
        tiny.trainer(checkpoint_every=None).fit(tiny.loader(), epochs=1, max_time="1h")
    tiny.trainer().fit(tiny.loader(), epochs=1)
    with pytest.raises(SettingError, match="has checkpoints"):
        tiny.trainer(checkpoint_every=None).fit(tiny.loader(), epochs=2)
