"""Features in pairs, through the command. Each pair works, or is refused before the data is read."""

import json
from pathlib import Path

import pytest
from support import processes, tiny
from support.photos import QUICK, class_folders
from support.stored_runs import command

TRAIN = "train", "classify", "data", *QUICK


@pytest.mark.parametrize(
    ("settings", "message"), [([], "needs micro_batch"), (["micro_batch=2", "parallel=fsdp"], "cannot be combined")]
)
def test_what_does_not_go_with_invariant_is_refused_before_the_data_is_read(refused, settings, message):
    assert message in refused(*TRAIN, "invariant=true", *settings)


def train_invariant_and_sharded():
    command(*TRAIN, "invariant=true", "micro_batch=2", "--out", "two")
    command(*TRAIN, "parallel=fsdp", "--out", "sharded")


@pytest.mark.slow
def test_a_recipe_is_invariant_and_one_process_branches_from_a_sharded_run(run):
    class_folders("data", 4)
    processes.results_on(2, train_invariant_and_sharded)
    run(*TRAIN, "invariant=true", "micro_batch=2", "--out", "one")
    for name in ("history.csv", "scores.json"):
        assert Path("one", name).read_bytes() == Path("two", name).read_bytes()

    run("train", "classify", "from_checkpoint=sharded", "epochs=3", "--out", "branch")
    assert tiny.record("branch")["step"] == tiny.record("sharded")["step"] * 3 // 2


@pytest.mark.slow
def test_a_cross_validation_without_checkpoints_resumes_after_its_finished_folds(run):
    class_folders("data", 4)
    run(*TRAIN, "folds=2", "checkpoint_every=none", "--out", "run")
    scores = json.loads(Path("run/scores.json").read_text())
    assert run("resume", "run").count("was done before") == 2
    assert json.loads(Path("run/scores.json").read_text()) == scores
