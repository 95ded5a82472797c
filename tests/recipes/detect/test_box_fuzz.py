"""A damaged file of boxes is read, or refused. For a longer search, set `FUZZ_EXAMPLES`."""

import math
import os
import random
import re

import pytest
from support.box_labels import SIZE, YOLO_BOX, coco, images, listed, voc, voc_object, write, yolo

from treadle.errors import DataError, SettingError

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 25))
WORDS = ["", " ", "0", "-1", "0.5", "1e999", "1e30", "nan", "1,5", "9" * 400, "é", "²", '"', "..", "/", "\\", "\n", ","]
WORDS += ["null", "true", "[]", "{}", '"x"', "[[1]]", "a" * 300, "train", "val", "\\u0000", "\\ud800", "<a/>", "a.png"]
TRACK = '<track label="cat"><box frame="0" xtl="2" ytl="1" xbr="9" ybr="9"/><box frame="3" outside="1"/></track>'


def beside_yolo(name, text):
    yolo("data/images/a.png", "data/images/b.png")
    return write(f"data/{name}", text)


FILES = {
    "yolo": lambda: beside_yolo("labels/a.txt", f"0 {YOLO_BOX}\n1 0.1 0.1 0.3 0.2 0.2 0.4"),
    "yaml": lambda: beside_yolo("data.yaml", "path: .\ntrain: images\nval: [x]\nnames: {0: cat, 1: dog}"),
    "list": lambda: beside_yolo("train.txt", "images/a.png\nb 1"),
    "voc": lambda: voc("data/c.xml", voc_object(more="<difficult>0</difficult>"), name="a.png"),
    "cvat": lambda: write("data/a.xml", f"<annotations><meta><source>a</source></meta>{TRACK}</annotations>"),
    "coco": lambda: coco(
        "data/a.json", [{"file_name": "a.png", "video_id": 1}], [{"area": 9}], videos=[{"id": 1, "name": "x"}]
    ),
    "csv": lambda: write(
        "data/a.csv",
        "file,width,height,x1,y1,x2,y2,label,class_id,video,split\n"
        "a.png,200,100,2,1,9,9,cat,1,x,train\nb.png,200,100,2,1,9,9,dog,2,y,val",
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_gives_sound_boxes_or_an_error_for_the_user(name):
    images("data/images/a.png", "data/images/b.png", "data/images/frame_000000.png")
    path = FILES[name]()
    assert listed().scenes
    pieces = re.findall(r'"[^"]*"|[\w.]+|\W', path.read_text())
    words = [index for index, piece in enumerate(pieces) if re.search(r"\w", piece)]
    rng = random.Random(name)
    for _ in range(EXAMPLES):
        edits = {rng.choice(words): rng.choice(WORDS) for _ in range(rng.randint(1, 2))}
        write(path, "".join(edits.get(index, piece) for index, piece in enumerate(pieces)))
        try:
            found = listed()
        except (DataError, SettingError):
            continue
        assert len(set(found.class_ids)) == len(set(found.classes)) == len(found.classes)
        for box in (box for scene in found.scenes for box in scene.boxes):
            left, top, right, bottom = box.bounds
            assert box.label in found.classes
            assert 0 <= left < right <= SIZE[0]
            assert 0 <= top < bottom <= SIZE[1]
            assert box.area is None or math.isfinite(box.area)
