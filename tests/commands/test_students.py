"""`treadle slim --into`, and slimming the recipes' transformers."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import timm
from support import processes, tiny
from support.photos import QUICK, class_folders, command_in_child
from support.recipes import WRITE_DATA
from support.scenes import train
from support.tiny_transformers import train_transformer, use_two_blocks

import treadle

INTO = ("slim", "run", "--into", "small")


def summary(folder):
    return json.loads(Path(folder, "slim.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "metric"),
    [("classify", "f1"), ("segment", "miou"), ("keypoints", "error_px"), ("reid", "map"), ("detect", "ap")],
)
def test_a_frozen_transformer_is_pruned_or_distilled_into_an_ordinary_run(run, recipe, metric, monkeypatch):
    use_two_blocks(monkeypatch)
    train_transformer(run, recipe, "freeze=1")
    teacher_score = json.loads(run("evaluate", "run", "--json"))[metric]
    assert "sparsity" not in run("slim", "run", "--flops", "0.75", "epochs=1", "--out", "pruned")
    run(*INTO, "epochs=1", "--out", "student")
    shutil.rmtree("run")
    for folder in ("pruned", "student"):
        assert summary(folder)["before"][metric] == teacher_score
        assert summary(folder)["after"][metric] == json.loads(run("evaluate", folder, "--json"))[metric]
        assert "train/loss/distil" in Path(folder, "history.csv").read_text()
    assert summary("pruned")["after"]["flops"] <= 0.75 * summary("pruned")["before"]["flops"]
    assert any("blocks" in name for name in summary("pruned")["widths"])
    assert not any("blocks.0.attn" in name for name in treadle.load("student").state_dict())


@pytest.mark.slow
def test_a_student_learns_and_is_predicted_with_and_pruned(run):
    files = class_folders("data")
    run("train", "classify", "data", "--out", "run", *QUICK[:2], "epochs=4", "batch_size=8")
    run("slim", "run", "--into", "test_resnet", "--distil", "30", "pretrained=false", "epochs=8")
    history = csv.DictReader(Path("run-slim/history.csv").read_text().splitlines())
    losses = [float(row["train/loss/distil"]) for row in history]
    assert losses[-1] < losses[0] / 2
    run("predict", "run-slim", *files)
    assert len(Path("run-slim/predictions/predictions.csv").read_text().splitlines()) == len(files) + 1
    run("slim", "run-slim", "--flops", "0.7", "--sparse-epochs", "0", "--out", "pruned")
    assert summary("pruned")["before"]["flops"] == summary("run-slim")["after"]["flops"]
    assert tiny.record("pruned")["settings"]["lr"] == tiny.record("run-slim")["settings"]["lr"] / 10


@pytest.mark.slow
def test_a_transformer_as_the_student_has_its_own_length_and_starts_from_a_fitted_head(run, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | {"pretrained": False}))
    use_two_blocks(monkeypatch)
    class_folders("data")
    run("train", "classify", "data", "--out", "run", "model=small", "image_size=32", "effort=quick", "epochs=1")
    run("slim", "run", "--into", "test_vit")
    assert tiny.record("run-slim")["settings"]["epochs"] == 8
    start = next(csv.DictReader(Path("run-slim/history.csv").read_text().splitlines()))
    assert (start["step"], float(start["val/accuracy"])) == ("0", 1)


@pytest.mark.slow
def test_a_model_of_single_pixels_is_pruned_as_convolutions_are_and_has_no_student(run, refused):
    WRITE_DATA["segment"]()
    run("train", "segment", "data", "--out", "run", "per_pixel=true", "image_size=32", "epochs=3", "lr=0.02")
    assert "no backbone that --into could replace" in refused(*INTO)
    run("slim", "run", "--flops", "0.5")
    settings = tiny.record("run-slim")["settings"]
    assert (settings["epochs"], settings["lr"]) == (1, 0.002)
    assert summary("run-slim")["after"]["flops"] <= summary("run-slim")["before"]["flops"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("how", [INTO, ("slim", "run", "--flops", "0.6")], ids=["student", "pruned"])
def test_a_killed_run_ends_on_the_same_bytes_without_its_parent(run, how):
    train_transformer(run, "classify")
    arguments = (*how, "epochs=8", "checkpoint_every=3")
    run(*arguments, "--out", "whole")
    for pattern in ("slimming/cut.safetensors", "checkpoints/step-*9"):
        process = processes.start(command_in_child, *arguments, "--out", "killed")
        processes.wait_until(lambda pattern=pattern: any(Path("killed").glob(pattern)))
        os.killpg(process.pid, signal.SIGKILL)
        assert processes.finish(process) == -signal.SIGKILL
    shutil.rmtree("run")
    assert "Resuming killed" in run("resume", "killed")
    assert tiny.result("killed") == tiny.result("whole")
    assert Path("killed/scores.json").read_text() == Path("whole/scores.json").read_text()


@pytest.mark.slow
def test_what_distilling_refuses(run, refused):
    train_transformer(run, "classify")
    for arguments, text in [
        ((*INTO, "--flops", "0.5"), "--into prunes nothing"),
        ((*INTO, "--sparsity", "0.5"), "--into prunes nothing"),
        ((*INTO, "model=resnet18"), "leave model out"),
        ((*INTO, "image_size=64"), "image_size belongs to the model or the data"),
        (("slim", "run", "--into", "resnet19"), "is not one of timm's"),
    ]:
        assert text in refused(*arguments)
    assert not Path("run-slim").exists()
    run(*INTO, "epochs=1")
    assert "started with into=small, not flops=0.5" in refused("slim", "run", "--flops", "0.5")
    assert "started with into=small, not into=resnet18" in refused("slim", "run", "--into", "resnet18")

    shutil.rmtree("data")
    shutil.rmtree("run")
    WRITE_DATA["timeseries"]()
    run(*train("timeseries", "epochs=1"))
    assert "which timeseries does not" in refused(*INTO, "--out", "other")
