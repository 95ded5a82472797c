"""Runs that a release wrote still open. Those in `stored/` are never written anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import stored_script
from support.paths import STORED


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")  # on another torch
@pytest.mark.parametrize(
    "command",
    ["resume run", "train classify digits image_size=8 epochs=3 batch_size=128 optimizer=sgd lr=0.1 --out run"],
)
def test_a_classify_run_stopped_within_an_epoch_ends_where_its_own_release_would(run, command):
    shutil.copytree(STORED / "classify", "run")
    assert json.loads(run("evaluate", "run", "--json", "--split", "val"))["loss"] == pytest.approx(2.15388, abs=1e-4)
    assert "Resuming run at step 15" in run(*command.split(), "device=cpu")
    assert json.loads(Path("run/run.json").read_text())["step"] == 33
    assert json.loads(Path("run/scores.json").read_text())["scores"]["loss"] == pytest.approx(1.3276, abs=2e-3)


@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")
def test_a_scripts_run_stopped_within_an_epoch_ends_as_an_unbroken_one(capsys, run):
    shutil.copytree(STORED / "script", "run")
    assert "paused" in run("runs", "run")
    stored, loaders = stored_script.build("run")
    unbroken, _ = stored_script.build("unbroken")
    history = stored.fit(*loaders, epochs=9)
    assert "Resuming run at step 10," in capsys.readouterr().out
    assert len(history) == 5
    for row, expected in zip(history, unbroken.fit(*loaders, epochs=9), strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    for label in ("best", "ema", "epoch-2"):
        stored.load(label)
        unbroken.load(label)
        torch.testing.assert_close(stored.model.state_dict(), unbroken.model.state_dict(), rtol=1e-3, atol=1e-4)
