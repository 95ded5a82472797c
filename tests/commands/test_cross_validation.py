"""`folds=K` under every command, with scikit-learn as the oracle of the pooled scores."""

import csv
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from support import processes, tiny
from support.paths import EXAMPLES, SHARED_DATA
from support.photos import COLOURS, QUICK, class_folders, command_in_child, photo
from support.recipes import WRITE_DATA
from support.scenes import coco, needs_shared, scenes, train
from support.subjects import sightings, table, visits

import treadle
from treadle._builtin_recipes.timeseries import baseline
from treadle._commands import final_scores
from treadle._recipes.core.recipe import USER_RECIPES
from treadle.errors import SettingError
from treadle.recipes import Pictures

pytestmark = pytest.mark.slow

CLASSIFY = "train", "classify", "data", *QUICK[:2], "batch_size=8", "epochs=1", "folds=3", "--out"
SERIES = "train", "timeseries", "data", "width=8", "members=1", "epochs=1", "batch_size=4", "folds=2"
FEW_TREES = {"max_iter": 3}


@pytest.fixture(autouse=True)
def with_few_trees(monkeypatch):
    """Fitting the baseline of each fold would take longer than training it."""
    monkeypatch.setattr(baseline, "_TREE_OPTIONS", FEW_TREES)


def command_with_few_trees(*arguments):
    baseline._TREE_OPTIONS = FEW_TREES
    command_in_child(*arguments)


def rows_of(path, split=None):
    with Path(path).open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if split is None or row["split"] == split]


def column(rows, heading, kind=float):
    return np.array([kind(row[heading]) for row in rows])


def saved_scores(folder="run"):
    return json.loads(Path(folder, "scores.json").read_text())


def results(folder):
    files = [Path(folder, name).read_bytes() for name in ("scores.json", "cross-validation.csv")]
    return files, [tiny.result(fold) for fold in sorted(Path(folder).glob("fold-*"))]


def test_classify_scores_each_image_once_and_its_test_split_by_the_ensemble(run, refused):
    colours = {"=blue": (110, 120, 135), "green": (110, 135, 120), "red": (135, 115, 115)}
    pool = class_folders("data/train", 9, colours) + class_folders("data/val", 2, colours, first=50)
    pool.append(photo("data/train/a rare one/0.jpg", (240, 240, 0)))  # one fold cannot train on it
    class_folders("data/test", 3, colours, first=100)
    run(*CLASSIFY, "run")

    rows = rows_of("run/cross-validation.csv", "out-of-fold")
    assert sorted(row["sample"] for row in rows) == sorted(path.relative_to("data").as_posix() for path in pool)
    assert all(row["truth"].lstrip("'") == Path(row["sample"]).parent.name for row in rows)
    assert "'=blue" in column(rows, "truth", str)
    truth, prediction = column(rows, "truth", str), column(rows, "prediction", str)
    saved = saved_scores()
    scores = saved["scores"]
    assert scores["samples"] == 34
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, prediction))
    assert scores["f1"] == pytest.approx(metrics.f1_score(truth, prediction, average="macro"))
    assert scores["accuracy_low"] < scores["accuracy"] <= scores["accuracy_high"]
    for fold in (1, 2, 3):
        is_in_fold = column(rows, "fold") == fold
        assert saved[f"fold {fold}"]["accuracy"] == pytest.approx((truth == prediction)[is_in_fold].mean())
    evaluated = json.loads(run("evaluate", "run", "--json"))
    assert evaluated == {name: value for name, value in scores.items() if not isinstance(value, list)}

    test_rows = rows_of("run/cross-validation.csv", "test")
    accuracy = metrics.accuracy_score(column(test_rows, "truth", str), column(test_rows, "prediction", str))
    evaluated = json.loads(run("evaluate", "run", "--split", "test", "--json"))
    assert (len(test_rows), evaluated["samples"]) == (9, 9)
    assert evaluated["accuracy"] == saved["ensemble on test"]["accuracy"] == pytest.approx(accuracy)

    shares = json.loads(Path("run/calibration.json").read_text())["calibration"]["shares"]
    assert sorted(shares) == pytest.approx([1 / 34, *[11 / 34] * 3])

    run("predict", "run", "data/test", "--out", "all.csv")
    headings = [f"p_{name}" for name in ("=blue", "a rare one", "green", "red")]
    by_fold = [np.array([row for _, row in treadle.load(f"run/fold-{n}").predict("data/test")]) for n in (1, 2, 3)]
    predictor = treadle.load("run")
    order = [predictor.about["classes"].index(heading[2:]) for heading in headings]
    mean = np.mean(by_fold, 0)
    for written in (rows_of("all.csv"), test_rows):
        assert np.stack([column(written, heading) for heading in headings], 1) == pytest.approx(
            mean[:, order], abs=2e-6
        )
    assert np.array([row for _, row in predictor.predict("data/test")]) == pytest.approx(mean, abs=1e-6)
    images = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    assert torch.allclose(predictor(images), sum(treadle.load(f"run/fold-{n}")(images) for n in (1, 2, 3)) / 3)

    # Other data: whatever any fold was trained on is left out.
    class_folders("other", 2, colours, first=200)
    for number, path in enumerate(pool[:9]):
        shutil.copy(path, f"other/=blue/copy-{number}.jpg")
    assert json.loads(run("evaluate", "run", "other", "--json"))["samples"] == 6
    shutil.move("data", "moved")
    photo("moved/test/red/new.jpg", colours["red"], 999)
    assert json.loads(run("evaluate", "run", "moved", "--json"))["samples"] == 34
    assert "no val split in common" in refused("evaluate", "run", "moved", "--split", "val")


def test_the_other_commands_take_it_as_one_run_or_name_a_fold(run, refused):
    class_folders("data", 4)
    assert "needs 13 images or more" in refused(*CLASSIFY[:-2], "folds=13", "--out", "run")
    assert "fold=4 needs folds=4" in refused(*CLASSIFY, "run", "fold=4")
    assert "is in a store" in refused(*CLASSIFY, "memory://bucket/run")
    assert "Sweep without folds" in refused("sweep", *CLASSIFY[1:], "run", "--over", "lr=0.1,0.2")
    assert not Path("run").exists()
    run(*CLASSIFY, "run", "--dry-run")
    run(*CLASSIFY, "data/run")  # within the data, which must not take its files for samples
    (listed,) = json.loads(run("runs", "data", "--json"))
    assert (listed["status"], listed["out-of-fold/accuracy"]) == (
        "finished",
        saved_scores("data/run")["scores"]["accuracy"],
    )
    Path("data/run/report.html").unlink()
    run("report", "data/run")
    page = Path("data/run/report.html").read_text("utf-8")
    assert all(name in page for name in ("fold 3", "fold-3"))  # its scores, and its curves
    assert run(*CLASSIFY, "data/run").count("was done before") == 3
    shutil.move("data/run", "run")
    for name in ("resume", "evaluate"):
        assert "only in a local folder" in refused(name, Path("run").resolve().as_uri())
    for command in (
        ("export", "run"),
        ("export", "run", "--out", "model.safetensors"),
        ("slim", "run", "--flops", "0.5"),
        ("replay", "run", "1"),
        ("pin", "run"),
        ("train", "classify", "data", "from_checkpoint=run"),
        ("train", "classify", "data", "init_from=run"),
    ):
        assert f"such as {Path('run/fold-1')}" in refused(*command)
    assert "a branch cannot change" in refused("train", "classify", "from_checkpoint=run/fold-1", "fold=none")
    assert "no test split in common" in refused("evaluate", "run", "--split", "test")
    assert "is a cross-validation with folds=3" in refused("train", "classify", "data", *QUICK, "--out", "run")
    assert "folds=3, not folds=2" in refused(*CLASSIFY[:-2], "folds=2", "--out", "run")

    before = results("run")
    assert "extend=" in refused("resume", "run", "epochs=2")
    assert (results("run"), tiny.record()["status"]) == (before, "finished")
    run("resume", "run", "epochs=2", "extend=stretch")
    assert [tiny.record(f"run/fold-{n}")["info"]["settings"]["epochs"] for n in (1, 2, 3)] == [2, 2, 2]
    photo("data/red/new.jpg", COLOURS["red"], 999)
    refused("resume", "run")


def die_at_the_first_validation(*arguments):
    Pictures.on_eval = lambda *_: os.killpg(0, signal.SIGKILL)
    command_with_few_trees(*arguments)


def die_at_a_save_of_scores(number, *arguments):
    """Die just before the so-manieth `scores.json` is written."""
    save_scores = final_scores.save_scores
    calls = []

    def save_or_die(*args, **kwargs):
        calls.append(args)
        if len(calls) == number:
            os.killpg(0, signal.SIGKILL)
        save_scores(*args, **kwargs)

    final_scores.save_scores = save_or_die
    command_with_few_trees(*arguments)


def test_killed_or_paused_anywhere_it_ends_on_the_same_bytes(run, refused):
    table(visits(45))
    command = *SERIES, "checkpoint_every=3", "--out"
    run(*command, "whole")
    assert processes.call(die_at_the_first_validation, *command, "run") == -signal.SIGKILL
    assert "treadle resume run" in refused("evaluate", "run")
    assert "is paused" in run("resume", "run", "max_time=0.001s")
    assert processes.call(die_at_a_save_of_scores, 2, *command, "run") == -signal.SIGKILL  # fold 2 has ended
    assert processes.call(die_at_a_save_of_scores, 2, "resume", "run") == -signal.SIGKILL  # it is scored too
    assert tiny.record()["status"] == "running"
    run("resume", "run")
    assert results("run") == results("whole")


def test_two_processes_score_the_folds_as_one_does(run):
    table(visits(30))
    codes, _ = processes.on_ranks(2, command_with_few_trees, *SERIES, "--out", "run")
    assert codes == [0, 0]
    assert len(rows_of("run/cross-validation.csv")) == 30
    assert json.loads(run("evaluate", "run", "--json"))["auroc"] == saved_scores()["scores"]["auroc"]


def test_timeseries_learns_nothing_from_a_held_out_fold_and_resamples_groups(run):
    header = "id,day,pulse,sugar,sex,label,site,split"
    rows = [[*row, f"s{row[0] // 4}", "test" if row[0] >= 48 else "train"] for row in visits(60)]
    table(rows, header)
    run(*SERIES, "group=site", "--out", "run")
    written = rows_of("run/cross-validation.csv", "out-of-fold")
    assert sorted(column(written, "sample")) == list(range(48))
    assert all(len({row["fold"] for row in written if int(row["sample"]) // 4 == site}) == 1 for site in range(12))
    truth, risk = column(written, "truth"), column(written, "p_1")
    saved = saved_scores()
    assert saved["scores"]["auroc"] == pytest.approx(metrics.roc_auc_score(truth, risk))
    assert saved["scores"]["auprc"] == pytest.approx(metrics.average_precision_score(truth, risk))
    assert saved["scores"]["interval_groups"] == 12
    assert {"boosted trees", "trivial", "untrained"} <= saved.keys()
    test_rows = rows_of("run/cross-validation.csv", "test")
    assert sorted(column(test_rows, "sample")) == list(range(48, 60))
    assert saved["ensemble on test"]["auroc"] == pytest.approx(
        metrics.roc_auc_score(column(test_rows, "truth"), column(test_rows, "p_1"))
    )
    with pytest.raises(SettingError, match="preprocessing of its own"):
        treadle.load("run")(torch.zeros(1))

    # With other values in its held-out part, a fold predicts as before.
    held_out = {int(row["sample"]) for row in written if row["fold"] == "1"}
    table([[*row[:2], row[2] + 40 * (row[0] in held_out), *row[3:]] for row in rows], header, "changed/visits.csv")
    run("train", "timeseries", "changed", *SERIES[3:], "group=site", "fold=1", "--out", "one")
    before, after = (dict(treadle.load(folder).predict("data")) for folder in ("run/fold-1", "one"))
    assert all(np.array_equal(before[name], after[name]) for name in before)


def test_a_regression_is_pooled_and_its_ensemble_is_the_mean(run):
    table([[*row[:5], row[0] * 0.37] for row in visits(30)])
    table([[*row[:5], row[0] * 0.11] for row in visits(8, first=70)], path="other/visits.csv")
    run(*SERIES, "--out", "run")
    rows = rows_of("run/cross-validation.csv")
    error = metrics.mean_squared_error(column(rows, "truth"), column(rows, "prediction"))
    assert saved_scores()["scores"]["mse"] == pytest.approx(error, rel=1e-5)
    mean = np.mean([[row for _, row in treadle.load(f"run/fold-{n}").predict("other")] for n in (1, 2)], 0)
    error = metrics.mean_absolute_error(np.arange(70, 78) * 0.11, mean)
    assert json.loads(run("evaluate", "run", "other", "--json"))["mae"] == pytest.approx(error, rel=1e-5)


def mean_iou(rows):
    ious = []
    for name in (heading.removeprefix("truth_") for heading in rows[0] if heading.startswith("truth_")):
        truth, predicted, correct = (
            column(rows, f"{kind}_{name}").sum() for kind in ("truth", "prediction", "correct")
        )
        ious.append(correct / (truth + predicted - correct))
    return np.mean(ious)


def mean_distance(rows, axes):
    truth, predicted = (
        np.stack([column(rows, heading) for heading in rows[0] if heading.startswith(kind)], 1)
        for kind in ("truth", "prediction")
    )
    return np.linalg.norm((truth - predicted).reshape(-1, axes), axis=1).mean()


FROM_THE_TABLE = {
    "segment": ("miou", mean_iou),
    "keypoints": ("error_px", lambda rows: mean_distance(rows, 2)),
    "handpose": ("error_mm", lambda rows: mean_distance(rows, 3)),
    "reid": ("rank1", lambda rows: np.mean([row["truth"] == row["prediction"] for row in rows])),
}
WRITE_OTHER_DATA = {
    "segment": lambda: scenes(3, "other/images/{}.png", "other/masks/{}.png", first=50),
    "keypoints": lambda: coco(3, "other/labels.json", first=50),
    "reid": lambda: sightings(range(20, 23), name="other/{identity}/{number}.png"),
}


@pytest.mark.parametrize("recipe", FROM_THE_TABLE)
def test_an_image_recipes_pooled_score_is_that_of_its_table_and_its_ensemble_predicts(run, recipe):
    WRITE_DATA[recipe]()
    run(*train(recipe, "folds=2", "epochs=1"))
    rows = rows_of("run/cross-validation.csv", "out-of-fold")
    name, compute = FROM_THE_TABLE[recipe]
    saved = saved_scores()
    assert len({row["sample"] for row in rows}) == len(rows) == saved["scores"]["samples"]
    assert saved["scores"][name] == pytest.approx(compute(rows), rel=1e-5)
    for fold in "12":
        assert saved[f"fold {fold}"][name] == pytest.approx(compute([r for r in rows if r["fold"] == fold]), rel=1e-5)
    if recipe == "handpose":
        assert saved["ensemble on test"][name] == pytest.approx(
            compute(rows_of("run/cross-validation.csv", "test")), rel=1e-5
        )
        crops = torch.rand(2, 32, 32)
        assert torch.allclose(treadle.load("run")(crops), sum(treadle.load(f"run/fold-{n}")(crops) for n in "12") / 2)
        return
    WRITE_OTHER_DATA[recipe]()
    assert json.loads(run("evaluate", "run", "other", "--json"))["samples"] == (12 if recipe == "reid" else 3)
    assert "ensemble of 2 folds" in run("predict", "run", "other" if recipe == "reid" else "other/images")
    if recipe == "reid":  # the ensemble's similarity is the mean of the folds'
        folders = ("run", "run/fold-1", "run/fold-2")
        joint, *folds = (np.array([row for _, row in treadle.load(folder).predict("other")]) for folder in folders)
        assert joint @ joint.T == pytest.approx(np.mean([fold @ fold.T for fold in folds], 0), abs=0.02)
        joint, *folds = (treadle.load(folder).about["thresholds"]["similarities"] for folder in folders)
        assert folds[0] != folds[1] and np.array(joint) == pytest.approx(np.mean(folds, 0), abs=1e-4)


OWN_RECIPES = """
import numpy as np, torch
from torch.utils.data import TensorDataset
from treadle import metrics, recipes

class Points(recipes.Recipe):
    def read(self, data):
        tables = {path.stem: torch.from_numpy(np.load(path)) for path in data.glob("*.npy")}
        return {split: TensorDataset(rows[:, 1:].float(), rows[:, 0].long()) for split, rows in tables.items()}

    def model(self):
        return torch.nn.Linear(6, 2)

    def scoring(self):
        return {"loss": torch.nn.CrossEntropyLoss(), "metrics": {"accuracy": metrics.Accuracy()}}

class Halves(Points, recipes.CustomSplits):
    read_to_score = check = None
"""


@pytest.fixture
def own_recipes(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("points.py").write_text(OWN_RECIPES)
    yield "--recipe", "points.py"
    USER_RECIPES.clear()
    sys.modules.pop("points", None)
    os.environ.pop("TREADLE_RECIPE", None)


def test_a_users_recipe_is_stratified_pooled_and_averaged(run, refused, own_recipes):
    rng = np.random.default_rng(0)
    points = np.column_stack([np.arange(60) % 5 == 0, rng.normal(size=(60, 6))])
    Path("data").mkdir()
    for split, part in zip(("train", "val", "test"), np.split(points, [35, 45]), strict=True):
        np.save(f"data/{split}.npy", part)
    assert "must make them with split_items" in refused(*own_recipes, "train", "halves", "data", "folds=3")
    run(*own_recipes, "train", "points", "data", "folds=3", "epochs=1", "batch_size=4", "--out", "run")
    saved = saved_scores()
    for split, scores, count in (("out-of-fold", saved["scores"], 45), ("test", saved["ensemble on test"], 15)):
        rows = rows_of("run/cross-validation.csv", split)
        logits = torch.tensor(np.stack([column(rows, "output_0"), column(rows, "output_1")], 1))
        assert len({row["sample"] for row in rows}) == len(rows) == scores["samples"] == count
        assert scores["loss"] == pytest.approx(metrics.log_loss(column(rows, "truth"), logits.softmax(1)), rel=1e-5)
        assert scores["accuracy"] == pytest.approx((column(rows, "truth") == column(rows, "prediction")).mean())
    assert torch.allclose(treadle.load("run")(torch.tensor(points[45:, 1:]).float()), logits.float(), atol=1e-6)
    rows = rows_of("run/cross-validation.csv", "out-of-fold")
    assert np.bincount(column(rows, "fold", int), column(rows, "truth")).tolist() == [0, 3, 3, 3]

    Path("other").mkdir()
    np.save("other/train.npy", points[25:])
    assert json.loads(run(*own_recipes, "evaluate", "run", "other", "--json"))["samples"] == 15


@needs_shared
def test_five_folds_score_each_pbc_patient_once(run):
    run("train", EXAMPLES / "pbc.yaml", SHARED_DATA / "pbc", "folds=5", "epochs=1", "members=1", "--out", "run")
    rows = rows_of("run/cross-validation.csv")
    assert len({row["sample"] for row in rows}) == len(rows) == saved_scores()["scores"]["samples"] == 187
    assert saved_scores()["scores"]["auroc"] == pytest.approx(
        metrics.roc_auc_score(column(rows, "truth"), column(rows, "p_1"))
    )


def test_each_fold_has_its_own_threshold_and_the_ensemble_one_from_the_held_out_parts(run, refused):
    table(visits(60))
    run(*SERIES, "fold=2", "--out", "run/fold-2")  # as on another machine
    assert "Fold 2 of 2 was done before" in run(*SERIES, "--out", "run")
    assert processes.call(die_at_a_save_of_scores, 1, "resume", "run", "target_recall=0.8") == -signal.SIGKILL
    assert not Path("run/scores.json").exists() and not Path("run/cross-validation.csv").exists()
    run("resume", "run", "target_recall=0.8")
    rows = rows_of("run/cross-validation.csv")
    truth, risk, prediction = (column(rows, heading) for heading in ("truth", "p_1", "prediction"))
    saved = saved_scores()
    thresholds = np.array([saved[f"fold {row['fold']}"]["threshold"] for row in rows])
    is_clear = np.abs(risk - thresholds) > 1e-6
    assert len(set(thresholds)) == 2
    assert np.array_equal(prediction[is_clear], (risk >= thresholds)[is_clear])
    assert saved["scores"]["sensitivity"] == pytest.approx(metrics.recall_score(truth, prediction))
    assert saved["scores"]["brier"] == pytest.approx(metrics.brier_score_loss(truth, risk), rel=1e-5)

    shutil.move("data", "moved")  # the threshold is stored
    threshold = treadle.load("run").about["decision"]["threshold"]
    false_rates, recalls, _ = metrics.roc_curve(truth, risk)
    is_found = risk >= threshold - 1e-6
    assert is_found[truth == 1].sum() >= 25  # of 30, which is 0.8 of a new sample's 31 places among them
    assert is_found[truth == 0].mean() == pytest.approx(false_rates[recalls >= 25 / 30 - 1e-9].min())
    run("predict", "run", "moved", "--out", "all.csv")
    written = rows_of("all.csv")
    assert np.array_equal(column(written, "predicted"), column(written, "p_1") >= threshold)
