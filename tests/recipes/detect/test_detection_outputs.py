"""What `treadle predict` writes for `detect`."""

import csv
import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.box_labels import BOUNDS, YOLO_BOX, coco, images, listed, write, yolo
from support.photos import command
from support.scenes import train
from support.shapes import CATEGORIES, coco_shapes

from treadle._builtin_recipes.detect.outputs import DetectionWriter
from treadle._builtin_recipes.detect.recipe import Detect
from treadle._builtin_recipes.detect.settings import DetectSettings
from treadle._builtin_recipes.detect.tensors import true_boxes
from treadle._run.staging import StagedOutput
from treadle.errors import DataError
from treadle.vision import learn_bands

FORMATS = ["YOLO", "COCO", "VOC", "CSV", "LabelMe", "CVAT", "Label Studio"]
CLASSES = ["cat", 'größe\'s <&>, "x"']
NAMES = ["-a b.png", "classes.png", "in/a.jpg", "in/a.png"]
DETECTIONS = [
    [[*BOUNDS, 1, 0.9], [0, 0, 200, 100, 0, 0.5], [5, 5, 9, 9, 0, 0.1]],
    [],
    [[*BOUNDS, 0, 0.75]],
    [[101, 51, 199, 99, 1, 0.6]],
]
BOXES = {
    "-a b.png": [(CLASSES[1], BOUNDS), ("cat", (0, 0, 200, 100))],
    "classes.png": [],
    "in/a.jpg": [("cat", BOUNDS)],
    "in/a.png": [(CLASSES[1], (101, 51, 199, 99))],
}


def predict(labels_format, detections=DETECTIONS, inputs="data", out="out", facts=None, part_size=3, **settings):
    """Write these detections as the command does, but with a new writer for each part, as after a kill."""
    if not Path(inputs).exists():
        images(*(f"{inputs}/{name}" for name in NAMES))
    stored = {"classes": CLASSES, "class_ids": [2, 5], "format": labels_format, "input_size": 64, "scale": 0.32}
    stored |= {"typical_side": 200, "usual_sides": [0, 500], "photo_aspects": [2]}
    stored |= learn_bands([next(Path("data").glob("*.png"))])
    recipe = Detect(DetectSettings(confidence=0.5, **settings), stored | (facts or {}))
    tensors = [torch.as_tensor(rows, dtype=torch.float32).reshape(-1, 6) for rows in detections]

    def writer():
        new = DetectionWriter(recipe, Path(out))
        new.dataset = recipe.unlabelled([Path(inputs)])
        return new

    with closing(StagedOutput(*writer().destination)) as staging:
        staging.begin()
        for start in range(0, len(tensors), part_size):
            part = range(start, min(start + part_size, len(tensors)))
            staging.append(writer().rows(part, tensors[part.start : part.stop]), part.stop)
        writer().finish(staging.files, [tensors[index] for index in writer().samples_to_draw()])
        staging.publish()


def rows(path):
    return list(csv.reader(Path(path).read_text("utf-8").splitlines()))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_tables_have_the_confident_boxes_and_a_count_for_every_image():
    predict("COCO")
    assert rows("out/predictions.csv")[:3] == [
        ["file", "class", "class_id", "confidence", "xmin", "ymin", "xmax", "ymax"],
        ["data/-a b.png", CLASSES[1], "5", "0.9", "20.0", "10.0", "60.0", "40.0"],
        ["data/-a b.png", "cat", "2", "0.5", "0.0", "0.0", "200.0", "100.0"],
    ]
    assert rows("out/predictions-counts.csv") == [
        ["file", "total", *CLASSES],
        ["data/-a b.png", "2", "1", "1"],
        ["data/classes.png", "0", "0", "0"],
        ["data/in/a.jpg", "1", "1", "0"],
        ["data/in/a.png", "1", "0", "1"],
    ]
    assert Image.open("out/predictions-sheet.jpg").width > 480


@pytest.mark.parametrize("labels_format", FORMATS)
def test_the_labels_read_back_as_the_boxes_that_were_predicted(labels_format):
    predict(labels_format)
    (folder,) = filter(Path.is_dir, Path("out").glob("predictions-*"))
    shutil.copytree(folder, "data", dirs_exist_ok=True)
    if labels_format == "Label Studio":  # as when people accept them
        write("data/tasks.json", Path("data/tasks.json").read_text().replace('"predictions"', '"annotations"'))
    found = listed()
    assert (found.format, found.boxes) == (labels_format, BOXES)


@pytest.mark.parametrize("labels_format", FORMATS)
def test_the_files_do_not_depend_on_the_parts(labels_format):
    predict(labels_format, out="one", part_size=1)
    predict(labels_format, out="all", part_size=4)
    assert contents("one") == contents("all")


@pytest.mark.parametrize("labels_format", FORMATS)
def test_predictions_among_the_images_are_no_labels(labels_format):
    predict(labels_format, out="data")
    shutil.copy("data/predictions.csv", "data/kept.csv")
    with pytest.raises(DataError, match="holds no images with boxes"):
        listed()


def test_a_corrected_yolo_file_is_a_label_and_the_other_images_are_not_taken_for_background():
    images("data/a.png", "data/b.png")
    predict("YOLO", DETECTIONS[2:], out="data")
    write("data/predictions-yolo/labels/a.txt", f"2 {YOLO_BOX}")
    assert listed().boxes == {"a.png": [("cat", BOUNDS)]}


def test_labelme_finds_its_image_from_the_file():
    predict("LabelMe")
    path = Path("out/predictions-labelme/in/a.png.json")
    assert (path.parent / json.loads(path.read_text())["imagePath"]).samefile("data/in/a.png")


def test_label_studios_tasks_name_a_folder_within_its_document_root():
    predict("Label Studio")
    tasks = json.loads(Path("out/predictions-labelstudio/tasks.json").read_text())
    assert [task["data"]["image"].removeprefix("/data/local-files/?d=") for task in tasks] == [
        f"data/{name.replace(' ', '%20')}" for name in NAMES
    ]


def test_animal_projects_get_coco_and_a_setting_picks_another_format():
    predict("SLEAP")
    assert Path("out/predictions-coco/annotations.json").exists()
    predict("SLEAP", out="out/boxes.csv", write_format="yolo")
    assert Path("out/boxes-yolo/labels/in/a.jpg.txt").read_text() == "0 0.200000 0.250000 0.200000 0.300000\n"


def test_reported_fault_1_yolo_predictions_have_the_users_numbers_and_names():
    yolo("data/a.png", text=f"3 {YOLO_BOX}")
    write("data/data.yaml", "names: {3: ant, 0: zebra}")
    found = listed()
    facts = {"classes": found.classes, "class_ids": found.class_ids}
    predict("YOLO", [[[*BOUNDS, found.classes.index("ant"), 1]]], facts=facts)
    assert rows("out/predictions.csv")[1][1:3] == ["ant", "3"]
    assert Path("out/predictions-yolo/labels/a.txt").read_text().startswith("3 ")
    assert Path("out/predictions-yolo/labels/classes.txt").read_text().split() == ["zebra", "1", "2", "ant"]


def test_reported_fault_1_coco_predictions_have_the_users_ids_so_pycocotools_scores_the_truth_as_one():
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    images("data/a.png", "data/b.png")
    entries = [{"file_name": "a.png", "id": 42}, {"file_name": "b.png", "id": 7}]
    objects = [{"category_id": 90}, {"category_id": 0, "bbox": [1, 2, 30, 40]}, {"category_id": 17, "image_id": 7}]
    objects = [{**entry, "area": 1200} for entry in objects]
    path = coco("data/a.json", entries, objects, [(90, "ant"), (0, "zebra"), (17, "cat")], info={})
    found = listed()
    truths = [true_boxes(scene.boxes, found.classes)[:, :5] for scene in found.scenes]
    detections = [np.c_[truth, np.ones(len(truth))] for truth in truths]
    predict("COCO", detections, path, facts={"classes": found.classes, "class_ids": found.class_ids})

    truth = COCO(path)
    written = COCO("out/predictions-coco/annotations.json")
    assert {number: category["name"] for number, category in written.cats.items()} == {90: "ant", 0: "zebra", 17: "cat"}
    for results in (truth.loadRes("out/predictions-coco/results.json"), written):
        evaluation = COCOeval(truth, results, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert evaluation.stats[0] == pytest.approx(1)


@pytest.mark.slow
def test_the_command_writes_a_trained_runs_boxes_in_its_own_format(capsys):
    coco_shapes(6)
    command(capsys, *train("detect", "epochs=25", "width=16", "lr=0.01", "scale=1", "validate_every=25"))
    command(capsys, "predict", "run", "data/labels.json", "--out", "out", "confidence=0.01")
    counts = [int(row[1]) for row in rows("out/predictions-counts.csv")[1:]]
    results = json.loads(Path("out/predictions-coco/results.json").read_text())
    assert counts == [sum(result["image_id"] == number for result in results) for number in range(6)]
    assert sum(counts) == len(rows("out/predictions.csv")) - 1 > 0
    assert {result["category_id"] for result in results} <= CATEGORIES.keys()
