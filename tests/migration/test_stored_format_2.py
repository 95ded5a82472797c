"""The runs of format 2 that `support.stored_runs` wrote still give what they gave then."""

import json
import shutil
from pathlib import Path

import pytest
from support import tiny
from support.paths import STORED
from support.stored_runs import JOBS, results

from treadle._checkpoint.store import Checkpoint


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no longer bit for bit")  # on another torch or release
@pytest.mark.parametrize("name", JOBS)
def test_a_run_of_format_2_opens_whole_predicts_and_resumes(run, name):
    shutil.copytree(STORED / "format-2" / name, ".", dirs_exist_ok=True)
    checkpoints = [Checkpoint.verified(path) for path in Path("run").glob("**/checkpoints/step-*")]
    assert {checkpoint.manifest["format"] for checkpoint in checkpoints} == {2}
    assert ("paused" if JOBS[name].paused_at else "finished") in run("runs", "run")
    assert "left out" not in run("report", "run", "--out", "page.html")

    expected = json.loads(Path("expected.json").read_text())
    actual = results(JOBS[name])
    assert {key: actual["scores"][key] for key in expected["scores"]} == pytest.approx(expected["scores"], 1e-3, 1e-4)
    assert actual["answers"].keys() == expected["answers"].keys()
    for sample, values in expected["answers"].items():
        assert actual["answers"][sample] == pytest.approx(values, rel=1e-3, abs=1e-3)
    assert actual["losses"] == pytest.approx(expected["losses"], rel=2e-3)
    assert tiny.record()["status"] == "finished"
