"""Which names of files and folders stand for splits."""

import numpy as np
import pytest
from support.scenes import save

from treadle._builtin_recipes.classify.listing import list_samples
from treadle._builtin_recipes.timeseries.files import find_table_files
from treadle._migration.settings import migrate_settings
from treadle.recipes.splits import split_named_in
from treadle.vision.annotations import split_of_folders

SPLITS = {
    "train": ["train2017", "train_images", "trainannot", "Training_GroundTruth", "train+val", "water_train"],
    "val": ["val-labels", "person_keypoints_val2017", "Validation Data", "valid_v2"],
    "test": ["Test Set", "testImages", "test_A", "ISIC2018_Task1_Test_Input"],
    None: ["test tube", "test_tube", "TestTube", "train station", "validation errors", "blood test", "contest"],
}


@pytest.mark.parametrize(("name", "split"), [(name, split) for split, names in SPLITS.items() for name in names])
def test_a_name_by_itself(name, split):
    assert split_named_in(name) == split


@pytest.mark.parametrize(
    "splits",
    [
        {"test tube": None, "train station": None},
        {"bullet_train": None, "blood_test": None, "cat": None},
        {"train cats": "train", "test cats": "test", "devkit": None},
        {"train": "train", "test_hard": "test", "notes": None},
        {"scans": None, "scans_test": "test", "tools": None},
        {"day_train": "train", "night_test": "test", "annotations": None},
        {"train/test tube": "train", "train/beaker": "train", "val/train station": "val"},
        {"val/train": "val", "val/car": "val", "test_data/train": "train", "test_data/val": "val"},
    ],
    ids=lambda splits: ", ".join(splits),
)
def test_the_folders_beside_one_decide(tmp_path, splits):
    for name in splits:
        (tmp_path / name).mkdir(parents=True)
    assert {name: split_of_folders([tmp_path / name / "1.png"], tmp_path) for name in splits} == splits


@pytest.mark.parametrize(
    "splits",
    [
        {"test_results.csv": None, "training_load.csv": None},
        {"test_vitals.csv": "test", "train_vitals.csv": "train"},
        {"train/test_results.csv": "train", "val/test_results.csv": "val"},
    ],
    ids=lambda splits: ", ".join(splits),
)
def test_the_tables_beside_one_decide(tmp_path, splits):
    for name in splits:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("id,time\n1,0\n")
    assert find_table_files([tmp_path], print, finds_packed=False) == {
        tmp_path / name: split for name, split in splits.items()
    }


@pytest.mark.parametrize(
    ("splits", "left_out"),
    [
        ({"train2017": "train", "val2017": "val"}, []),
        ({"Training": "train", "Test Set": "test"}, []),
        ({"seg_train/seg_train": "train", "seg_test/seg_test": "test"}, ["seg_pred/seg_pred"]),
        ({"train": "train", "test": "test"}, ["train_old", "test_masks"]),
        ({"test_data": None}, []),
    ],
    ids=str,
)
def test_classify_finds_its_classes_within_the_splits(tmp_path, splits, left_out):
    for folder in (*splits, *left_out):
        for label in ("bus", "train"):
            save(tmp_path / "data" / folder / label / "1.png", np.zeros((4, 4), np.uint8))
    found = {sample.name: (sample.split, sample.label) for sample in list_samples(tmp_path / "data", [])}
    prefix = "test_data/" if "test_data" in splits else ""
    assert found == {
        f"{folder}/{label}/1.png".removeprefix(prefix): (split, label)
        for folder, split in splits.items()
        for label in ("bus", "train")
    }


def write_test_tubes():
    rng = np.random.default_rng(0)
    for folder in ("test tube", "beaker", "flask"):
        for number in range(4):
            save(f"data/{folder}/images/{number}.png", rng.integers(0, 256, (32, 32, 3), np.uint8))
            save(f"data/{folder}/masks/{number}.png", np.eye(32, dtype=np.uint8))


def test_a_folder_of_test_tubes_is_trained_on_and_named(run):
    write_test_tubes()
    out = " ".join(run("check", "segment", "data", "model=small").split())
    assert "8 train, 4 val (held out from train)." in out
    assert "not taken for splits, since their names may be those of subjects: test tube." in out


def test_any_name_is_a_split_on_request_and_in_a_run_of_format_1(run):
    write_test_tubes()
    rule = migrate_settings("segment", {})["split_names"]
    out = " ".join(run("check", "segment", "data", "model=small", f"split_names={rule}").split())
    assert "4 train, 4 val (held out from train), 4 test." in out
    assert split_named_in("test tube") is None
