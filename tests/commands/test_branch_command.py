"""`from_checkpoint=` in the command: settings, data that must not leak, resumes, sweeps and slimming."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support import processes, tiny
from support.photos import QUICK, class_folders, command_in_child, photo
from support.recipes import EXTRA_SETTINGS, WRITE_DATA
from support.scenes import coco, scenes, train
from support.shapes import coco_shapes
from support.subjects import hands, sightings, table, visits

from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splitting import SplitItem, SplitTerms, split_items, with_parents_groups

pytestmark = pytest.mark.slow

PARENT = "train", "classify", "data", *QUICK, "--out", "a"
BRANCH = "train", "classify", "from_checkpoint=a", "--out", "b"
WRITE_MORE_DATA = {
    "segment": lambda: scenes(24),
    "keypoints": lambda: coco(24),
    "reid": lambda: sightings(per_identity=6),
    "handpose": lambda: hands(30),
    "detect": lambda: coco_shapes(24),
    "timeseries": lambda: table(visits(70)),
}


def facts(folder):
    return tiny.record(folder)["info"]["facts"]


def scores(folder):
    return json.loads(Path(folder, "scores.json").read_text())


def outcome(folder):
    files = tiny.result(folder)
    return [files.get(name) for name in ("model.safetensors", "ema.safetensors", "steps.jsonl", "history.csv")]


def first_epoch_of(folder):
    return next(path for path in tiny.checkpoints(folder) if int(path.name.split("-")[1]))


def changes(folder):
    return [entry["change"] for entry in tiny.record(folder)["changes"]]


@pytest.mark.parametrize("recipe", WRITE_DATA)
def test_every_recipe_ends_on_its_parents_bits_and_keeps_its_split_with_more_data(run, recipe):
    WRITE_DATA[recipe]()
    run(*train(recipe, "pin_every=1epoch", *EXTRA_SETTINGS[recipe], out="a"))
    run("train", recipe, f"from_checkpoint={first_epoch_of('a')}", "--out", "b")
    assert changes("b") == []
    assert outcome("b") == outcome("a")
    assert scores("b") == scores("a")

    shutil.rmtree("data")
    WRITE_MORE_DATA[recipe]()
    more = "train", recipe, "from_checkpoint=a", "epochs=3", "validation_steps=1", "--out", "c"
    assert "is not the data of a" in run(*more)
    assert facts("c")["held_out"].items() >= facts("a")["held_out"].items()
    assert scores("c")["untrained"] == {}
    assert "NOTHING TO TRAIN" in run(*more)


def test_a_killed_branch_resumes_without_its_parent(run, refused):
    class_folders("data")
    run(*PARENT, "ema=0.5", "freeze=0.5", "freeze_epochs=3", "checkpoint_every=3")
    settings = "batch_size=4", "epochs=20", "lr=0.01", "seed=1"
    run(*BRANCH[:-1], "whole", *settings)
    assert facts("whole")["held_out"] == facts("a")["held_out"]
    assert scores("whole")["untrained"] == scores("a")["untrained"] != {}
    process = processes.start(command_in_child, *BRANCH, *settings)
    processes.wait_until(lambda: len(list(Path("b").glob("pictures/*/step-*.jpg"))) > 1)
    os.killpg(process.pid, signal.SIGKILL)
    assert processes.finish(process) == -signal.SIGKILL
    shutil.rmtree("a")
    shutil.copytree("b", "copy")
    assert "Resuming b" in run(*BRANCH, *settings)
    assert "Resuming copy" in run("resume", "copy")
    assert tiny.result("b") == tiny.result("copy") == tiny.result("whole")
    assert "started with lr=0.01, not lr=0.002" in refused(*BRANCH, "batch_size=4", "epochs=20", "seed=1")
    assert "was branched from" in refused("resume", "b", "from_checkpoint=whole")


def test_a_branch_never_scores_what_its_parent_trained_on_nor_trains_on_what_it_held_out(run, refused):
    files = class_folders("data")
    run(*PARENT)
    held = set(facts("a")["held_out"])
    trained = [file for file in files if file.relative_to("data").as_posix() not in held]
    for file in files:  # under other names, with a split of their own that is the parent's turned round
        target = Path("other", "val" if file in trained[::4] else "train", file.parent.name, f"old-{file.name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    class_folders("other/val", 2, first=50)
    run(*BRANCH, "other", "epochs=3")
    last_row = Path("b/history.csv").read_text().splitlines()
    row = dict(zip(last_row[0].split(","), last_row[-1].split(","), strict=True))
    assert int(row["val/samples"]) == 6
    assert int(row["train/samples"]) == len(trained) - len(trained[::4])
    assert scores("b")["untrained"] == {}
    run("train", "classify", "from_checkpoint=b", "epochs=4", "--out", "c")
    assert scores("c")["untrained"] == {}

    for name in held:
        Path("data", name).unlink()
    assert "that the parent run was not trained on" in refused(*BRANCH[:-1], "d", "epochs=3")


def test_what_a_branch_cannot_change_is_refused_with_the_way_out(run, refused):
    class_folders("data")
    run(*PARENT)
    for setting in ("model=resnet18", "image_size=32", "optimizer=sgd", "val_share=0.5"):
        assert "give init_from=a in place" in refused(*BRANCH, setting)
    assert "is a classify run" in refused("train", "segment", "from_checkpoint=a")
    assert "a has step-" in refused("train", "classify", "from_checkpoint=a/checkpoints/step-0000000999")
    assert "neither a run nor" in refused("train", "classify", "from_checkpoint=data")
    assert "no branch of a" in refused(*BRANCH[:-1], "a")
    for setting in ("seed=4", "lr=0.1"):
        assert "branch from it with from_checkpoint=a" in refused(*PARENT, setting)
    for number in range(5):
        photo(f"data/grey/{number}.jpg", (128, 128, 128), number)
    message = refused(*BRANCH, "epochs=3")
    assert "'grey'" in message
    assert "give init_from=a in place" in message
    assert not Path("b").exists()


@pytest.mark.parametrize(
    ("recipe", "add_class"),
    [
        ("segment", lambda: scenes(4, encode=lambda classes: np.where(classes, 7, 0).astype(np.uint8), first=50)),
        ("reid", lambda: sightings(range(10, 14))),
        ("timeseries", lambda: table([*visits(40), *([*row[:-1], 2] for row in visits(9, first=40))])),
    ],
    ids=["segment", "reid", "timeseries"],
)
def test_a_new_class_is_refused(run, refused, recipe, add_class):
    WRITE_DATA[recipe]()
    run(*train(recipe, "epochs=1", out="a"))
    add_class()
    assert "give init_from=a in place" in refused("train", recipe, "from_checkpoint=a", "epochs=2", "--out", "b")


def test_new_samples_of_a_group_that_the_parent_trained_on_are_never_scored():
    settings = Settings(from_checkpoint="a", val_share=0.5)
    items = [SplitItem(f"{group}{number}", group=group) for group in "pqrstu" for number in range(3)]
    items += [SplitItem("v0", "test", "v"), SplitItem("w0", "test", "w")]
    items = with_parents_groups(items, set("pqrsv"), settings)
    splits = split_items(items, range(len(items)), settings, SplitTerms()).splits
    assert splits == ["train"] * 12 + ["val"] * 6 + [None, "test"]


def test_a_branch_goes_on_after_an_early_stop_with_other_freezing_monitor_and_ema(run):
    class_folders("data")
    run(*PARENT[:5], "epochs=30", "batch_size=8", "patience=1", "monitor=accuracy", "freeze=1", "--out", "a")
    assert tiny.record("a")["status"] == "stopped"
    epochs = tiny.record("a")["step"] // 4 + 2
    run(*BRANCH, "patience=none", "freeze=0", "ema=0.9", "monitor=loss", "train_metrics=false", f"epochs={epochs}")
    assert (tiny.record("b")["status"], tiny.record("b")["step"]) == ("finished", 4 * epochs)
    assert "val_ema/loss" in scores("b")["weights"]
    run("train", "classify", "from_checkpoint=b", "ema=none", "steps_per_epoch=2", f"epochs={epochs + 1}", "--out", "c")
    assert tiny.record("c")["step"] == 4 * epochs + 2


@pytest.mark.parametrize("epochs", [4, 20])
def test_a_cool_down_of_any_length_does_not_replay_the_warm_up(run, epochs):
    class_folders("data")
    parent = "epochs=6", "batch_size=14", "lr=0.01", "schedule=wsd", "warmup=0.25", "cooldown=0", "pin_every=4"
    run(*PARENT[:5], *parent, "validate_every=20", "--out", "a")
    branch = "from_checkpoint=a/checkpoints/step-0000000004", f"epochs={epochs}", f"cooldown={2 / epochs}"
    run("train", "classify", *branch, "--out", "b")
    factors = [1 / 3, 2 / 3, *[1] * (2 * epochs - 5), 0.75, 0.5, 0.25]
    assert tiny.logged("b", "lr") == pytest.approx([0.01 * factor for factor in factors])


def test_replay_names_the_samples_of_a_branchs_own_batches(run, refused):
    class_folders("data")
    run(*PARENT)
    run(*BRANCH, "batch_size=14", "epochs=3")
    assert "is the parent's" in refused("replay", "b", "8")
    batches = [re.findall(r"\w+/\d+\.jpg", run("replay", "b", step)) for step in (9, 10)]
    assert [len(batch) for batch in batches] == [14, 13]
    assert len({*batches[0], *batches[1]}) == 27  # the third epoch, from its beginning


def test_branches_are_swept_and_slimmed_and_a_slimmed_run_is_no_parent(run, refused):
    class_folders("data")
    run(*PARENT)
    sweep = "sweep", "classify", "from_checkpoint=a", "epochs=3", "--over", "seed=1,2", "--out", "s"
    run(*sweep)
    for trial in ("s/001", "s/002"):
        assert tiny.record(trial)["parent"]["step"] == 8
        assert facts(trial)["held_out"] == facts("a")["held_out"]
    assert run(*sweep).count("done before") == 2
    assert "would start from from_checkpoint=a" in refused("resume", "s")
    shutil.rmtree("a")
    slim = "slim", "s/001", "--flops", "0.7", "--out", "slimmed"
    assert "leave max_time out" in refused(*slim, "max_time=1h")
    assert "leave from_checkpoint out" in refused(*slim, "from_checkpoint=a")
    run(*slim, "checkpoint_every=none")
    assert "parent" not in tiny.record("slimmed")
    assert "is slimmed" in refused("train", "classify", "from_checkpoint=slimmed")
