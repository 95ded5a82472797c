"""Whether `segment` takes a new image for a sharper photo or for a wider mosaic, and when it refuses to guess."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support import paths
from support.scenes import PAINT, save, train
from support.videos import write_lossless

import treadle
from treadle._builtin_recipes.segment.recipe import Segment
from treadle._builtin_recipes.segment.settings import SegmentSettings
from treadle._builtin_recipes.segment.video import SegmentVideo
from treadle.errors import DataError, SettingError
from treadle.vision.video import frame_path

TRAINING = {
    "streets": {"size": (48, 36), "has_sky": True},
    "square streets": {"size": (48, 48), "has_sky": True},
    "street TIFFs": {"size": (48, 36), "has_sky": True, "suffix": "tif"},
    "from a camera": {"size": (48, 36), "maker": "Canon"},
    "4:3": {"size": (48, 36)},
    "tiles": {"size": (48, 48)},
    "oblong tiles": {"size": (48, 40)},
}


def with_maker(maker):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = maker
    return {"exif": exif} if maker else {}


def write_data(size, has_sky=False, maker="", suffix="png"):
    """Random specks of two classes, too thin to be shrunk, and maybe a third class at the top."""
    rng = np.random.default_rng(0)
    for number in range(8):
        classes = rng.integers(2, size=size[::-1], dtype=np.uint8)
        classes[: has_sky * (8 + number)] = 2
        save(f"data/images/{number}.{suffix}", PAINT[classes].astype(np.uint8), **with_maker(maker))
        save(f"data/masks/{number}.png", classes)


def recipe_of(kind, **settings):
    write_data(**TRAINING[kind])
    recipe = Segment(SegmentSettings(image_size=32, **settings), None, lambda text: None)
    recipe.learn_file_format(recipe.list_samples("data"), "data")
    return recipe


def width_seen(make_dataset, path):
    try:
        return make_dataset([path])[0][0].shape[1]
    except DataError as error:
        if "long_side=48" not in str(error):
            raise
        return "refused"


@pytest.mark.parametrize(
    ("kind", "size", "maker", "expected"),
    [
        ("streets", (400, 300), "", 48),
        ("streets", (64, 48), "", 48),
        ("streets", (16, 12), "", 48),
        ("streets", (192, 108), "", 48),
        ("streets", (400, 330), "Apple", 48),
        ("streets", (400, 330), "", "refused"),
        ("square streets", (400, 300), "", "refused"),
        ("square streets", (192, 192), "", 192),
        ("street TIFFs", (400, 300), "", 400),
        ("from a camera", (300, 200), "", 48),
        ("4:3", (96, 72), "", "refused"),
        ("4:3", (400, 330), "", 400),
        ("tiles", (192, 192), "", 192),
        ("tiles", (192, 144), "", 192),
        ("tiles", (400, 300), "DJI", 400),
        ("tiles", (400, 300), "Apple", "refused"),
        ("oblong tiles", (192, 160), "", 192),
    ],
)
def test_a_new_image_is_resized_as_the_run_and_its_file_suggest(kind, size, maker, expected):
    path = save("new.png", Image.new("RGB", size), **with_maker(maker))
    recipe = recipe_of(kind)
    assert width_seen(recipe.unlabelled, path) == expected
    if expected != "refused":
        steps = recipe.export_spec().preprocessing
        assert (steps["long_side"] or steps["scale"] * size[0]) == expected


@pytest.mark.parametrize(("kind", "expected"), [("streets", 48), ("4:3", "refused"), ("tiles", 192)])
def test_a_larger_video_is_resized_as_the_run_suggests(kind, expected):
    video = Path(write_lossless("clip.mp4", np.zeros((1, 108, 192, 3), np.uint8)))
    assert width_seen(SegmentVideo(recipe_of(kind)).dataset, frame_path(video, 0)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"scale": 0.5}, 200), ({"max_side": 100}, 100), ({"long_side": 64}, 64), ({"any_way_up": True}, "refused")],
)
def test_settings_overrule_what_the_masks_show(settings, expected):
    path = save("new.png", Image.new("RGB", (400, 300)))
    assert width_seen(recipe_of("streets", **settings).unlabelled, path) == expected


def test_a_run_of_format_1_keeps_its_scale_for_any_photo():
    path = save("new.png", Image.new("RGB", (400, 300)), **with_maker("Apple"))
    predictor = treadle.load(paths.STORED / "format-1/segment/run")
    assert predictor.about["preprocessing"]["long_side"] is None
    assert predictor.predict(path)[0][1].shape == (300, 400)


def test_load_refuses_a_resizing_that_it_cannot_follow():
    with pytest.raises(SettingError, match="is a reid run"):
        treadle.load(paths.STORED / "format-1/reid/run", scale=2)
    with pytest.raises(SettingError, match="both say how to resize"):
        treadle.load(paths.STORED / "format-1/segment/run", scale=2, long_side=64)


@pytest.mark.slow
def test_a_doubtful_image_is_refused_before_any_output_and_both_remedies_work(run, refused):
    write_data(**TRAINING["4:3"])
    run(*train("segment", "scale=none", "epochs=6", "lr=0.02"))
    for folder in ("images", "masks"):
        save(f"large/{folder}/0.png", Image.open(f"data/{folder}/0.png").resize((144, 108), Image.Resampling.NEAREST))
    for command in (["predict", "run", "large/images", "--out", "found"], ["evaluate", "run", "large"]):
        assert "0.png is 144 pixels long" in " ".join(refused(*command, "copies=ignore").split())
        assert not list(Path("found").glob("[!.]*"))
    ((_, small),) = treadle.load("run").predict("data/images/0.png")
    masks = {}
    for key, value in (("scale", 1), ("long_side", 48)):
        run("predict", "run", "large/images", "--out", key, f"{key}={value}")
        ((_, masks[key]),) = treadle.load("run", **{key: value}).predict("large/images")
        assert np.array_equal(masks[key], Image.open(f"{key}/masks/0.png"))
    assert np.array_equal(masks["long_side"][1::3, 1::3], small)
    assert not np.array_equal(masks["scale"][1::3, 1::3], small)
