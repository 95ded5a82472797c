"""A stored run of every recipe, a slimmed run and a sweep, as release 0.1.0 wrote them from generated data.

Each was stopped within an epoch. Its `expected.json` holds what that release gave: the scores and some answers of the
stored weights, and the loss of every step once the run had been resumed. None of these files is ever written anew.
"""

import json
import shutil
from pathlib import Path

import pytest
from support import paths, tiny

import treadle
from treadle._commands.sweeping import Sweep
from treadle._migration.checkpoint import ResumingFit, migrate_state

STORED = paths.STORED / "format-1"
RUNS = ["photos", "segment", "keypoints", "reid", "handpose", "timeseries", "slim"]
RELEASE_CHANGE = f"treadle: 0.1.0 -> {treadle.__version__}"

pytestmark = pytest.mark.filterwarnings("ignore:.*no longer bit for bit")


def unpack(name):
    """Copy the run and its data into the working folder. Gives the run's folder and the expected values."""
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    return "run/002" if name == "sweep" else "run", json.loads(Path("expected.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RUNS, "sweep"])
def test_a_stored_run_scores_reports_and_resumes_as_in_its_own_release(run, name):
    folder, expected = unpack(name)
    scores = json.loads(run("evaluate", folder, "--json", "--split", "val", "device=cpu"))
    wanted = {key: value for key, value in expected["scores"].items() if not key.endswith(("_low", "_high"))}
    wanted = {key: value for key, value in wanted.items() if value is not None}
    assert {key: scores[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-4)
    assert "interrupted" in run("runs", "run")
    run("report", "run", "--out", "page.html")
    assert next(iter(tiny.record(folder)["best"])) in Path("page.html").read_text("utf-8")

    assert f"at step {expected['step']}," in run("resume", "run", "device=cpu")
    assert tiny.record(folder)["status"] == "finished"
    assert {"step": expected["step"], "change": RELEASE_CHANGE} in tiny.record(folder)["changes"]
    assert tiny.logged(folder, "loss") == pytest.approx(expected["losses"], rel=2e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_predicts_as_in_its_own_release(name):
    folder, expected = unpack(name)
    answers = treadle.load(folder).predict("data/images" if Path("data/images").exists() else "data")
    by_name = {Path(sample).as_posix(): answer for sample, answer in answers}
    for sample, values in expected["answers"].items():
        answer = by_name[sample].astype(float).ravel()
        assert answer[:: max(1, answer.size // 8)][:8].tolist() == pytest.approx(values, rel=1e-3, abs=1e-3)


@pytest.mark.slow
def test_the_command_that_started_a_run_resumes_it_and_names_the_new_release(run):
    unpack("handpose")
    settings = ["epochs=3", "batch_size=4", "optimizer=sgd", "lr=0.01", "image_size=32", "device=cpu"]
    with pytest.warns(treadle.errors.TreadleWarning, match=f"no longer bit for bit.*{RELEASE_CHANGE}"):
        out = run("train", "handpose", "data", *settings, "--out", "run")
    assert "Resuming run" in out
    assert "Changed" not in out
    assert tiny.record("run")["info"]["settings"]["tables"] == "basic"


def test_the_command_that_started_a_sweep_continues_it():
    unpack("sweep")
    stored = Sweep.find(Path("run"))
    as_written = json.loads(Path("run/sweep.json").read_text())["trials"][0]["settings"]
    del as_written["lr"]
    rates = ",".join(str(trial["settings"]["lr"]) for trial in stored.trials)
    planned = Sweep.planned("timeseries", "data", as_written, [f"lr={rates}"], None)
    assert planned.trials[0]["settings"]["copies"] == "near"
    assert planned.to_continue(Path("run")).trials[0]["settings"]["copies"] == "ignore"


def test_a_metric_of_format_1_gets_its_second_reading():
    signature = {"fixed": {}, "changeable": {"": {}}, "tensors": {}}
    state = {"identity": signature, "running": {"metrics": [{"f1": {"tp": 3}, "mae": {"sum": 2}}]}}
    migrated = migrate_state(state, {"format": 1, "files": {}}, ResumingFit(str, (), ["f1"]))
    expected = {"f1": {"tp": 3, "as logits": {"tp": 3}, "saw logits": False}, "mae": {"sum": 2}}
    assert migrated["running"]["metrics"] == [expected]
