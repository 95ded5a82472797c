"""Runs that a release wrote still open. Those in `stored/` are never written anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import callbacks, metrics, schedules


@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")  # on another torch
@pytest.mark.parametrize(
    "command",
    ["resume run", "train classify digits image_size=8 epochs=3 batch_size=128 optimizer=sgd lr=0.1 --out run"],
)
def test_a_classify_run_stopped_within_an_epoch_ends_where_its_own_release_would(run, command):
    shutil.copytree(Path(__file__).parent / "stored/classify", "run")
    assert json.loads(run("evaluate", "run", "--json", "--split", "val"))["loss"] == pytest.approx(2.15388, abs=1e-4)
    assert "Resuming run at step 15" in run(*command.split(), "device=cpu")
    assert json.loads(Path("run/run.json").read_text())["step"] == 33
    assert json.loads(Path("run/scores.json").read_text())["scores"]["loss"] == pytest.approx(1.3276, abs=2e-3)


def script(folder):
    """It has every kind of state that a checkpoint holds, and draws nothing from torch's generators."""
    x = torch.arange(88.0).view(22, 4).mul(0.7).sin()
    data = TensorDataset(x, x[:, :3].argmax(1))
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    for parameter in model.parameters():
        parameter.data = torch.arange(1.0, parameter.numel() + 1).cos().view_as(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    trainer = treadle.Trainer(
        model,
        optimizer,
        loss=nn.CrossEntropyLoss(),
        metrics={"f1": metrics.F1(3), "auroc": metrics.AUROC()},
        schedule=[
            schedules.warmup(steps=3),
            schedules.plateau(patience=1, min_delta=9, factor=0.5),
            schedules.per_epoch(torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])),
        ],
        callbacks=[callbacks.EarlyStop(patience=4, min_delta=9), callbacks.KeepWeights(every=2)],
        ema=0.9,
        device="cpu",
        run_dir=folder,
    )
    return trainer, (DataLoader(data, 6, shuffle=True), DataLoader(data, 8))


@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")
def test_a_scripts_run_stopped_within_an_epoch_ends_as_an_unbroken_one(capsys, run):
    shutil.copytree(Path(__file__).parent / "stored/script", "run")
    assert "paused" in run("runs", "run")
    (stored, loaders), (unbroken, _) = script("run"), script("unbroken")
    history = stored.fit(*loaders, epochs=9)
    assert "Resuming run at step 10," in capsys.readouterr().out
    assert len(history) == 5
    for row, expected in zip(history, unbroken.fit(*loaders, epochs=9), strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    for label in ("best", "ema", "epoch-2"):
        stored.load(label), unbroken.load(label)
        torch.testing.assert_close(stored.model.state_dict(), unbroken.model.state_dict(), rtol=1e-3, atol=1e-4)
