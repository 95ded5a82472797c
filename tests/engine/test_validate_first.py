"""With `validate_first`, the starting weights compete for best, and training goes as it would without."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from support import processes, tiny
from support.recipes import WRITE_DATA
from support.scenes import train
from support.tiny import At
from torch.utils.data import DataLoader, TensorDataset

from treadle import callbacks, schedules


def worsening_run(folder="run", at=None, validate_first=True, **options):
    """Training learns wrong labels, so no step does as well as the starting weights."""
    inputs, labels = tiny.points(24).tensors
    model = tiny.network()
    stopper = callbacks.EarlyStop(patience=3)
    trainer = tiny.trainer(model, run_dir=folder, callbacks=[stopper, at or At()], ema=0.5, **options)
    train = DataLoader(TensorDataset(inputs, torch.zeros_like(labels)), 12, shuffle=True)
    val = DataLoader(TensorDataset(inputs, torch.ones_like(labels)), 12)
    trainer.fit(train, val, epochs=8, validate_first=validate_first)
    return trainer, val


def test_the_starting_weights_are_best_if_training_only_harms(capsys):
    trainer, val = worsening_run(monitor=["val/loss", "val_ema/loss"], quiet=False)
    first = trainer.history[0]
    expected = tiny.trainer(tiny.network(), None).evaluate(val)["loss"]
    assert first.keys() == {"epoch", "step", "val/loss", "val/samples", "val_ema/loss", "val_ema/samples"}
    assert first["epoch"] == first["step"] == 0
    assert first["val/loss"] == first["val_ema/loss"] == expected
    for label in ("best", "best:val_ema/loss"):
        trainer.load(label)
        assert tiny.same(trainer.model, tiny.network())
    assert "at epoch 0, step 0." in capsys.readouterr().out
    assert "epoch 0, step 0" in Path("run/report.html").read_text()


def test_training_stopping_and_plateaus_go_as_without_it():
    plateau = partial(schedules.plateau, patience=1, restore_best=True)
    plain, _ = worsening_run("plain", validate_first=False, schedule=plateau())
    trainer, _ = worsening_run(schedule=plateau())
    assert trainer.history[1:] == plain.history
    assert tiny.same(trainer.model, plain.model)


def test_a_torch_plateau_scheduler_does_not_catch_up_on_the_first_row():
    def rates(folder, lengths, **options):
        for epochs in lengths:
            model = tiny.linear()
            optimizer = torch.optim.SGD(model.parameters(), 1e-6)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.5, eps=0)
            schedule = schedules.per_epoch(scheduler, monitor="val/loss")
            trainer = tiny.trainer(model, optimizer, run_dir=folder, schedule=schedule)
            trainer.fit(tiny.loader(), tiny.loader(), epochs=epochs, **options)
        return tiny.logged(folder, "lr")

    assert rates("resumed", [1, 5], validate_first=True) == rates("plain", [5])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_in_the_first_step_resumes_on_the_same_bytes(number):
    worsening_run("whole")
    assert processes.call(worsening_run, "run", At(0, number, "on_gradients"))
    worsening_run("run")
    assert tiny.result("run") == tiny.result("whole")


def _history_on_ranks(parallel):
    return worsening_run(parallel=parallel)[0].history


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_several_processes_keep_the_starting_weights(parallel):
    histories = processes.results_on(2, _history_on_ranks, parallel)
    assert histories[0] == histories[1]
    trainer = tiny.trainer(tiny.network(), None)
    trainer.load("best")
    assert tiny.same(trainer.model, tiny.network())


def test_it_does_nothing_past_the_first_step_or_without_a_validation_set():
    tiny.trainer().fit(tiny.loader(), tiny.loader(), epochs=1)
    resumed = tiny.trainer().fit(tiny.loader(), tiny.loader(), epochs=2, validate_first=True)
    alone = tiny.trainer(run_dir="alone").fit(tiny.loader(), epochs=2, validate_first=True)
    assert [row["epoch"] for row in resumed] == [row["epoch"] for row in alone] == [1, 2]


@pytest.mark.slow
def test_a_recipe_that_starts_from_a_run_ends_no_worse_on_validation(run):
    WRITE_DATA["timeseries"]()
    run(*train("timeseries", "epochs=3", "lr=0.01"))
    out = run(*train("timeseries", "epochs=1", "lr=1e-30", "init_from=run", out="next"))
    assert "best weights (epoch 0" in out
    assert json.loads(Path("next/run.json").read_text())["status"] == "finished"
