"""Several labels per image: tables as people write them, and a run from `check` to `export`."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from sklearn import metrics as oracle
from support.photos import QUICK, photo

import treadle
from treadle._builtin_recipes.classify.listing import list_samples
from treadle._builtin_recipes.classify.settings import ClassifySettings
from treadle._commands.config import split_arguments
from treadle.errors import DataError

NAMES = ["cat", "dog", "red fox"]
SETS = [("cat",), ("dog",), ("red fox",), ("cat", "dog"), ("cat", "red fox"), ("cat", "dog", "red fox"), ()]


def listed(rows, **options):
    for row in rows[1:]:
        Path(row[0]).touch()
    with Path("labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return list_samples(Path("labels.csv"), [], **options)


def in_cells(cells, heading="label"):
    return [["file", heading], *([f"{index}.png", cell] for index, cell in enumerate(cells))]


def in_columns(yes, no, sets=SETS):
    marks = [[yes if name in labels else no for name in NAMES] for labels in sets]
    return [["file", *NAMES], *([f"{index}.png", *row] for index, row in enumerate(marks))]


def in_rows(sets=SETS):
    rows = [[f"{index}.png", label] for index, labels in enumerate(sets) for label in labels or [""]]
    return [["file", "label"], *rows]


TABLES = {
    "semicolons": in_cells(["; ".join(labels) for labels in SETS]),
    "trailing semicolons": in_cells(["".join(f"{label};" for label in labels) for labels in SETS]),
    "bars": in_cells(["|".join(labels) or "NA" for labels in SETS], "Finding Labels"),
    "commas": in_cells([", ".join(reversed(labels)) or "none" for labels in SETS]),
    "lines": in_cells(["\n".join(labels) for labels in SETS]),
    "spaces": in_cells([" ".join(label.replace(" ", "_") for label in labels) for labels in SETS], "tags"),
    "python": in_cells([list(labels) for labels in SETS]),
    "json": in_cells([json.dumps(labels) for labels in SETS]),
    "ones": in_columns(1, 0),
    "floats": in_columns(1.0, 0.0),
    "words": in_columns("TRUE", "FALSE"),
    "crosses": in_columns("x", ""),
    "signs": in_columns(1, -1),
    "rows": in_rows(),
    "numbered": [["file", "label1", "label 2", "label_3"], *([f"{n}.png", *labels] for n, labels in enumerate(SETS))],
}


@pytest.mark.parametrize("form", TABLES)
def test_tables_of_several_labels(form):
    samples = listed(TABLES[form], columns=NAMES if TABLES[form][0][1:] == NAMES else None)
    assert [tuple(label.replace("_", " ") for label in sample.labels) for sample in samples] == SETS
    known = {label for sample in samples for label in sample.labels}
    assert listed(TABLES[form], known=known, multilabel=True) == samples  # as at a resume


@pytest.mark.parametrize(
    "classes",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["hot dog", "dog", "cat"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "crane"],
        ["1", "1,5", "2", "2,5"],
        ["red small", "red large", "blue small", "blue large"],
    ],
)
def test_names_with_spaces_or_commas_stay_classes(classes):
    assert [(sample.label, sample.labels) for sample in listed(in_cells(classes, "labels"))] == [
        (name, None) for name in classes
    ]


def test_a_line_break_within_a_name_makes_no_second_label():
    assert listed(in_cells(["cat\nasleep", "cat", "dog"]))[0].label == "cat asleep"


def test_one_cell_of_rare_labels_does_not_hide_the_separator():
    assert listed(in_cells(["elk, emu, gnu, yak", "cat", "cat, dog", "dog, fox", "cat, fox"]))[2].labels == (
        "cat",
        "dog",
    )


def test_one_mark_in_every_row_is_one_class():
    table = in_columns(1, 0, SETS[:3])
    assert [(sample.label, sample.labels) for sample in listed(table)] == [(name, None) for name in NAMES]
    assert [sample.labels for sample in listed(table, multilabel=True)] == SETS[:3]


def test_splits_and_groups_are_no_labels_but_a_train_may_be():
    header = ["file", "cat", "train", "is_valid", "site", "age"]
    rows = [header, ["0.png", 1, 1, 0, 0, 31], ["1.png", 1, 0, 0, 0, 47], ["2.png", 0, 0, 1, 1, 52]]
    expected = [(("cat", "train"), "train", "0"), (("cat",), "train", "0"), ((), "val", "1")]
    with pytest.raises(DataError, match=r"label_columns=cat,train$"):
        listed(rows)
    samples = listed(rows, columns=["cat", "train"])
    assert [(sample.labels, sample.split, sample.group) for sample in samples] == expected


def with_column(table, heading, marks):
    return [[*row, mark] for row, mark in zip(table, [heading, *marks], strict=True)]


@pytest.mark.parametrize("multilabel", [None, True])
@pytest.mark.parametrize("heading", ["is_blurry", "Sex", "train", "qc2", "night"])
def test_a_column_that_describes_the_images_is_no_label_unless_it_is_named(heading, multilabel):
    table = with_column(TABLES["ones"], heading, [1, 0, 0, 1, 0, 0, 1])
    with pytest.raises(DataError, match=f"may be no label(.|\n)*'label_columns=cat,dog,red fox,{heading}'"):
        listed(table, multilabel=multilabel)
    assert listed(table, columns=[*NAMES, heading])[-1].labels == (heading,)
    table[0][-1] = heading.replace("train", "is_train")
    samples = listed(table, columns=NAMES)
    assert [sample.labels for sample in samples] == SETS
    assert samples[1].split == ("test" if heading == "train" else None)


def test_a_column_beside_exclusive_classes_is_in_doubt():
    table = with_column(in_columns(1, 0, SETS[:3]), "outdoors", [1, 1, 0])
    with pytest.raises(DataError, match="may be no label"):
        listed(table)
    assert listed(table, columns=NAMES)[0].label == "cat"
    assert listed([["file", "male", "female"], ["0.png", 1, 0], ["1.png", 0, 1]])[1].label == "female"


@pytest.mark.parametrize("headings", [["has_crack", "has dent"], ["1", "2"], ["tench, Tinca", "it's: #1"]])
def test_the_setting_that_a_refusal_offers_can_be_pasted(headings):
    table = [["file", *headings], ["0.png", 1, 1], ["1.png", 0, 1], ["2.png", 0, 0]]
    with pytest.raises(DataError) as refusal:
        listed(table)
    _, overrides = split_arguments(shlex.split(str(refusal.value).splitlines()[-1]))
    assert set(listed(table, columns=ClassifySettings(**overrides).label_columns)[0].labels) == set(headings)


def test_settings_overrule_the_guess():
    assert listed(TABLES["ones"], columns=["Cat", "dog"])[5].labels == ("cat", "dog")
    assert listed(in_cells(["a+b", "a"]), separator="plus")[0].labels == ("a", "b")
    assert listed(in_cells(["a;b", "a"]), multilabel=False)[0].label == "a;b"
    assert listed(in_rows([("a", "b"), ()]), multilabel=True)[0].labels == ("a", "b")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*TABLES["ones"], ["9.png", 1, -1, 0]], "line 9: dog is '-1', which is neither 1 nor 0"),
        ([*TABLES["ones"], ["9.png", 1, "", 0]], "line 9: dog is empty"),
        ([*TABLES["ones"], ["9.png", 1, 0, "?"]], "line 9: red fox is '\\?'"),
        (in_cells([[0, 1, 1], [1, 0, 0]]), "line 2: one cell holds a row of 0 and 1"),
        (in_rows([("cat", "dog"), *SETS[:3]]), "line 3: 0.png is also on line 2, with another label.*multilabel=true"),
        (in_rows([("good", "bad")] * 5), "with another label"),
        (in_rows([("cat", "dog")] * 3 + [("fox", "fox")] * 9), "with another label"),
        ([[*row, "rater" if row[0] == "file" else "Ann"] for row in in_rows()], "with another label"),
    ],
)
def test_what_is_in_doubt_is_refused(rows, message):
    with pytest.raises(DataError, match=message):
        listed(rows, columns=NAMES if rows[0][1:] == NAMES else None)


def write_photos():
    """Each label is a bright channel. Blue is rare."""
    targets = np.array([[index % 7 == 0, index % 2, index % 3 == 0] for index in range(70)], int)
    lines = ["file,labels,split"]
    for index, (blue, green, red) in enumerate(targets):
        photo(f"data/{index}.png", 50 + 120 * np.array([red, green, blue]), index)
        labels = ";".join(name for name, has in (("blue", blue), ("green", green), ("red", red)) if has)
        lines.append(f"{index}.png,{labels},{'test' if index >= 50 else 'train'}")
    Path("data/labels.csv").write_text("\n".join(lines))
    return targets[50:]


@pytest.mark.slow
def test_a_run_with_several_labels_agrees_with_scikit_learn(run, refused):
    targets = write_photos()
    out = run("check", "classify", "data", *QUICK)
    assert "Found 3 labels (blue, green, red)" in out
    counts = {line[:10].strip(): line[10:].split() for line in out.splitlines()}
    assert (counts["blue"], counts["(no label)"]) == (["7", "1", "2"], ["12", "2", "6"])  # train, val and test
    assert "Leave positive out" in refused("check", "classify", "data", *QUICK, "positive=red")

    run("train", "classify", "data", "model=small", "image_size=16", "epochs=8", "batch_size=8", "--out", "run")
    scores = json.loads(run("evaluate", "run", "--json"))
    files = [f"data/{index}.png" for index in range(50, 70)]
    run("predict", "run", *files)
    with Path("run/predictions/predictions.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    names = ["blue", "green", "red"]
    probabilities = np.array([[float(row[f"p_{name}"]) for name in names] for row in rows])
    found = np.array([[name in row["label"].split("; ") for name in names] for row in rows])
    assert scores["f1"] > 0.85
    assert [scores[f"f1/{name}"] for name in names] == pytest.approx(oracle.f1_score(targets, found, average=None))
    assert scores["specificity"] == pytest.approx(oracle.recall_score(1 - targets, ~found, average="macro"))
    assert scores["auprc"] == pytest.approx(oracle.average_precision_score(targets, probabilities))
    assert scores["brier"] == pytest.approx(oracle.brier_score_loss(targets.ravel(), probabilities.ravel()), abs=1e-5)
    assert scores["f1_low"] < scores["f1"]

    model = treadle.load("run")
    assert ["; ".join(model.decide(row)) for _, row in model.predict(*files)] == [row["label"] for row in rows]
    assert "cannot be promised for blue" in run("export", "run", "target_recall=0.9")
    session = onnxruntime.InferenceSession("run/model.onnx")
    thresholds = json.loads(session.get_modelmeta().custom_metadata_map["decision"])["thresholds"]
    images = np.array([[170, 170, 50], [50, 50, 50]], np.uint8)[:, None, None].repeat(16, 1).repeat(16, 2)
    exported, predicted = session.run(None, {"images": images})
    assert (predicted == (exported >= thresholds)).all()
    assert predicted.tolist() == [[False, True, True], [False, False, False]]
    assert "NOTHING TO TRAIN" in run("resume", "run")
