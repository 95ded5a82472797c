"""Runs that a release wrote still open. Those in `stored/` are never written anew."""

import json
import shutil
from pathlib import Path

import pytest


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
