"""The threshold, the scores, the pictures and the folds of `detect`, through the command."""

import csv
import json
from pathlib import Path

import pytest
from support.scenes import train
from support.shapes import coco_shapes, shapes

pytestmark = pytest.mark.slow

QUICK = ["width=16", "lr=0.01", "zoom=1", "rotate=0", "epochs=5", "batch_size=2", "val_share=0.25"]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_a_run_is_scored_and_shown_at_its_chosen_threshold(run, refused):
    coco_shapes(16)
    printed = run(*train("detect", *QUICK))
    threshold = read_json("run/calibration.json")["tuned"]["confidence"]
    sentence = f"The confidence threshold is {threshold}, chosen for F1 on the val split."
    assert sentence in printed
    assert "up to 100 detections" in printed
    page = Path("run/report.html").read_text()
    assert sentence in page

    saved = read_json("run/scores.json")
    evaluate = ("evaluate", "run", "--json", "--split", saved["split"])
    for settings in ([], [f"confidence={threshold}"]):
        scores = json.loads(run(*evaluate, *settings))
        assert scores == saved["scores"]
    assert 0 < scores["recall_low"] < scores["recall"]
    strict = json.loads(run(*evaluate, "confidence=1"))
    assert (strict["recall"], strict["ap"]) == (0, scores["ap"])

    hardest = read_json("run/hardest-examples.json")
    assert list(hardest["colours"]) == ["hit", "miss", "false alarm", "not scored"]
    assert all(example["pictures"][""] in page for split in ("train", "val") for example in hardest["examples"][split])
    assert list(Path("run").rglob("*detections*"))

    coco_shapes(5, "new", first=100)
    run("predict", "run", "new/images", "--least-sure", "3", "--out", "next")
    uncertainties = [float(row["uncertainty"]) for row in read_rows("next/least-sure.csv")]
    assert len(uncertainties) == 3
    assert uncertainties == sorted(uncertainties, reverse=True)
    assert "no explanations" in refused("explain", "run", "new/images")

    run("resume", "run", "epochs=6", "extend=keep", "confidence=0.2")
    assert "0.2, by the setting" in read_json("run/scores.json")["explanation"]


def test_each_fold_is_scored_at_its_own_threshold(run):
    coco_shapes(20)
    counts = {f"{number}.png": len(shapes(number)[1]) for number in range(20)}
    command = train("detect", *QUICK, "folds=2")
    assert "Each fold has its own confidence threshold" in run(*command)
    saved = read_json("run/scores.json")
    rows = read_rows("run/cross-validation.csv")
    assert {Path(row["sample"]).name: int(row["truth"]) for row in rows} == counts
    truth, prediction, correct = (sum(int(row[key]) for row in rows) for key in ("truth", "prediction", "correct"))
    assert (saved["scores"]["recall"], saved["scores"]["precision"]) == (correct / truth, correct / prediction)
    assert saved["scores"]["count_error"] == pytest.approx(saved["mean of the folds"]["count_error"])
    assert saved["scores"]["ap_low"] < saved["scores"]["ap"]

    first, second = (read_json(f"run/fold-{number}/run.json")["info"]["facts"] for number in (1, 2))
    assert all(first[key] == second[key] for key in ("classes", "input_size", "scale", "largest_object"))

    file = Path("run/fold-2/calibration.json")
    stored = file.rename("calibration.json")
    file.write_text(json.dumps(read_json(stored) | {"tuned": {"confidence": 1}}))
    correct_in_first = sum(int(row["correct"]) for row in rows if row["fold"] == "1")
    assert 0 < correct_in_first < correct
    assert json.loads(run("evaluate", "run", "--json"))["recall"] == correct_in_first / truth
    stored.replace(file)

    coco_shapes(4, "new", first=100)
    assert json.loads(run("evaluate", "run", "new", "--json", "confidence=0.02"))["recall"] > 0

    run(*command, "confidence=1")
    assert read_json("run/scores.json")["fold 1"]["recall"] == 0
