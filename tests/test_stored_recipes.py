"""A stored run of every recipe, a slimmed run and a sweep, as release 0.1.0 wrote them from generated data.

Each was stopped within an epoch. Its `expected.json` holds what that release gave: the scores and some answers of the
stored weights, and the loss of every step once the run had been resumed. None of these files is ever written anew.
"""

import json
import shutil
from pathlib import Path

import pytest
from support import tiny

import treadle

STORED = Path(__file__).parent / "stored/format-1"
RUNS = ["photos", "segment", "keypoints", "reid", "handpose", "timeseries", "slim"]

pytestmark = pytest.mark.filterwarnings("ignore:.*no longer bit for bit")


def unpack(name):
    """Copy the run and its data into the working folder. Gives the run's folder and the expected values."""
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    return "run/002" if name == "sweep" else "run", json.loads(Path("expected.json").read_text())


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
    assert tiny.logged(folder, "loss") == pytest.approx(expected["losses"], rel=2e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_predicts_as_in_its_own_release(name):
    folder, expected = unpack(name)
    answers = treadle.load(folder).predict("data/images" if Path("data/images").exists() else "data")
    by_name = {Path(sample).as_posix(): answer for sample, answer in answers}
    for sample, values in expected["answers"].items():
        answer = by_name[sample].astype(float).ravel()
        assert answer[:: max(1, answer.size // 8)][:8].tolist() == pytest.approx(values, rel=1e-3, abs=1e-3)
