"""A damaged file of labels is read, or refused by name. Nothing else may happen."""

import copy
import json
import math
import os
import re
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.maps import land_cover
from support.scenes import LEGEND, coco, scenes
from support.subjects import hands, sightings, table, visits

from treadle import _recipes
from treadle.errors import DataError, SettingError

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 14))
WORDS = ["", " ", "0", "-1", "1e999", "1e30", "nan", "1,5", "9" * 30, "é", "²", "\ufeff", '"', "..", "/", "\\", "#"]
WORDS += ["a" * 300, "train", "test", "query", "2024-13-45", "10:61", "0.png", ",", ";", "\t", "\n", "\r", "1-0"]
FLAT = "data/{identity}.png"
OF_THE_WHOLE_SET = "too few|Every subject|No subject|The subject|no observations"
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2.5, 1e300, 10**30, math.nan, math.inf, "\0", "\ud800", "\udce9", *WORDS]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["id", "name"]), inner, max_size=2),
    max_leaves=4,
)


def written(path, text):
    Path(path).write_text(text, "utf-8")
    return Path(path)


def class_table():
    rows = [f"{p.relative_to('data')},{p.parent.name},train,{n}" for n, p in enumerate(sightings(range(2), 3))]
    return written("data/labels.csv", "\n".join(["path,label,split,patient", *rows]))


def label_lists():
    rows = [f"{p.name},{['a;b', 'a', 'b'][n % 3]}" for n, p in enumerate(sightings(range(12), 1, FLAT))]
    return written("data/labels.csv", "\n".join(["path,labels", *rows]))


def label_columns():
    rows = [f"{p.name},{n % 2},{1 - n % 2},{int(n < 2)}" for n, p in enumerate(sightings(range(6), 1, FLAT))]
    return written("data/labels.csv", "\n".join(["path,a,b,is_valid", *rows]))


def side_table():
    scenes(4)
    rows = [f"{n}.png,{'train' if n else 'val'},{n // 3 + n}" for n in range(4)]
    return written("data/about.csv", "\n".join(["image,split,patient", *rows]))


def drawn(name, content):
    scenes(3)
    shutil.rmtree("data/masks")
    return written(f"data/{name}", json.dumps(content))


def coco_polygons():
    images = [{"id": n, "file_name": f"{n}.png", "width": 48, "height": 40} for n in range(3)]
    masks = [[[2, 2, 30, 4, 9, 30]], {"size": [40, 48], "counts": [900, 120, 900]}, [[5, 5, 20, 5, 9, 20]]]
    annotations = [{"image_id": n, "category_id": 1, "segmentation": mask} for n, mask in enumerate(masks)]
    return drawn("labels.json", {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]})


def label_studio_polygons():
    value = {"points": [[5, 5], [60, 9], [20, 70]], "polygonlabels": ["a"]}
    result = {"id": "x", "original_width": 48, "original_height": 40, "value": value}
    return drawn("a.json", [{"data": {"image": f"{n}.png"}, "annotations": [{"result": [result]}]} for n in range(3)])


def map_polygons():
    land_cover()
    return Path("data/samples.geojson")


def pair_table():
    scenes(3)
    rows = [f"images/{n}.png,masks/{n}.png,{n}" for n in range(3)]
    return written("data/a.csv", "\n".join(["image,mask,group", *rows]))


def pair_list():
    scenes(3)
    return written("data/train.txt", "images/0.png masks/0.png\n1\n2.png\n")


def legend_table():
    scenes(2, encode=lambda classes: LEGEND[classes])
    return written("data/class_dict.csv", "name,r,g,b\nsky,60,16,152\ndisc,132,41,246\nbox,110,193,228\n")


def legend_list():
    scenes(2)
    return written("data/classes.txt", "0 sky\n1 disc\n2 box\n")


def legend_json():
    scenes(2)
    return written("data/classes.json", json.dumps({"classes": [{"name": "abc"[n], "id": n} for n in range(3)]}))


def coco_json():
    coco(3)
    return Path("data/labels.json")


def mpii_json():
    person = {"center": [30, 22], "scale": 0.2, "joints": [[9, 9], [30, 20]], "joints_vis": [1, 1]}
    return written(coco_json(), json.dumps([{"image": f"{n}.png", **person} for n in range(3)]))


def deeplabcut_table():
    coco_json().unlink()
    rows = ["scorer,a,a,a,a", "bodyparts,nose,nose,paw,paw", "coords,x,y,x,y"]
    return written("data/CollectedData.csv", "\n".join([*rows, *(f"images/{n}.png,5,6.5,20,30" for n in range(3))]))


def identity_table():
    rows = [f"{p.relative_to('data')},{p.parent.name},{p.stem},train" for p in sightings(range(4), 2)]
    return written("data/a.csv", "\n".join(["path,identity,camera,split", *rows]))


def identity_list():
    rows = [f"{p.relative_to('data')} {p.parent.name}" for p in sightings(range(4), 2)]
    return written("data/list_train.txt", "\n".join(rows))


def joint_table():
    hands(3)
    rows = [f"{p.relative_to('data')},80,60,500,{n}" for n, p in enumerate(sorted(Path("data").rglob("*.png")))]
    return written(next(Path("data").glob("*.csv")), "\n".join(["file,a_u,a_v,a_d,subject", *rows]))


def intrinsics():
    joint_table()
    return next(Path("data").glob("intrinsics.*"))


def icvl_list():
    hands(3)
    next(Path("data").glob("*.csv")).unlink()
    Path("data/depth").rename("frames")
    Path("frames").rename("data/Depth")
    return written("data/labels.txt", "".join(f"{n}.png{' 80 60 500' * 16}\n" for n in range(3)))


def wide_table():
    return table(
        [[subject, f"2024-01-{day % 28 + 1:02}", *rest] for subject, day, *rest in visits(8)], "id,date,a,b,sex,label"
    )


def long_table():
    rows = [[subject, f"{day}:30", "pulse", pulse, label] for subject, day, pulse, _, _, label in visits(8)]
    return table(rows, "id,time,variable,value,label")


def table_of_codes():
    rows = [[subject, day, 220045, pulse] for subject, day, pulse, *_ in visits(8)]
    table(rows, "stay_id,hour,itemid,value", "data/events.csv")
    table([[stay, 20 + stay, stay % 2] for stay in range(8)], "stay_id,subject_id,died", "data/stays.csv")
    table([[20 + stay, 50 + stay] for stay in range(8)], "subject_id,age", "data/patients.csv")
    return table([[220045, "Heart Rate"], [220179, "Pressure"]], "itemid,label", "data/d_items.csv")


def joined_table():
    return table_of_codes().with_name("stays.csv")


POLYGONS = [coco_polygons, label_studio_polygons, map_polygons]
RECIPES = {
    "classify": [class_table, label_lists, label_columns],
    "segment": [pair_table, pair_list, legend_table, legend_list, legend_json, side_table, *POLYGONS],
    "keypoints": [coco_json, mpii_json, deeplabcut_table],
    "reid": [identity_table, identity_list],
    "handpose": [joint_table, intrinsics, icvl_list],
    "timeseries": [wide_table, long_table, table_of_codes, joined_table],
}


@st.composite
def damaged_text(draw, text):
    lines = text.splitlines()
    for _ in range(draw(st.integers(1, 2))):
        number = draw(st.integers(0, len(lines) - 1))
        mark = "," if "," in text else " "
        cells = lines[number].split(mark)
        word = draw(st.sampled_from(WORDS))
        position = draw(st.integers(0, len(cells) - 1))
        cells[position : position + 1] = draw(
            st.sampled_from([[word], [], [cells[position] + word], [word, cells[position]]])
        )
        lines[number : number + 1] = draw(st.sampled_from([[mark.join(cells)], [lines[number], mark.join(cells)]]))
    return draw(st.sampled_from(["\n".join(lines)] * 5 + [text[: draw(st.integers(0, len(text)))]]))


def paths_in(value):
    inner = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    return [(key, *rest) for key, item in inner for rest in [(), *paths_in(item)]]


@st.composite
def damaged_json(draw, content):
    content = copy.deepcopy(content)
    *above, key = draw(st.sampled_from(paths_in(content)))
    if draw(st.integers(0, 5)):
        reduce(getitem, above, content)[key] = draw(VALUES)
    else:
        del reduce(getitem, above, content)[key]
    return json.dumps(content)


def read(recipe):
    instance = _recipes.recipe_class(recipe)(_recipes.settings_of(recipe)(), None, lambda text: None)
    for dataset in instance.read(Path("data")).values():
        dataset[0]


@pytest.mark.parametrize(("recipe", "make"), [(recipe, make) for recipe, makers in RECIPES.items() for make in makers])
def test_damaged_labels_are_read_or_refused_by_name(recipe, make):
    path = make()
    sound = path.read_text("utf-8")
    read(recipe)

    @settings(max_examples=EXAMPLES)
    @given(damaged_json(json.loads(sound)) if path.suffix.endswith("json") else damaged_text(sound))
    def holds(text):
        written(path, text)
        try:
            read(recipe)
        except DataError as error:
            assert re.search(f"data|cannot be read|{OF_THE_WHOLE_SET}", str(error))
        except SettingError as error:
            assert "=" in str(error)

    holds()
