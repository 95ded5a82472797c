"""The command's time limit, dry run, partial validation, and runs without checkpoints."""

import json
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import tiny
from support.photos import QUICK, class_folders
from support.recipes import WRITE_DATA
from support.scenes import train

from treadle._commands import command_clock
from treadle._commands.partial_loading import with_few_batches

TRAIN = "train", "classify", "data", *QUICK


def last_row(folder):
    header, *_, row = Path(folder, "history.csv").read_text().splitlines()
    return dict(zip(header.split(","), row.split(","), strict=True))


@pytest.fixture
def an_hour_has_passed(monkeypatch):
    """The command spent it before `fit`, as on reading its data."""
    monkeypatch.setattr(command_clock, "elapsed_seconds", lambda: 3600)


@pytest.mark.slow
def test_a_paused_run_is_not_scored_keeps_its_limit_and_ends_on_the_unbroken_bits(run, an_hour_has_passed):
    class_folders("data")
    assert "treadle resume run" in run(*TRAIN, "max_time=1h", "--out", "run")
    run("resume", "run")
    assert (tiny.record()["status"], tiny.record()["step"]) == ("paused", 2)
    assert not Path("run/scores.json").exists()
    run("resume", "run", "max_time=none")
    run(*TRAIN, "max_time=2h", "--out", "whole")
    assert tiny.result("run") == tiny.result("whole")
    assert Path("run/scores.json").read_text() == Path("whole/scores.json").read_text()


@pytest.mark.slow
def test_a_sweep_pauses_as_a_whole(run, an_hour_has_passed):
    class_folders("data")
    sweep = "sweep", *TRAIN[1:], "steps_per_epoch=1", "max_time=1h", "--over", "lr=0.1,0.01", "--out", "s"
    assert re.findall("treadle resume.*", run(*sweep)) == ["treadle resume s"]
    assert "The sweep is paused" in run(*sweep)
    assert tiny.record("s/001")["status"] == "finished"
    assert not Path("s/002").exists()
    assert "The best by" in run("resume", "s", "max_time=none")


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["folds=2"]])
def test_a_pause_prints_one_command_with_the_settings_to_give_again(run, an_hour_has_passed, more):
    class_folders("data")
    cache = f"cache_dir={Path('cache').absolute()}"
    output = run(*TRAIN, *more, "max_time=1h", cache, "--out", "run")
    assert re.findall("treadle resume.*", output) == [f"treadle resume run {cache}"]


def test_the_processes_of_a_launcher_count_from_its_start(monkeypatch):
    monkeypatch.setattr(command_clock, "_started_at", time.monotonic() - 3600)
    command_clock.share_with_ranks()
    command_clock.start()
    assert command_clock.elapsed_seconds() >= 3600


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["max_time=90"], "no length of time"),
        (["pin_every=5min"], "no interval"),
        (["checkpoint_every=none", "max_time=1h"], "needs max_time=none"),
        (["checkpoint_every=none", "pin_every=5"], "needs pin_every=none"),
    ],
)
def test_wrong_limits_are_refused_before_the_data_is_read(refused, settings, message):
    assert message in refused(*TRAIN, *settings)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", WRITE_DATA)
def test_a_dry_run_leaves_no_file(run, recipe):
    WRITE_DATA[recipe]()
    before = sorted(Path().rglob("*"))
    no_memory = [] if recipe == "timeseries" else ["cache_mb=0"]
    printed = run(*train(recipe, *no_memory, out="runs/first"), "--dry-run")
    assert "The final scoring ran" in printed
    assert "The dry run passed" in printed
    assert sorted(Path().rglob("*")) == before


@pytest.mark.slow
def test_one_batch_is_overfitted_and_no_file_is_left(run):
    class_folders("data")
    before = sorted(Path().rglob("*"))
    printed = run(*TRAIN, "--overfit", "--out", "run")
    assert "One batch of 8 samples" in printed
    assert "has not halved" not in printed
    assert sorted(Path().rglob("*")) == before


@pytest.mark.slow
def test_a_partial_validation_sees_every_class_and_the_final_scores_every_sample(run):
    class_folders("data", 20)
    run(*TRAIN, "val_share=0.5", "validation_steps=1", "train_metrics=false", "skip_nonfinite=1", "--out", "run")
    row = last_row("run")
    assert row["val/samples"] == "8"
    assert "train/accuracy" not in row
    assert json.loads(Path("run/scores.json").read_text())["scores"]["samples"] == 30
    run("resume", "run", "validation_steps=2", "train_metrics=true", "epochs=3", "extend=keep")
    assert last_row("run")["val/samples"] == "16"
    assert last_row("run")["train/accuracy"]


@pytest.mark.parametrize("labels", [[0] * 40 + [1] * 40, [0, 1] * 40])
def test_few_batches_have_every_class_in_any_order(labels):
    indices = with_few_batches(SimpleNamespace(), labels, {"batch_size": 4}, 2)["sampler"]
    assert len(set(indices)) == 8
    assert {labels[index] for index in indices} == {0, 1}


def test_few_batches_of_a_retrieval_hold_whole_identities():
    class Sightings(list):
        def sample_group(self, index):
            return index // 4

    indices = with_few_batches(SimpleNamespace(MIN_GROUPS=2), Sightings(range(80)), {"batch_size": 4}, 3)["sampler"]
    assert (len(set(indices)), len({index // 4 for index in indices})) == (12, 3)


@pytest.mark.slow
def test_a_run_without_checkpoints_is_scored_and_its_results_are_not_lost(run, refused):
    class_folders("data")
    run(*TRAIN, "checkpoint_every=none", "--out", "run")
    assert not list(Path("run").glob("checkpoints/*"))
    assert json.loads(run("evaluate", "run", "--json"))["samples"] == 3
    assert "no checkpoint to branch from" in refused("train", "classify", "from_checkpoint=run")
    assert "settings or its data were not these" in refused(*TRAIN, "checkpoint_every=none", "lr=0.5", "--out", "run")
    run(*TRAIN, "--out", "other")
    branch = "train", "classify", "from_checkpoint=other", "checkpoint_every=none", "--out", "run"
    assert "started with from_checkpoint=none" in refused(*branch)
