"""Whether `detect` takes a new image for a sharper photo or for a wider survey, and when it refuses to guess."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.scenes import save, train
from support.shapes import coco_shapes, shapes
from support.videos import write_lossless

import treadle
from treadle._builtin_recipes.detect.scene import LabelledBox, Scene
from treadle._builtin_recipes.detect.settings import DetectSettings
from treadle._builtin_recipes.detect.sizing import learn_sizes
from treadle.errors import DataError
from treadle.vision.framing import check_framing, scale_for
from treadle.vision.video import frame_path

SETTINGS = DetectSettings()
MANY_SIZES = [(200 + 10 * step, 320 - 20 * step) for step in range(8)] + [(160, 120), (140, 100)]
TRAINING = {
    "squares": ("{}.png", [(320, 320)] * 4),
    "ragged tiles": ("{}.png", [(320, 320), (320, 320), (320, 90), (200, 320), (200, 90)]),
    "named tiles": ("field_0_{}.png", [(320, 320)] * 4),
    "roboflow": ("tile_{}_jpg.rf.0123abcd.jpg", [(320, 320)] * 4),
    "mosaic": ("{}.png", [(320, 250)]),
    "one camera": ("{}.jpg", [(320, 240)] * 4),
    "photos": ("{}.jpg", MANY_SIZES),
    "cut by hand": ("{}.png", MANY_SIZES),
    "georeferenced": ("{}.png", [(320, 320)] * 4),
}


def image(name, size, maker=None):
    exif = Image.Exif()
    if maker:
        exif[ExifTags.Base.Make] = maker
    return save(name, Image.new("L", size), **({"exif": exif} if maker else {}))


def place(path):
    path.with_suffix(".wld").write_text("1\n0\n0\n-1\n500\n500\n")


def facts_of(kind):
    """The objects are 24 pixels across in an image of 320, so the run keeps such an image's size."""
    pattern, sizes = TRAINING[kind]
    paths = [image(pattern.format(number), size) for number, size in enumerate(sizes)]
    scenes = []
    for path, size in zip(paths, sizes, strict=True):
        side = 24 * max(size) / 320 if kind == "photos" else 24
        scenes.append(Scene(path.name, path, (LabelledBox("a", (0, 0, side, side)),)))
        if kind == "georeferenced":
            place(path)
    facts = learn_sizes(scenes, dict(zip(paths, sizes, strict=True)), SETTINGS)
    check_framing(scenes, facts, SETTINGS)
    return facts


def reading(path, size, facts):
    try:
        check_framing([Scene("new", path)], facts, SETTINGS)
    except DataError:
        return "refused"
    return {size[0]: "same scale", 320 * size[0] // max(size): "photo"}[
        round(scale_for(size, facts, SETTINGS) * size[0])
    ]


@pytest.mark.parametrize(
    ("kind", "name", "size", "maker", "expected"),
    [
        ("squares", "new.png", (1500, 1300), None, "refused"),
        ("squares", "new.jpg", (640, 640), None, "refused"),
        ("squares", "new.jpg", (1600, 1200), None, "refused"),
        ("squares", "new.jpg", (1600, 1200), "DJI", "refused"),
        ("squares", "new.jpg", (3200, 640), "Canon", "refused"),  # a panorama
        ("squares", "new.png", (100, 100), None, "refused"),
        ("squares", "new.jpg", (1600, 1200), "Apple", "photo"),
        ("squares", "new.png", (1920, 1080), None, "photo"),
        ("squares", "new.png", (400, 400), None, "photo"),
        ("ragged tiles", "new.png", (640, 640), None, "refused"),
        ("roboflow", "new.jpg", (1600, 1200), "Apple", "photo"),
        ("named tiles", "new.png", (1500, 1300), None, "same scale"),
        ("named tiles", "new.jpg", (1600, 1200), "DJI", "same scale"),
        ("named tiles", "new.png", (100, 90), None, "same scale"),
        ("named tiles", "new.jpg", (1600, 1200), "Apple", "refused"),
        ("mosaic", "new.png", (1500, 1300), None, "same scale"),
        ("mosaic", "new.png", (100, 100), None, "same scale"),
        ("mosaic", "new.png", (160, 125), None, "refused"),  # it may be a smaller copy
        ("georeferenced", "new.png", (1500, 1300), None, "same scale"),
        ("cut by hand", "new.png", (1500, 1300), None, "same scale"),
        ("one camera", "new.jpg", (1200, 1600), None, "photo"),
        ("one camera", "new.jpg", (1600, 1200), "DJI", "photo"),
        ("one camera", "new.tif", (1600, 1200), None, "refused"),
        ("one camera", "new.png", (1500, 1300), None, "refused"),
        ("photos", "new.jpg", (1440, 960), None, "photo"),
        ("photos", "new.jpg", (1600, 1350), "samsung", "photo"),
        ("photos", "new.jpg", (640, 550), None, "photo"),
        ("photos", "new.jpg", (80, 70), None, "photo"),
        ("photos", "new.png", (1500, 1300), None, "refused"),
    ],
)
def test_a_new_image_is_read_as_the_run_and_its_file_suggest(kind, name, size, maker, expected):
    assert reading(image(name, size, maker), size, facts_of(kind)) == expected


def test_a_georeferenced_image_is_no_photo():
    path = image("new.jpg", (1600, 1200), "Apple")
    place(path)
    assert reading(path, (1600, 1200), facts_of("photos")) == "refused"


def test_a_video_s_frames_are_photos():
    video = Path(write_lossless("clip.mp4", np.zeros((1, 640, 640, 3), np.uint8)))
    assert reading(frame_path(video, 0), (640, 640), facts_of("squares")) == "photo"


def test_photos_that_keep_their_scale_for_tiny_objects_refuse_a_smaller_video():
    paths = [image(f"{number}.jpg", (2000, 1500)) for number in range(2)]
    scenes = [Scene(path.name, path, (LabelledBox("a", (0, 0, 24, 24)),)) for path in paths]
    facts = learn_sizes(scenes, dict.fromkeys(paths, (2000, 1500)), SETTINGS)
    video = Path(write_lossless("clip.mp4", np.zeros((1, 360, 640, 3), np.uint8)))
    assert reading(frame_path(video, 0), (640, 360), facts) == "refused"


@pytest.mark.slow
def test_each_command_refuses_a_mosaic_before_any_output_and_takes_both_remedies(run, refused):
    coco_shapes(6, size=(64, 64), share=1)
    run(*train("detect", "scale=none", "object_size=15"))
    coco_shapes(1, "mosaics", first=50, size=(256, 192))
    save("mosaics/images/0.png", shapes(0, (64, 64))[0])
    for command in (["predict", "run", "mosaics/images", "--out", "found"], ["evaluate", "run", "mosaics"]):
        message = " ".join(refused(*command).split())
        assert "50.png is 256 pixels long, and the training images were 64." in message
        assert "give scale=1." in message
        assert "give long_side=64." in message
        assert not list(Path("found").glob("[!.]*"))
    for remedy in ("scale=1", "long_side=64"):
        assert "2 image(s)" in run("predict", "run", "mosaics/images", "--out", "found", remedy)
    with pytest.raises(DataError, match=r"give either to treadle\.load"):
        treadle.load("run").predict("mosaics/images")
    for remedy in ({"scale": 1}, {"long_side": 64}):
        assert len(treadle.load("run", **remedy).predict("mosaics/images")) == 2
    Path("data").rename("train")
    Path("mosaics").rename("val")
    Path("data").mkdir()
    for split in ("train", "val"):
        Path(split).rename(f"data/{split}")
    assert "256 pixels long" in refused(*train("detect", "scale=none", "object_size=15", out="other"))
