"""Calibration and thresholds through the `treadle` command: stored with the run, and used by every later command."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn import metrics as oracle
from support import paths, processes
from support.photos import QUICK, class_folders, command_in_child
from support.subjects import table, visits
from torch.utils.data import TensorDataset

import treadle
from treadle import metrics, recipes
from treadle._commands import calibrating
from treadle._recipes.core.recipe import USER_RECIPES

pytestmark = pytest.mark.slow

TRAIN = ["train", "cases", "data", "--out", "run"]


def cases(count, seed):
    """One in ten is ill, which the two features show only faintly."""
    generator = torch.Generator().manual_seed(seed)
    targets = (torch.arange(count) % 10 == 0).long()
    return TensorDataset(torch.randn(count, 2, generator=generator) + 0.6 * targets[:, None], targets)


@pytest.fixture
def own_recipe():
    class Cases(recipes.Recipe, recipes.Classifying):
        class Settings(recipes.DecisionSettings, recipes.Settings):
            epochs: int = 2
            batch_size: int = 50
            lr: float = 0.1

        def read(self, data):
            return {"train": cases(400, 0), "val": cases(300, 1), "test": cases(300, int(data.read_text()))}

        def unlabelled(self, inputs):
            return cases(300, 2)

        def model(self):
            return torch.nn.Linear(2, 2)

        def scoring(self):
            return {"loss": torch.nn.CrossEntropyLoss(), "metrics": {"accuracy": metrics.Accuracy()}}

        def class_task(self):
            return recipes.ClassTask(["well", "ill"], shares=[0.9, 0.1])

    Path("data").write_text("2")
    Path("new").touch()
    yield
    USER_RECIPES.clear()


def read_csv(path="run/predictions/predictions.csv"):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scores_of(run, *arguments):
    return json.loads(run("evaluate", "run", *arguments, "--json"))


def test_every_command_uses_the_stored_threshold_and_agrees_with_scikit_learn(own_recipe, run):
    out = run(*TRAIN)
    assert "The positive class is ill. It is predicted from a probability of 0.1 on" in out
    assert scores_of(run)["sensitivity"] > 0.5 > scores_of(run, "decision=likeliest")["sensitivity"] + 0.3
    tried = scores_of(run, "target_recall=0.9")
    assert "NOTHING TO TRAIN" in run("resume", "run", "target_recall=0.9")
    scores = scores_of(run)
    assert scores == tried
    assert 0.9 <= scores_of(run, "--split", "val")["sensitivity"] < 0.97
    assert scores["sensitivity_low"] < 0.9 < scores["sensitivity_high"]
    stored = json.loads(Path("run/scores.json").read_text())
    assert scores.items() <= stored["scores"].items()
    assert sum(row["samples"] for row in stored["scores"]["calibration_curve"]) == 300
    assert "Calibration curve: test" in Path("run/report.html").read_text("utf-8")

    Path("data").unlink()  # nothing below needs it
    run("predict", "run", "new")
    features, targets = cases(300, 2).tensors
    risks = np.array([float(row["p_ill"]) for row in read_csv()])
    is_found = np.array([row["predicted"] == "ill" for row in read_csv()])
    assert (is_found == (risks >= scores["threshold"])).all()
    expected = {
        "sensitivity": oracle.recall_score(targets, is_found),
        "specificity": oracle.recall_score(targets, is_found, pos_label=0),
        "ppv": oracle.precision_score(targets, is_found),
        "accuracy": oracle.accuracy_score(targets, is_found),
        "brier": oracle.brier_score_loss(targets, risks),
        "auprc": oracle.average_precision_score(targets, risks),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)

    model = treadle.load("run")
    assert model(features)[:, 1].tolist() == pytest.approx(risks, abs=1e-6)
    assert model.decide(model(features)) == [row["predicted"] for row in read_csv()]
    run("export", "run")
    session = onnxruntime.InferenceSession("run/model.onnx")
    probabilities, predicted = session.run(["probabilities", "predicted"], {"input": features.numpy()})
    assert probabilities[:, 1] == pytest.approx(risks, abs=1e-5)
    assert (predicted == is_found).all()
    decision = json.loads(session.get_modelmeta().custom_metadata_map["decision"])
    assert decision == model.about["decision"]
    assert (decision["positive"], decision["threshold"], decision["calibrated"]) == ("ill", scores["threshold"], True)


def test_the_test_split_has_no_say_in_the_calibration(own_recipe, run):
    run(*TRAIN)
    Path("data").write_text("3")
    run(*TRAIN[:-1], "other")
    assert Path("run/scores.json").read_bytes() != Path("other/scores.json").read_bytes()
    assert Path("run/calibration.json").read_bytes() == Path("other/calibration.json").read_bytes()


def test_a_calibration_holds_only_for_its_own_weights(own_recipe, run, refused):
    run(*TRAIN, "lr=0.01", "schedule=constant")
    earlier = Path("run/calibration.json").read_bytes()
    run("resume", "run", "epochs=4", "extend=keep")
    assert Path("run/calibration.json").read_bytes() != earlier
    scores = scores_of(run)
    for content in (
        earlier,
        b"{",
        Path("run/calibration.json").read_bytes().replace(b'"scales": [', b'"scales": [1, '),
    ):
        Path("run/calibration.json").write_bytes(content)
        assert scores_of(run) == scores  # it is fitted again

    Path("data").unlink()
    assert "target_recall=0.8 needs the validation data" in refused("predict", "run", "new", "target_recall=0.8")
    with pytest.warns(treadle.errors.TreadleWarning, match="not calibrated"):
        assert treadle.load("run").about["decision"]["calibrated"] is False


def test_settings_that_do_not_fit_are_refused_before_training(own_recipe, refused):
    assert "positive=il is none of the classes: well, ill. Did you mean 'ill'?" in refused(*TRAIN, "positive=il")
    assert "target_recall=none" in refused(*TRAIN, "target_recall=0.8", "threshold=0.5")
    assert "less than or equal to 1" in refused(*TRAIN, "target_recall=80")
    table(visits(), path="series/visits.csv")
    assert "this run predicts none" in refused("train", "timeseries", "series", "task=regress", "threshold=0.5")
    class_folders("photos")
    assert "positive=NAME" in refused("check", "classify", "photos", *QUICK, "target_recall=0.8")
    assert not Path("run").exists()


def test_classify_finds_a_rare_class_and_a_slimmed_run_has_a_calibration_of_its_own(run):
    for split, first, counts in (("train", 0, (60, 6)), ("test", 100, (20, 4))):
        class_folders(f"data/{split}", counts[0], {"sound": (120, 120, 120)}, first)
        class_folders(f"data/{split}", counts[1], {"rusty": (150, 110, 100)}, first)
    assert "The positive class is rusty" in run("train", "classify", "data", *QUICK, "--out", "run")
    scores = scores_of(run)
    assert (scores["sensitivity"], scores["specificity"], scores["recall/rusty"]) == (1, 1, 1)
    assert json.loads(Path("run/scores.json").read_text())["headline"][0] == "auroc"

    run("slim", "run", "--flops", "0.7", "--out", "slim")
    wide, narrow = (json.loads(Path(folder, "calibration.json").read_text()) for folder in ("run", "slim"))
    assert wide["calibration"]["scales"] != narrow["calibration"]["scales"]
    shutil.move("data", "moved")
    assert treadle.load("slim").about["decision"]["calibrated"]


def killed_while_calibrating(*arguments):
    def kill(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    calibrating.Calibration.fit = kill
    command_in_child(*arguments)


def test_a_run_that_is_killed_while_it_calibrates_is_usable_and_ends_on_the_same_bytes(run):
    table([row for row in visits(120) if not row[-1] or row[0] % 6 == 1])
    train = ["train", "timeseries", "data", "epochs=2", "members=2", "target_recall=0.8", "--out"]
    assert "cannot be promised for 1: the val split has" in run(*train, "whole")
    assert processes.finish(processes.start(killed_while_calibrating, *train, "run")) == -signal.SIGKILL
    assert not Path("run/calibration.json").exists()
    assert run("evaluate", "run", "--json") == run("evaluate", "whole", "--json")
    run(*train, "run")
    for name in ("calibration.json", "scores.json"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.parametrize("name", ["photos", "timeseries"])
def test_a_run_of_format_1_keeps_its_outputs_until_it_is_asked_for_more(run, name):
    shutil.copytree(paths.STORED / "format-1" / name, ".", dirs_exist_ok=True)
    about = treadle.load("run").about
    assert (list(about["outputs"]), about["decision"]["calibrated"]) == (["probabilities"], False)
    plain, calibrated = (scores_of(run, "device=cpu", f"calibrate={value}") for value in ("false", "true"))
    assert scores_of(run, "device=cpu") == plain
    assert calibrated["brier_uncalibrated"] == pytest.approx(plain["brier"])
