"""`treadle predict --least-sure`: the ranking, the copies that it leaves out, and resuming."""

import csv
import os
import re
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import logit
from support import paths, processes
from support.photos import QUICK, command_in_child
from support.scenes import save, train
from support.subjects import table, visits

import treadle
from treadle._run.staging import StagedOutput

STORED = paths.STORED / "format-1"
pytestmark = pytest.mark.slow


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def landscape(seed, redness):
    """Smooth shapes of its own, tinted from blue at -1 to red at 1."""
    shapes = cv2.resize(np.random.default_rng(seed).normal(125, 40, (6, 8)), (64, 48), interpolation=cv2.INTER_CUBIC)
    return (shapes[..., None] + redness * np.array([50, 0, -50])).clip(0, 255).astype(np.uint8)


def train_on_landscapes(run):
    for seed in range(30):
        save(f"data/{'red' if seed % 2 else 'blue'}/{seed}.png", landscape(seed, 1 if seed % 2 else -1))
    run("train", "classify", "data", "--out", "run", *QUICK, "colour=0", "calibrate=false")


def test_the_least_sure_are_those_of_the_smallest_margin_and_the_predictions_stay(run):
    train_on_landscapes(run)
    for number, redness in enumerate(np.linspace(-1, 1, 21)):
        save(f"new/{number}.png", landscape(100 + number, redness))
    run("predict", "run", "new")
    run("predict", "run", "new", "--least-sure", "5")
    predictions = rows_of("run/predictions/predictions.csv")
    ratios = {}
    for row in predictions:
        lower, higher = sorted([float(row["p_red"]), float(row["p_blue"])])
        ratios[row["file"]] = lower / higher
    listed = [row["file"] for row in rows_of("run/predictions/least-sure.csv")]
    assert listed == sorted(ratios, key=ratios.get, reverse=True)[:5]
    uncertainties = {row["file"]: float(row["uncertainty"]) for row in rows_of("run/predictions/least-sure-all.csv")}
    assert uncertainties == pytest.approx(ratios, abs=1e-5)
    assert all(
        re.fullmatch(r"\w+ \(\d+%\) or \w+ \(\d+%\)", row["predicted"])
        for row in rows_of("run/predictions/least-sure.csv")
    )
    assert Image.open("run/predictions/least-sure-sheet.jpg").width > 300

    run("predict", "run", "new", "--least-sure", "1", "positive=red", "threshold=0.6")
    log_odds = {row["file"]: logit(float(row["p_red"])) for row in predictions}
    nearest = min(log_odds, key=lambda file: abs(log_odds[file] - logit(0.6)))
    assert rows_of("run/predictions/least-sure.csv")[0]["file"] == nearest != listed[0]


def test_of_a_long_burst_one_is_listed_and_of_the_labelled_images_no_copy(run):
    train_on_landscapes(run)
    rng = np.random.default_rng(0)
    for shot in range(80):  # they are most of the inputs
        save(f"new/burst-{shot}.png", rng.normal(landscape(200, 0), 2).clip(0, 255).astype(np.uint8))
    for number in range(6):
        save(f"new/other-{number}.png", landscape(300 + number, 0.6))
    save("new/other-0.small.jpg", cv2.resize(landscape(300, 0.6), (48, 36), interpolation=cv2.INTER_AREA), quality=90)
    for number, file in enumerate(sorted(Path("data").rglob("*.png"))):
        if number % 2:
            shutil.copy(file, f"new/labelled-{number}.png")
        else:
            Image.open(file).save(f"new/labelled-{number}.jpg", quality=85)
    assert "Only 7 are listed" in run("predict", "run", "new", "--least-sure", "20", "--out", "next.csv")
    listed = [Path(row["file"]).name.partition(".")[0] for row in rows_of("next.csv")]
    assert min(listed).startswith("burst")
    assert sorted(listed)[1:] == [f"other-{number}" for number in range(6)]


def killed_after_the_first_part(*arguments):
    append = StagedOutput.append

    def append_and_die(*append_arguments):
        append(*append_arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    with patch.object(StagedOutput, "append", append_and_die):
        command_in_child(*arguments)


@pytest.mark.parametrize("command", [["predict", "--least-sure", "4"], ["explain", "--grid", "2"]], ids=str)
def test_a_killed_command_resumes_to_the_same_bytes(run, command):
    for number in range(12):
        save(f"new/{number}.png", landscape(number, 0))
    arguments = [*command, STORED / "photos/run", "new", "batch_size=1", "--out"]
    run(*arguments, "whole")
    assert processes.call(killed_after_the_first_part, *arguments, "out") == -signal.SIGKILL
    assert "Resuming after" in run(*arguments, "out")
    whole, resumed = (
        {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
        for folder in ("whole", "out")
    )
    assert len(whole) >= 4
    assert resumed == whole


def test_a_masks_uncertainty_is_the_mean_over_the_pixels_that_have_data(run):
    pixels = np.random.default_rng(0).integers(256, size=(32, 64, 4), dtype=np.uint8)
    pixels[..., 3] = 255
    for seed in range(8):
        save(f"data/images/{seed}.png", landscape(seed, 0))
        save(f"data/masks/{seed}.png", (landscape(seed, 0)[..., 0] > 125).astype(np.uint8))
    run(*train("segment", "lr=0.02"))
    pixels[:, 32:] = 0
    save("new/half.png", pixels)
    run("predict", "run", "new", "data/images", "--least-sure", "3")
    (row,) = rows_of("run/predictions/least-sure.csv")
    seen = treadle.load("run")._job.unlabelled(["new"])[0][0][0]
    with torch.no_grad():
        probabilities = treadle.load("run")(seen[None])[0].softmax(0)
    ratios = probabilities.amin(0) / probabilities.amax(0)
    assert row["predicted"].startswith("area: ")
    assert Path(row["file"]).samefile("new/half.png")
    assert float(row["uncertainty"]) == pytest.approx(ratios[:, :32].mean().item(), abs=1e-5)


def test_a_figures_uncertainty_is_one_less_its_joints_mean_likelihood(run):
    for number in range(3):
        save(f"new/{number}.png", landscape(number, 0))
    run("predict", STORED / "keypoints/run", "new", "--out", "poses.csv")
    run("predict", STORED / "keypoints/run", "new", "--out", "next.csv", "--least-sure", "2")
    likelihoods = np.loadtxt("poses.csv", delimiter=",", skiprows=3)[:, 3::3]
    uncertainties = [float(row["uncertainty"]) for row in rows_of("next-all.csv")]
    assert uncertainties == pytest.approx(1 - likelihoods.mean(1), abs=1e-4)


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_subjects_that_the_run_has_and_copies_are_not_listed(run, task):
    table(visits(40))
    run(*train("timeseries", f"task={task}"))
    new = visits(6, first=100)
    copies = [[subject + 1000, *rest] for subject, *rest in [*new, *visits(5)]]
    table([*visits(40), *new, *copies], path="pool/visits.csv")
    run("predict", "run", "pool", "--least-sure", "30")
    rows = rows_of("run/predictions/least-sure.csv")
    assert sorted(int(row["subject"]) % 1000 for row in rows) == list(range(100, 106))
    uncertainties = [float(row["uncertainty"]) for row in rows]
    assert uncertainties == sorted(set(uncertainties), reverse=True)


@pytest.mark.parametrize("recipe", ["reid", "handpose"])
def test_a_model_without_confidences_is_refused_before_the_inputs_are_read(refused, recipe):
    error = refused("predict", STORED / recipe / "run", "missing", "--least-sure", "3", "--out", "out")
    assert f"A {recipe} model does not say how sure it is" in error
