"""Hyperparameter search with `treadle sweep`: resuming, random search and the report."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from support import processes, tiny
from support.photos import QUICK, class_folders, command_in_child, photo
from support.subjects import table, visits

from treadle._commands.sweeping import Sweep

SWEEP = ("sweep", "classify", "data", *QUICK, "optimizer=sgd", "--over", "lr=0.05,1e30", "--over", "seed=0..1", "--out")


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_passes_over_what_diverges(run, refused):
    class_folders("data")
    out = run(*SWEEP, "whole")
    listed = json.loads(run("runs", "whole", "--json"))
    assert [(row["settings/lr"], row["settings/seed"], row["status"]) for row in listed] == [
        (0.05, 0, "finished"), (0.05, 1, "finished"), (1e30, 0, "failed"), (1e30, 1, "failed"),
    ]  # fmt: skip
    assert f"validation score is {max(listed[:2], key=lambda row: row['best/val/accuracy'])['path']}." in out
    process = processes.start(command_in_child, *SWEEP, "killed")
    processes.wait_until(lambda: any(Path("killed/002/checkpoints").glob("step-*")))
    os.killpg(process.pid, signal.SIGKILL)
    assert processes.finish(process) == -signal.SIGKILL
    assert "Run 1 of 4, done before" in run("resume", "killed")
    assert [tiny.result(f"killed/00{n}") for n in (1, 2)] == [tiny.result(f"whole/00{n}") for n in (1, 2)]
    assert run(*SWEEP, "killed").count("done before") == 4
    assert "4 runs" in Path("killed/report.html").read_text()
    assert "a sweep over other settings" in refused(*SWEEP, "killed", "momentum=0.5")
    assert "shapes the sweep's runs" in refused("resume", "killed", "lr=1")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["classify", "timeseries"])
def test_a_finished_sweep_takes_its_data_from_another_place_but_no_other_data(run, refused, recipe):
    def sweep(data):
        settings = QUICK[:2] if recipe == "classify" else ["width=8", "members=1"]
        return "sweep", recipe, data, *settings, "epochs=1", "--over", "lr=0.1", "--out", "a sweep é"

    if recipe == "classify":
        class_folders("data", 4)
    else:
        table(visits(30))
    run(*sweep("data"))
    shutil.move("data", "moved")
    assert "done before" in run(*sweep("moved"))
    before = Path("a sweep é/sweep.json").read_bytes()
    shutil.copytree("moved", "data")
    if recipe == "classify":
        photo(max(Path("data").glob("*/*.jpg")), (9, 9, 9))
    else:
        table(visits(30, first=30))
    for command in (sweep("data"), ("resume", "a sweep é", "data=data")):
        assert "data does not hold the data that a sweep é/001 was trained on" in refused(*command)
    assert Path("a sweep é/sweep.json").read_bytes() == before


def test_a_random_search_covers_its_ranges_and_can_be_lengthened(refused):
    def drawn(count):
        over = ["lr=1e-4..1e-1", "batch_size=8..32", "milestones=[0.5],[0.6,0.8]", "colour=0..1", "seed=0..1"]
        return [trial["settings"] for trial in Sweep.planned("classify", "digits", {}, over, count).trials]

    trials = drawn(90)
    assert trials[:5] == drawn(5)
    assert all(
        20 < sum(10**power <= trial["lr"] < 10 ** (power + 1) for trial in trials) < 40 for power in (-4, -3, -2)
    )
    assert {trial["batch_size"] for trial in trials} <= set(range(8, 33))
    assert {len(trial["milestones"]) for trial in trials} == {1, 2}
    assert {trial["seed"] for trial in trials} == {0, 1}
    assert len({trial["colour"] for trial in trials}) > 50
    for over, text in [
        ("lrr=1,2", "Did you mean 'lr'"),
        ("lr=0.1,-1", "lr=-1"),
        ("lr=0.1..0.5", "--random"),
        ("lr", "key=a,b"),
        ("data=a,b", "not both"),
    ]:
        assert text in refused("sweep", "classify", "digits", "--over", over, "--out", "sweep")
    assert not Path("sweep").exists()


@pytest.mark.slow
def test_a_sweeps_report_shows_the_findings_about_its_data(run):
    class_folders("data", 4)
    Path("data/red/broken.jpg").write_text("no image")
    sweep = "sweep", "classify", "data", *QUICK[:2], "epochs=1", "skip_bad=true", "--over", "lr=0.1,0.2", "--out", "s"
    run(*sweep)
    assert "All runs: 1 file(s) cannot be used" in Path("s/report.html").read_text()
    assert run(*sweep).count("done before") == 2
