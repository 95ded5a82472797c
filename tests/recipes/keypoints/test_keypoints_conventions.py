"""The same figures, saved in the ways that people and their tools save them."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from support.scenes import JOINTS, coco, figure, save, train

from treadle._builtin_recipes.keypoints.recipe import Keypoints
from treadle._builtin_recipes.keypoints.settings import KeypointsSettings
from treadle._migration.settings import format_1_values
from treadle.errors import DataError, SettingError

COUNT = 8
SIZE = np.array([160, 120])
SHIFT = np.array([70, 50])
FORMER = format_1_values("keypoints")


def make_recipe(**settings):
    return Keypoints(KeypointsSettings(**{"image_size": 32} | settings), None, lambda text: None)


def truth(number, missing=np.nan):
    """The tail is missing in every second frame."""
    points = figure(number)[1] + SHIFT + 0.25
    points[3] = missing if number % 2 else points[3]
    return points


def box(number):
    points = figure(number)[1] + SHIFT
    return np.array([*points.min(0) - 4, *np.ptp(points, axis=0) + 8])


def frames(size=SIZE):
    for number in range(COUNT):
        pixels = np.random.default_rng(number).integers(0, 255, (*size[::-1], 3), np.uint8)
        save(f"data/labeled-data/v/{number}.png", pixels)


def as_deeplabcut(missing="", scale=1, names=JOINTS, numbers=range(COUNT), file="me", edit=str):
    rows = [["scorer", *["me"] * 8], ["bodyparts", *np.repeat(names, 2)], ["coords", *"xy" * 4]]
    for number in numbers:
        cells = [missing if np.isnan(value) else value for value in (truth(number) / scale).ravel()]
        rows.append([f"labeled-data/v/{number}.png", *cells])
    text = edit("".join(",".join(map(str, row)) + "\n" for row in rows))
    Path(f"data/labeled-data/v/CollectedData_{file}.csv").write_bytes(text.encode())


def as_coco(missing=(0, 0, 0), flag=2, scale=1, boxed=box, columns=3, names=JOINTS):
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "mouse", "keypoints": names}]}
    for number in range(COUNT):
        triples = [missing if np.isnan(x) else (x, y, flag) for x, y in (truth(number) / scale).tolist()]
        keypoints = [value for triple in triples for value in triple[:columns]]
        content["images"].append({"id": number, "file_name": f"labeled-data/v/{number}.png"})
        content["annotations"].append({"image_id": number, "keypoints": keypoints, "bbox": boxed(number).tolist()})
    Path("data/labels.json").write_text(json.dumps(content))


def as_mpii(missing, flagged=True):
    people = []
    for number in range(COUNT):
        points = np.nan_to_num(truth(number) + 1, nan=missing)
        flags = {"joints_vis": (points[:, 0] > 0).tolist() if flagged else [1] * 4}
        people.append({"image": f"{number}.png", "center": [99, 70], "scale": 0.4, "joints": points.tolist()} | flags)
    Path("data/labels.json").write_text(json.dumps(people))


def as_alphapose(missing):
    with h5py.File("data/labels.h5", "w") as file:
        file["imgname"] = [f"{number}.png".encode() for number in range(COUNT)]
        file["bndbox"] = [[[0, 0, *SIZE]]] * COUNT
        file.create_dataset("part", data=[truth(number, missing) for number in range(COUNT)], compression="gzip")


def corners(number):
    return np.concatenate([box(number)[:2], box(number)[:2] + box(number)[2:]])


def centred(number):
    return np.concatenate([box(number)[:2] + box(number)[2:] / 2, box(number)[2:]])


def in_two_spellings():
    as_deeplabcut(numbers=range(5))
    as_deeplabcut(names=["HEAD", "Left_Hand", "right_hand\u00a0", "Tail"], numbers=range(5, COUNT), file="you")


SAME = {
    "deeplabcut": (as_deeplabcut, {}),
    **{
        f"missing as {cell}": (lambda cell=cell: as_deeplabcut(cell), {})
        for cell in ["NaN", "NA", "0", "0.0", "-1", "-999", "9999"]
    },
    "semicolons": (lambda: as_deeplabcut(edit=lambda text: text.replace(",", ";").replace(".25", ",25")), {}),
    "windows": (lambda: as_deeplabcut(edit=lambda text: "\ufeff" + text.replace("/", "\\").replace("\n", "\r\n")), {}),
    "minus sign": (lambda: as_deeplabcut("\u22121"), {}),
    "a stray space": (lambda: as_deeplabcut(edit=lambda text: text.replace("tail,tail", "tail,ta\u200bil")), {}),
    "shares": (lambda: as_deeplabcut(scale=SIZE), {}),
    "shares with a marker": (lambda: as_deeplabcut(-1, scale=SIZE), {}),
    "two spellings": (in_two_spellings, {}),
    "coco": (as_coco, {}),
    "coco, all hidden": (lambda: as_coco(flag=1), {}),
    "coco, unlabelled in a place": (lambda: as_coco((30, 40, 0)), {}),
    "coco, hidden at 0": (lambda: as_coco((0, 0, 1)), {}),
    "coco, visible at -1": (lambda: as_coco((-1, -1, 2)), {}),
    "coco, visible at 0": (lambda: as_coco((0, 0, 2)), {"markers": "unlabelled"}),
    "coco, null": (lambda: as_coco((None, None, 0)), {}),
    "coco, shares": (lambda: as_coco(scale=SIZE, boxed=lambda number: box(number) / np.tile(SIZE, 2)), {}),
    "coco, corners": (lambda: as_coco(boxed=corners), {"box_layout": "xyxy"}),
    "coco, centres": (lambda: as_coco(boxed=centred), {"box_layout": "cxcywh"}),
    "mpii, -1": (lambda: as_mpii(-1), {"joints": JOINTS}),
    "mpii, 0 and flagged": (lambda: as_mpii(0, flagged=False), {"joints": JOINTS}),
    "alphapose, 0": (lambda: as_alphapose(0), {"joints": JOINTS}),
    "alphapose, nan": (lambda: as_alphapose(np.nan), {"joints": JOINTS}),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", SAME)
def test_each_way_of_saving_gives_the_same_figures(way):
    write, settings = SAME[way]
    frames()
    write()
    recipe = make_recipe(**settings)
    sets = recipe.read(Path("data"))
    figures = sorted((sample for part in sets.values() for sample in part.samples), key=lambda sample: sample.name)
    assert [name.lower() for name in recipe.facts["joints"]] == JOINTS
    np.testing.assert_allclose([sample.points for sample in figures], [truth(number) for number in range(COUNT)])
    if way.startswith("coco"):
        np.testing.assert_allclose([sample.box for sample in figures], [box(number) for number in range(COUNT)])


def shrunk():
    frames(SIZE // 2)
    as_deeplabcut()


def without_csv():
    as_deeplabcut()
    save("data/labeled-data/w/0.png", figure(0)[0]).with_name("CollectedData_me.h5").touch()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: as_coco((0, 0, 2)), "4 joints are at 0, 0 but flagged as visible, such as tail .* markers=unlabelled"),
        (lambda: as_coco(boxed=corners), "left, top, right and bottom.* box_layout=xyxy"),
        (lambda: as_coco(boxed=centred), "a centre, a width and a height.* box_layout=cxcywh"),
        (lambda: as_coco(columns=2), "8 numbers as keypoints, and 4 joints need 12"),
        (lambda: as_deeplabcut(names=["a", "A", "b", "c"]), "spelling=exact"),
        (lambda: as_deeplabcut(names=["Head", "head", "b", "c"]), "two joints have one name"),
        (shrunk, "Were the images shrunk.* coordinates=pixels"),
        (without_csv, r"CollectedData_me\.h5 has no CSV beside it"),
    ],
)
def test_a_way_that_cannot_be_known_is_refused_with_its_cause(write, message):
    frames()
    write()
    with pytest.raises(DataError, match=message):
        make_recipe().read(Path("data"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"box_layout": "xyxy"}, "ends before it begins.* box_layout=xywh"), ({"coordinates": "shares"}, "are over 1")],
)
def test_a_setting_that_the_file_contradicts_is_refused(settings, message):
    frames()
    as_coco()
    with pytest.raises(DataError, match=message):
        make_recipe(**settings).list_samples("data")


def test_a_joint_may_really_be_in_the_corner():
    frames()
    as_coco((0, 0, 2))
    assert make_recipe(markers="points").list_samples("data")[1].points[3].tolist() == [0, 0]
    content = json.loads(Path("data/labels.json").read_text())
    Path("data/labels.json").write_text(json.dumps(content | {"annotations": content["annotations"][:3]}))
    assert make_recipe().list_samples("data")[1].points[3].tolist() == [0, 0]


def test_former_values_read_as_the_first_release_did():
    frames()
    as_deeplabcut(0, scale=SIZE)
    points = make_recipe(**FORMER).list_samples("data")[1].points
    np.testing.assert_allclose(points, np.nan_to_num(truth(1)) / SIZE)


def two_mice(config):
    frames()
    header = [
        ["scorer", "", "", *["me"] * 10],
        ["individuals", "", "", *["m1"] * 4, *["m2"] * 4, "single", "single"],
        ["bodyparts", "", "", *["nose", "nose", "tail", "tail"] * 2, "corner", "corner"],
        ["coords", "", "", *"xy" * 5],
    ]
    rows = [
        ["labeled-data", "v", f"{n}.png", 10 + n, 20, 30, 40, *([""] * 4 if n == 0 else [90, 60 + n, 120, 80]), 5, 6]
        for n in range(COUNT)
    ]
    table = Path("data/labeled-data/v/CollectedData_me.csv")
    table.write_text("\n".join(",".join(map(str, row)) for row in header + rows))
    if config:
        Path("data/config.yaml").write_text(f"multianimalproject: true\nskeleton: [[tail, nose]]\n{config}\n")
    return table


@pytest.mark.parametrize(
    ("config", "settings"), [("identity: false", {}), ("identity: true", {}), ("", {}), ("", {"identity": False})]
)
def test_several_animals_are_a_figure_each(config, settings):
    table = two_mice(config)
    recipe = make_recipe(**settings)
    figures = recipe.list_samples("data")
    assert (recipe.facts["joints"], len(figures)) == (["nose", "tail"], 2 * COUNT - 1)
    expected = [[[10, 20], [30, 40]], [[11, 20], [30, 40]], [[90, 61], [120, 80]]]
    assert [sample.points.tolist() for sample in figures[:3]] == expected
    assert figures[0].box == pytest.approx((8.5, 18.5, 24, 24))
    assert "cropped around their labelled joints" in " ".join(recipe._findings)
    table.with_name("CollectedData_you.csv").write_text(table.read_text().replace("120", "121"))
    with pytest.raises(DataError, match="is labelled otherwise"):
        recipe.list_samples("data")


@pytest.mark.parametrize(("config", "settings"), [("identity: True", {"identity": True}), ("identity: false", FORMER)])
def test_animals_that_can_be_told_apart_have_their_own_joints(config, settings):
    two_mice(config)
    recipe = make_recipe(**settings)
    assert len(recipe.list_samples("data")) == COUNT
    assert recipe.facts["joints"] == ["m1_nose", "m1_tail", "m2_nose", "m2_tail", "single_corner"]


def two_categories(second):
    """Every second figure is a door, with these of the joints."""
    content = coco(10)
    content["categories"][0]["name"] = "gauge"
    content["categories"].append({"id": 4, "name": "Door", "keypoints": second})
    content["categories"].append({"id": 5, "name": "unused", "keypoints": ["hinge"]})
    for annotation in content["annotations"][1::2]:
        triples = np.reshape(annotation["keypoints"], (4, 3))[list(map(JOINTS.index, second))]
        annotation |= {"category_id": 4, "keypoints": triples.ravel().tolist()}
    Path("data/labels.json").write_text(json.dumps(content))


def test_categories_with_different_joints_are_refused_until_one_is_chosen():
    two_categories(["tail", "head"])
    with pytest.raises(DataError, match=r"gauge has 4, Door has 2.* category=gauge"):
        make_recipe().list_samples("data")
    with pytest.raises(SettingError, match=r"category=window is none of .* gauge, Door"):
        make_recipe(category="window").list_samples("data")
    for category in ("door", 4):
        recipe = make_recipe(category=category)
        assert (len(recipe.list_samples("data")), recipe.facts["joints"]) == (5, ["tail", "head"])


def test_categories_with_the_same_joints_are_joined():
    two_categories(JOINTS[::-1])
    figures = make_recipe().list_samples("data")
    assert {sample.name: sample.points.tolist() for sample in figures} == {
        f"images/{number}.png": figure(number)[1].tolist() for number in range(10)
    }


def test_results_hold_the_joints_of_their_category_in_its_order(run):
    two_categories(["tail", "head"])
    run(*train("keypoints", "category=all", "epochs=1"))
    run("predict", "run", "data/labels.json", "--out", "boxed.json")
    run("predict", "run", "data/images/1.png", "--out", "whole.json")
    results = {result["image_id"]: result for result in json.loads(Path("boxed.json").read_text())}
    assert {(result["category_id"], len(result["keypoints"])) for result in results.values()} == {(3, 12), (4, 6)}
    whole = np.reshape(json.loads(Path("whole.json").read_text())[0]["keypoints"], (-1, 3))
    np.testing.assert_allclose(results[7]["keypoints"], whole[[3, 0]].ravel(), atol=2e-3)


def test_a_figures_group_is_its_video():
    content = coco(4) | {"videos": [{"id": 1, "name": "Walk"}, {"id": 2, "name": "walk "}]}
    for image, video in zip(content["images"], [1, 1.0, 2, 3], strict=True):
        image["video_id"] = video
    Path("data/labels.json").write_text(json.dumps(content))
    assert [sample.group for sample in make_recipe().list_samples("data")] == ["Walk", "Walk", "Walk", "video 3"]


def test_joined_sets_may_each_keep_all_their_splits_in_one_folder_of_images():
    for index, (name, split) in enumerate([("a", "train"), ("a", "val"), ("b", "train"), ("b", "val")]):
        coco(3, f"data/{name}/{split}.json", first=3 * index)
    sets = make_recipe().read(Path("data"))
    assert {name: len(part) for name, part in sets.items()} == {"train": 6, "val": 6}


@pytest.mark.parametrize(
    ("second", "folders"),
    [
        ("val", ["train2017"] * 4 + ["val2017"] * 4),
        ("val", ["train2014"] * 2 + ["val2014"] * 6),
        ("valid", ["images"] * 8),
        ("test", ["images"] * 8),
    ],
    ids=["coco", "coco's minival", "mpii", "lsp"],
)
def test_the_folders_of_public_sets_are_no_groups(second, folders):
    for split, first in (("train", 0), (second, 4)):
        content = coco(4, f"data/{split}.json", first)
        for image, folder in zip(content["images"], folders[first:], strict=False):
            Path("data", folder).mkdir(exist_ok=True)
            Path("data/images", image["file_name"]).rename(Path("data", folder, image["file_name"]))
            image["file_name"] = f"{folder}/{image['file_name']}"
        Path(f"data/{split}.json").write_text(json.dumps(content))
    recipe = make_recipe()
    assert len(recipe.read(Path("data"))["test" if second == "test" else "val"]) == 4
    assert not recipe._findings


def test_the_figures_of_one_image_stay_together_and_are_one_group_for_intervals():
    content = coco(10)
    content["annotations"] += [annotation | {"bbox": [1, 1, 58, 42]} for annotation in content["annotations"]]
    Path("data/labels.json").write_text(json.dumps(content))
    val = make_recipe(val_share=0.3).read(Path("data"))["val"]
    groups = [val.sample_group(index) for index in range(len(val))]
    assert sorted(map(groups.count, set(groups))) == [2, 2, 2]


def test_a_small_hdf5_file_may_not_unpack_to_a_large_one():
    with h5py.File("labels.h5", "w") as file:
        for key, shape in {"imgname": (16,), "bndbox": (1, 4), "part": (17, 2)}.items():
            file.create_dataset(key, (200_000, *shape), np.uint8, compression="gzip")
    with pytest.raises(DataError, match=r"labels\.h5 has .* would unpack to at least 86 MB"):
        make_recipe().list_samples("labels.h5")
