"""`treadle explain`, on generated data whose true cause is known."""

import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import paths, processes
from support.scenes import save, train
from support.subjects import sightings, table, visits

from treadle._builtin_recipes.timeseries.dataset import Series
from treadle._builtin_recipes.timeseries.importance import pooled_importance, shuffle_variables
from treadle._cli.main import app
from treadle._commands.folds.wording import OUT_OF_FOLD

STORED = paths.STORED / "format-1"


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def part(seed, *, is_faulty):
    """Noise of 96 x 48 with a blue spot, and on a faulty part a red one. Return it with the red spot's place."""
    rng = np.random.default_rng(seed)
    image = rng.normal(120, 15, (48, 96, 3)).clip(0, 255).astype(np.uint8)
    sides = rng.permutation([36, 60])
    red, blue = (np.array([side, 24]) + rng.integers([-4, -12], [5, 13]) for side in sides)
    cv2.circle(image, blue.tolist(), 5, (20, 20, 240), -1)
    if is_faulty:
        cv2.circle(image, red.tolist(), 5, (240, 20, 20), -1)
    return image, red / (96, 48)


def peak(cells, sign=1):
    cell = max(cells, key=lambda row: sign * float(row["effect"]))
    return np.array([float(cell["left"]) + float(cell["right"]), float(cell["top"]) + float(cell["bottom"])]) / 2


@pytest.mark.slow
@pytest.mark.parametrize("framing", ["whole", "centre"])
def test_a_heat_map_lies_on_the_cause_in_the_original_picture(run, framing):
    for seed in range(80):
        save(f"data/{'faulty' if seed % 2 else 'good'}/{seed}.png", part(seed, is_faulty=seed % 2)[0])
    settings = "model=small", "image_size=24", "epochs=6", "batch_size=8", "crop=1", f"framing={framing}"
    run("train", "classify", "data", "--out", "run", *settings)
    places = {}
    for seed in range(100, 104):  # namesakes, whose heat maps must not replace each other
        image, places[f"new/{seed}/part.png"] = part(seed, is_faulty=True)
        save(f"new/{seed}/part.png", image)

    run("predict", "run", "new", "--out", "out")
    run("explain", "run", "new", "--out", "out")
    run("explain", "run", "new", "--out", "other", "--class", "good")
    for row, predicted in zip(rows_of("out/heat-maps.csv"), rows_of("out/predictions.csv"), strict=True):
        place = places[row["file"]]
        assert (row["class"], float(row["probability"])) == (
            "faulty",
            pytest.approx(float(predicted["p_faulty"]), 1e-4),
        )
        for folder, sign in (("out", 1), ("other", -1)):
            cells = [cell for cell in rows_of(f"{folder}/heat-map-cells.csv") if cell["file"] == row["file"]]
            assert (np.abs(peak(cells, sign) - place) < 0.11).all()
        picture = np.asarray(Image.open(Path("out", row["heat_map"]))).astype(int)
        assert picture.shape == (128, 256, 3)
        x, y = (place * (256, 128)).astype(int)
        assert picture[y, x, 0] > picture[y, x, 2] + 100


@pytest.mark.slow
def test_a_reid_heat_map_explains_the_embedding(run):
    sightings([20], per_identity=1, name="new/a.png")
    run("explain", STORED / "reid/run", "new", "--out", "out", "--grid", "3")
    (row,) = rows_of("out/heat-maps.csv")
    assert -1 <= float(row["similarity_when_blank"]) < 1
    assert sum(float(cell["effect"]) for cell in rows_of("out/heat-map-cells.csv")) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        ("photos", [], "Name the files"),
        ("photos", ["new", "--class", "gren"], "Did you mean 'green'?"),
        ("photos", ["new", "--subject", "1"], "--subject has no meaning for classify"),
        ("photos", ["new", "--split", "val"], "--split is for the variables' importance"),
        ("photos", ["new", "--out", "a.csv"], "must be a folder"),
        ("segment", ["new"], "A segment run has no explanations"),
        ("segment", [], "A segment run has no explanations"),
        ("timeseries", ["--subject", "1"], "name the subjects' tables too"),
        ("timeseries", ["data", "--subject", "nobody"], "--subject nobody is in none of the tables"),
    ],
)
def test_what_cannot_be_explained_is_refused(refused, recipe, arguments, message):
    shutil.copytree(STORED / recipe, ".", dirs_exist_ok=True)
    assert message in refused("explain", "run", *arguments)


class Subjects(list):
    def sample_group(self, index):
        return str(index // self.group_size)


def linear_importance(values, group_size=1):
    """The importance for a model that is right: 3 x the first static value + 1 x the last of a changing one."""
    subjects = Subjects()
    for first, unused, last in values:
        series = torch.tensor([[9.0], [last]], dtype=torch.float32)
        subjects.append(Series(torch.tensor([2.0, 0]), series, torch.tensor([first, unused, 0]), torch.zeros(1)))
    subjects.targets = (values @ [3, 0, 1])[:, None]
    subjects.group_size = group_size
    variables = {name: {"name": name, "is_static": name != "last"} for name in ("first", "unused", "last")}
    facts = {"classes": None, "target_scales": [[0], [2]], "cutoff": 1, "variables": variables}

    def predict(batch):
        return torch.tensor([[3 * subject.static[0].item() + subject.values[-1, 0].item()] for subject in batch])

    results = pooled_importance([shuffle_variables(subjects, facts, predict, lambda *_: 0, len(values))])
    return SimpleNamespace(**{result.name: result for result in results})


def test_the_importance_for_a_linear_model_is_twice_its_weight_squared_times_the_variance():
    values = np.random.default_rng(0).normal(size=(200, 3))
    results = linear_importance(values)
    first, _, last = 2 * np.square([3, 0, 1]) * values.var(0, ddof=1) / 2**2
    assert results.first.loss_increase == pytest.approx(first, rel=0.08)
    assert results.last.loss_increase == pytest.approx(last, rel=0.08)
    assert results.first.low < first < results.first.high < 1.3 * first
    assert results.unused[1:] == (0, 0, 0, 0, 0)


def test_related_subjects_widen_the_interval_of_the_importance():
    values = np.random.default_rng(0).normal(size=(10, 3)).repeat(10, 0)
    alone, grouped = linear_importance(values).first, linear_importance(values, group_size=10).first
    assert alone.loss_increase == grouped.loss_increase
    assert grouped.high - grouped.low > 2 * (alone.high - alone.low)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["attention", "simta"])
def test_the_importance_finds_a_value_and_an_events_frequency_on_held_out_subjects(run, model):
    rng = np.random.default_rng(0)
    rows = []
    for subject in range(240):
        label = subject % 2
        is_told_by_pulse = subject % 4 < 2
        ward = rng.choice(["north", "south", "east"])
        for day in range(6):
            pulse = round(rng.normal(70 + 12 * label * is_told_by_pulse, 3), 1)
            alarm = 1 if rng.random() < (0.9 if label and not is_told_by_pulse else 0.05) else ""
            rows.append([subject, day, pulse, alarm, round(rng.normal(5), 2), ward, label])
    table(rows, "id,day,pulse,alarm,sugar,ward,label")
    run(*train("timeseries", f"model={model}", "epochs=6", "batch_size=16", "lr=0.01", "test_share=0.3"))
    assert "test, 72 subjects" in run("explain", "run")
    results = rows_of("run/explanations/importance.csv")
    assert {row["variable"] for row in results[:2]} == {"pulse", "alarm"}
    assert all(float(row["low"]) > 0 > float(row["auroc_change"]) for row in results[:2])
    assert all(abs(float(row["loss_increase"])) < float(results[1]["loss_increase"]) / 8 for row in results[2:])
    assert Image.open("run/explanations/importance.png").width > 600


@pytest.mark.slow
@pytest.mark.parametrize("settings", [[], ["cutoff=30"], ["model=simta"], ["task=regress"]], ids=str)
def test_the_risk_at_each_time_is_the_prediction_from_the_rows_up_to_that_time(run, settings):
    rows = visits(40)
    last_days = {subject: day for subject, day, *_ in rows if day <= 30}
    for row in rows:  # a static variable that is observed late must not count before that
        row[4] = row[4] if row[1] == last_days.get(row[0]) else ""
    table(rows)
    run(*train("timeseries", *settings))
    run("explain", "run", "data", "--subject", "7", "--subject", "2")
    risks = rows_of("run/explanations/risk.csv")
    _, time, *outputs = risks[0]
    end = 30 if "cutoff=30" in settings else 40
    expected = [(str(subject), day) for subject in (7, 2) for other, day, *_ in rows if other == subject and day <= end]
    assert [(row["subject"], float(row[time])) for row in risks] == expected

    known = []
    for number, (subject, until) in enumerate(expected):
        known += [[number, day, *rest] for other, day, *rest in rows if str(other) == subject and day <= until]
    run("predict", "run", table(known, path="known/visits.csv"), "--out", "known.csv")
    predictions = sorted(rows_of("known.csv"), key=lambda row: int(row["predicted_for"]))
    for risk, predicted in zip(risks, predictions, strict=True):
        assert [float(risk[key]) for key in outputs] == pytest.approx(
            [float(predicted[key]) for key in outputs], abs=1e-5
        )
    assert len({row[outputs[0]] for row in risks}) == len(risks)
    run("explain", "run", "--split", "val")
    assert {path.name for path in Path("run/explanations").glob("[!.]*")} == {
        *("risk.csv", "risk.png", "importance.csv", "importance.png")
    }


@pytest.mark.slow
def test_a_cross_validation_has_its_importance_out_of_fold_and_its_ensembles_risk(run, refused):
    table(visits(60))
    run(*train("timeseries", "folds=2", "lr=0.02"))
    run("explain", "run")
    first = rows_of("run/explanations/importance.csv")[0]
    assert (first["variable"], first["split"], first["subjects"]) == ("pulse", OUT_OF_FOLD, "60")
    assert "explain one fold" in refused("explain", "run", "--split", "val")
    run("explain", "run", "data", "--subject", "3")
    run("predict", "run", "data")
    predicted = next(row for row in rows_of("run/predictions/predictions.csv") if row["predicted_for"] == "3")
    assert float(rows_of("run/explanations/risk.csv")[-1]["p_1"]) == pytest.approx(float(predicted["p_1"]), abs=1e-5)
    table([*visits(60), *visits(2, first=100)], path="pool/visits.csv")
    run("predict", "run", "pool", "--least-sure", "9")
    assert {row["subject"] for row in rows_of("run/predictions/least-sure.csv")} == {"100", "101"}


@pytest.mark.slow
def test_each_of_several_labels_has_its_own_heat_map_also_in_an_ensemble(run):
    lines = ["path,labels"]
    for seed in range(64):
        image, _ = part(seed, is_faulty=seed % 2)
        if seed % 4 < 2:
            cv2.circle(image, (10, 24), 7, (20, 240, 20), -1)
        labels = ["red"] * (seed % 2) + ["green"] * (seed % 4 < 2)
        lines.append(f"{save(f'data/{seed}.png', image).name},{';'.join(labels)}")
    Path("data/labels.csv").write_text("\n".join(lines))
    settings = "model=small", "image_size=24", "epochs=8", "batch_size=4", "crop=1", "flip=false", "folds=2"
    run("train", "classify", "data", "--out", "run", "multilabel=true", *settings)
    image, red = part(101, is_faulty=True)
    save("new.png", cv2.circle(image, (10, 24), 7, (20, 240, 20), -1))
    for label, place in (("red", red), ("green", (10 / 96, 0.5))):
        run("explain", "run", "new.png", "--class", label)
        assert (np.abs(peak(rows_of("run/explanations/heat-map-cells.csv")) - place) < 0.15).all()
    run("predict", "run", "new.png", "data", "--least-sure", "3")
    assert [row["file"] for row in rows_of("run/predictions/least-sure.csv")] == ["new.png"]


def train_and_explain(out):
    for arguments in (train("timeseries", out=out), ["explain", out], ["explain", out, "data"]):
        app(arguments, standalone_mode=False)


@pytest.mark.slow
def test_two_processes_explain_as_one_does(run):
    table(visits(40))
    processes.results_on(2, train_and_explain, "run")
    assert len(json.loads(Path("run/hardest-examples.json").read_text())["examples"]["train"]) == 8
    run("explain", "run", "--out", "alone")
    run("explain", "run", "data", "--out", "alone")
    for name in ("importance.csv", "risk.csv"):
        assert rows_of(f"alone/{name}") == rows_of(f"run/explanations/{name}")
