"""Keypoint labels, in every format."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from support.paths import SHARED_DATA
from support.scenes import JOINTS, coco, figure, needs_shared, save

import treadle
from treadle._builtin_recipes.keypoints import joints
from treadle._builtin_recipes.keypoints.listing import list_figures
from treadle._builtin_recipes.keypoints.recipe import Keypoints
from treadle._builtin_recipes.keypoints.settings import KeypointsSettings
from treadle.errors import DataError

NAN = float("nan")


def listed(data="data", names=None):
    return list_figures(Path(data), names, lambda what, items: None)


def read(data="data", **settings):
    messages = []
    recipe = Keypoints(KeypointsSettings(**{"image_size": 64} | settings), None, messages.append)
    return recipe, recipe.read(Path(data)), "\n".join(messages)


def same(points, expected):
    return np.array_equal(points, expected, equal_nan=True)


def dlc_table(path, comma=",", point="."):
    rows = [["scorer", *["me"] * 4], ["bodyparts", "nose", "nose", "paw", "paw"], ["coords", "x", "y", "x", "y"]]
    rows = [[row[0], *[""] * path.count(comma), *row[1:]] for row in rows]
    rows += [[path.format(n), f"{n}{point}5", "2", *(["", ""] if n == 1 else ["30", "40"])] for n in range(14)]
    return "".join(comma.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        dlc_table("labeled-data/v/{}.png"),
        dlc_table("labeled-data\\v\\{}.png").replace("\n", "\r\n"),
        dlc_table("labeled-data,v,{}.png"),
        "\ufeff" + dlc_table("labeled-data;v;{}.png", ";", ","),
        dlc_table("C:\\old\\labeled-data\\v\\{}.png").replace(",,", ",NaN,NaN"),
        dlc_table("labeled-data/v/{}.png").replace("bodyparts", "individuals,a,a,a,a\nbodyparts").replace(",,", ""),
    ],
)
@pytest.mark.parametrize("data", ["data", "data/labeled-data/v/CollectedData_me.csv"])
def test_deeplabcut(text, data):
    files = [save(f"data/labeled-data/v/{n}.png", figure(n)[0]) for n in range(14)]
    Path("data/labeled-data/v/CollectedData_me.csv").write_bytes(text.encode())
    Path("data/config.yaml").write_text("skeleton:\n- [paw, nose]\n- [paw, gone]\n")
    labels = listed(data)
    assert (labels.joints, labels.limbs) == (["nose", "paw"], [(1, 0)])
    assert [(sample.image.resolve(), sample.group) for sample in labels.figures] == [
        (file.resolve(), "v") for file in files
    ]
    assert same([sample.points for sample in labels.figures[:2]], [[(0.5, 2), (30, 40)], [(1.5, 2), (NAN, NAN)]])


@pytest.mark.parametrize(
    ("cell", "others", "value"),
    [
        ("1,200", ".5", 1200),
        ("1.200", ",5", 1200),
        ("1,200", ",5", 1.2),
        ("1.200", ".5", 1.2),
        ("1.200", "", 1.2),
        ("1,200.5", "", 1200.5),
        ("1.200,5", "", 1200.5),
        ("123,456", "", 123.456),
    ],
)
def test_the_other_numbers_tell_a_mark_for_thousands(cell, others, value):
    text = dlc_table("{}.png", ";").replace(".5", others)
    Path("CollectedData.csv").write_text(text.replace(";30;", f";{cell};", 1))
    assert listed("CollectedData.csv").figures[0].points[1, 0] == pytest.approx(value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(".5", "").replace("30", '"1,200"', 1), r"line 4, column 4 .* or one for thousands"),
        (lambda text: text.replace("3.5", "3.5px", 1), r"line 7, column 2 \(nose\): '3.5px' is no number"),
        (lambda text: text.replace("coords", "what"), "needs rows that begin with"),
        (lambda text: text.replace("paw,paw", "nose,nose"), "nose has a second x"),
        (lambda text: text[:-5], "line 17: the row is cut short"),
    ],
)
def test_a_broken_deeplabcut_table_names_the_place(change, message):
    Path("CollectedData.csv").write_text(change(dlc_table("{}.png")))
    with pytest.raises(DataError, match=message):
        listed("CollectedData.csv")


def test_a_deeplabcut_project_holds_out_a_whole_video():
    for index, video in enumerate(["a", "b_test", "c_test"]):
        for number in range(14):
            save(f"data/labeled-data/{video}/{number}.png", figure(14 * index + number)[0])
        Path(f"data/labeled-data/{video}/CollectedData_me.csv").write_text(dlc_table(f"labeled-data/{video}/{{}}.png"))
    _, sets, messages = read()
    assert (len(sets["train"]), len({sample.group for sample in sets["val"].samples})) == (28, 1)
    assert "nothing is mirrored" in messages
    Path("data/labeled-data/a/CollectedData_you.csv").write_text(dlc_table("labeled-data/a/{}.png", point=".2"))
    with pytest.raises(DataError, match="is labelled otherwise in"):
        listed()


@pytest.mark.parametrize("gone", ["b/3.png", "b"])
def test_a_missing_frame_is_not_replaced_by_its_namesake_in_another_video(gone):
    content = coco(8)
    for number, image in enumerate(content["images"]):
        image["file_name"] = f"{'ab'[number // 4]}/{number % 4}.png"
        if not image["file_name"].startswith(gone):
            save(f"data/videos/{image['file_name']}", figure(number)[0])
    shutil.rmtree("data/images")
    Path("data/labels.json").write_text(json.dumps(content))
    figures = listed().figures
    assert [sample.image.exists() for sample in figures] == [
        not entry["file_name"].startswith(gone) for entry in content["images"]
    ]
    assert {sample.group for sample in figures[:4]} == {"videos/a"}


def test_coco_with_crowds_unlabelled_people_and_its_usual_folders():
    for split, first in (("train", 0), ("val", 5)):
        content = coco(3, "data/made.json", first)
        content["annotations"][0]["keypoints"][5] = 0
        blank = content["annotations"][0] | {"keypoints": [0] * 12}
        content["annotations"] += [blank | {"bbox": [1, 1, 9, 9]}, blank | {"iscrowd": 1}, blank | {"category_id": 9}]
        content["categories"].append({"id": 9, "name": "car"})
        Path("data/images").rename(f"data/{split}2017")
        Path("data/annotations").mkdir(exist_ok=True)
        Path(f"data/annotations/person_keypoints_{split}2017.json").write_text(json.dumps(content))
    Path("data/made.json").write_text('[{"image_id": 1, "bbox": [0, 0, 1, 1]}]')
    labels = listed()
    assert [(sample.name, sample.split) for sample in labels.figures[2:4]] == [
        ("train2017/2.png", "train"),
        ("val2017/5.png", "val"),
    ]
    assert labels.figures[0].labelled.tolist() == [True, False, True, True]
    assert [other.is_crowd for other in labels.figures[0].bystanders] == [False, True]
    assert all(sample.image.is_file() for sample in listed("data/annotations/person_keypoints_val2017.json").figures)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("keypoints", [1, 2, 2], "annotation 2: it has 3 numbers as keypoints, and 4 joints need 12"),
        ("image_id", 999, "annotation 2: its image_id, 999, is not listed"),
        ("bbox", [1, 2], "annotation 2: its bbox is not four numbers"),
        ("keypoints", ["x"] * 12, "annotation 2: could not convert"),
    ],
)
def test_a_broken_coco_file_names_the_place(key, value, message):
    content = coco(3)
    content["annotations"][1][key] = value
    Path("data/labels.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match=message):
        listed()


def test_mpii_counts_from_one_and_has_head_boxes():
    save("data/images/a.jpg", figure(0)[0])
    person = {"image": "a.jpg", "center": [31, 21], "scale": 0.2, "joints_vis": [0] + [1] * 15}
    people = [person | {"joints": [[n + 1, 5]] * 16, "center": [31 + n, 21]} for n in range(3)]
    Path("data/annot").mkdir()
    for name, members in {"train": people[:1], "valid": people[1:], "trainval": people}.items():
        Path(f"data/annot/{name}.json").write_text(json.dumps(members))
    savemat("data/annot/gt_valid.mat", {"headboxes_src": np.array([[[1, 0], [1, 0]], [[4, 6], [5, 8]]])})
    labels = listed()
    assert [sample.split for sample in labels.figures] == ["train", "val", "val"]
    assert [sample.head for sample in labels.figures[1:]] == [5, 10]
    assert same(labels.figures[2].points[:2], [(NAN, NAN), (2, 4)])
    assert labels.figures[0].box == (10, 0, 40, 40)
    assert joints.mirror_order(labels.joints, None) == [5, 4, 3, 2, 1, 0, 6, 7, 8, 9, 15, 14, 13, 12, 11, 10]


def test_alphapose_joins_a_coco_set_by_the_joints_names():
    coco(2)
    save("data/more/é.png", figure(0)[0])
    with h5py.File("data/more/annot.h5", "w") as file:
        file["imgname"] = np.array([[*"é.png".encode(), 0, 0]], float)
        file["bndbox"] = [[[2, 3, 12, 23]]]
        file["part"] = [[[5, 6], [0, 9], [7, 8]]]
    labels = listed(names=["tail", "head", "ear"])
    assert labels.joints == [*JOINTS, "ear"]
    assert (labels.figures[2].name, labels.figures[2].box) == ("more/é.png", (2, 3, 10, 20))
    assert same(labels.figures[2].points, [(NAN, NAN)] * 3 + [(5, 6), (7, 8)])
    assert labels.figures[0].labelled.tolist() == [True] * 4 + [False]
    Path("data/more/annot.h5").write_bytes(b"broken")
    with pytest.raises(DataError, match=r"annot\.h5 cannot be read"):
        listed()


def test_the_people_of_one_image_stay_in_one_split():
    content = coco(6)
    content["annotations"] += [annotation | {"bbox": [1, 1, 30, 30]} for annotation in content["annotations"]]
    Path("data/labels.json").write_text(json.dumps(content))
    _, sets, _ = read(val_share=0.5)
    assert not {sample.image for sample in sets["train"].samples} & {sample.image for sample in sets["val"].samples}


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["snout", "leftear", "rightear"], [0, 2, 1]),
        (["LShoulder", "RShoulder", "Lip", "l_paw", "r_paw", "EyeL", "EyeR"], [1, 0, 2, 4, 3, 6, 5]),
        (["Left Wing", "bright spot", "Right Wing"], [2, 1, 0]),
        (["paw1LH_top", "paw4RH_top", "nose"], None),
        (["leftear", "rightear", "LF_paw", "RF_paw", "lhip", "rhip", "tail"], [1, 0, 3, 2, 5, 4, 6]),
        (["leftear", "rightear", "paw1LH", "paw4RH"], None),
        (["left_eye", "right_eye", "left_paw"], None),
    ],
)
def test_flip_pairs_follow_from_the_names(names, order):
    assert joints.mirror_order(names, None) == order


def test_a_turned_photo_has_its_point_on_the_mark_or_a_clash_is_reported():
    content = coco(4)
    image, points = figure(0)
    exif = Image.Exif()
    exif[0x0112] = 6
    save("data/images/0.png", np.rot90(image), format="JPEG", exif=exif, quality=98)
    recipe, _, _ = read(colour=0)
    treadle.seed(0)  # a few views leave the point outside the crop
    for augment in (False, True):
        crop = recipe.make_dataset(recipe.list_samples("data")[:1], augment=augment)[0]
        x, y = crop.points[0].round().long()
        assert crop.image[y, x, 0] > 180
        assert same(crop.truth.points[0], points[0])
    content["images"][0] |= {"width": 44, "height": 60}
    Path("data/labels.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match=r"0\.png is 60 x 44, but its labels say 44 x 60.*EXIF"):
        read()


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    ("data", "count", "figures", "unlabelled"),
    [("formats/coco", 17, 12, 23), ("formats/mpii", 16, 5, 4), ("mouse", 17, 90, 134), ("lsp", 14, 2000, 0)],
)
def test_real_sets_load(data, count, figures, unlabelled):
    labels = listed(SHARED_DATA / data)
    assert (len(labels.joints), len(labels.figures)) == (count, figures)
    assert sum((~sample.labelled).sum() for sample in labels.figures) == unlabelled
    assert all(sample.image.is_file() for sample in labels.figures)


def test_ids_and_flags_may_be_written_as_text_or_with_a_point():
    content = coco(3)
    expected = [sample.fingerprint_fields() for sample in listed().figures]
    for annotation in content["annotations"]:
        annotation |= {"image_id": float(annotation["image_id"]), "category_id": "3", "iscrowd": "0"}
    Path("data/labels.json").write_text(json.dumps(content))
    assert [sample.fingerprint_fields() for sample in listed().figures] == expected


def test_two_images_with_one_id_are_refused():
    content = coco(3)
    content["images"][2]["id"] = 0
    Path("data/labels.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match=r"image 3: its id, 0, is that of 0\.png too"):
        listed()
