"""Polygons as the labels of `segment`, and its outputs on a map."""

import base64
import csv
import json
import math
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import shapely
import tifffile
import torch
from support import processes
from support.maps import GRID, land_cover, noise, samples_of_ground, write_layer, write_raster
from support.paths import SHARED_DATA
from support.photos import command_in_child
from support.scenes import needs_shared, save, train

import treadle
from treadle._builtin_recipes.segment.recipe import Segment
from treadle._builtin_recipes.segment.settings import SegmentSettings
from treadle.errors import DataError
from treadle.recipes import Pictures
from treadle.vision.annotations import read_annotations
from treadle.vision.maps import PixelAreas, check_same_place, read_place

UNLABELLED = 255


def new_recipe(facts=None, **settings):
    said = []
    recipe = Segment(SegmentSettings(**{"image_size": 32, "scale": 1} | settings), facts, said.append)
    return recipe, said


def burnt(data="data", **settings):
    """The recipe, each image's classes before any split, and what the recipe said."""
    recipe, said = new_recipe(**settings)
    pairs = recipe.list_samples(str(data))
    recipe.learn_file_format(pairs, str(data))
    return recipe, {pair.name: recipe._files().classes(pair) for pair in pairs}, "\n".join(said)


def labels_of(dataset):
    return [dataset[index][1].numpy() for index in range(len(dataset))]


def counts(classes):
    return np.bincount(classes[classes != UNLABELLED]).tolist()


def shifted(columns):
    return rasterio.Affine(10, 0, GRID.c + 10 * columns, 0, -10, GRID.f)


def remove_extra(monkeypatch):
    for package in ("rasterio", "shapely", "pyogrio", "pyproj"):
        monkeypatch.setitem(sys.modules, package, None)


@needs_shared
@pytest.mark.parametrize("has_mask", [True, False])
def test_landsat_and_spacenet_burn_to_their_shipped_masks(has_mask):
    masks = {"landsat": "training_data.gtif", "spacenet": "sample_fp_mask_from_geojson.tif"}
    for name, mask in masks.items():
        shutil.copytree(SHARED_DATA / "formats" / name, name, ignore=None if has_mask else shutil.ignore_patterns(mask))
    shipped = {name: tifffile.imread(SHARED_DATA / "formats" / name / mask) for name, mask in masks.items()}
    recipe, images, said = burnt("landsat")
    classes = images.pop("LE70220491999322EDC01_stack.gtif")
    assert counts(classes) == [383, 16, 145, 106, 68]
    assert np.array_equal(classes + np.uint8(1), shipped["landsat"]) and not images
    assert recipe.facts["classes"] == ["forest", "water", "herbaceous", "barren", "urban"]
    assert "id and class disagree for 2" in said and "The rest is unlabelled" in said
    recipe, images, said = burnt("spacenet")
    assert counts(images["sample_geotiff.tif"]) == [900 * 900 - 33_818, 33_818]
    assert np.array_equal(images["sample_geotiff.tif"], shipped["spacenet"] > 0)
    assert recipe.facts["classes"] == ["background", "building"] and "The rest is background" in said


def test_settings_choose_what_is_outside_and_which_classes_count():
    land_cover()
    for settings, names, expected in [
        ({}, ["forest", "water", "field"], [36] * 3),
        ({"outside": "background"}, ["background", "forest", "water", "field"], [46 * 64 - 108, 36, 36, 36]),
        ({"class_field": "none"}, ["background", "object"], [46 * 64 - 108, 108]),
        ({"classes": {"10": "land", "20": "sea", "30": "land"}}, ["land", "sea"], [72, 36]),
        ({"classes": ["Water"], "outside": "background"}, ["background", "water"], [46 * 64 - 36, 36]),
        ({"ignore": ["20"]}, ["forest", "field"], [36, 36]),
    ]:
        recipe, images, _ = burnt(**settings)
        assert (recipe.facts["classes"], counts(images["scene.tif"])) == (names, expected)


def test_images_with_small_sparse_samples_are_enlarged():
    land_cover()
    assert burnt(scale=None)[0].facts["scale"] == 4
    assert burnt(scale=None, outside="background")[0].facts["scale"] == 1


def test_tiny_samples_of_many_bands_train_a_model_that_sees_no_surroundings():
    land_cover()
    with rasterio.open("data/scene.tif") as scene:
        pixels = scene.read()
        profile = scene.profile | {"count": 2 * scene.count, "photometric": "minisblack"}
    with rasterio.open("data/scene.tif", "w", **profile) as scene:
        scene.write(np.concatenate([pixels, pixels[::-1]]))
    assert "per_pixel" not in burnt(per_pixel=False)[0].facts
    recipe = burnt(scale=None)[0]
    assert recipe.facts["scale"] == 1
    images = torch.zeros(2, 32, 32, recipe.facts["bands"], dtype=torch.uint8)
    images[1, 5, 7] = 255
    logits = recipe.model()(images)
    assert (logits[0] != logits[1]).any(0).nonzero().tolist() == [[5, 7]]


def test_classes_keep_their_numbers_with_one_polygon_each():
    write_raster("data/scene.tif", noise())
    write_layer("data/a.geojson", [shapely.box(2, 2, 5, 5), shapely.box(9, 9, 11, 11)], label="ab", value=[20, 10])
    recipe, images, _ = burnt()
    assert (recipe.facts["classes"], counts(images["scene.tif"])) == (["b", "a"], [4, 9])


def test_a_layer_for_each_class_and_the_smaller_polygon_in_front():
    write_raster("data/scene.tif", noise())
    write_layer("data/ground.gpkg", [shapely.box(4, 4, 6, 6)], layer="lake")
    write_layer("data/ground.gpkg", [shapely.box(0, 0, 10, 10)], layer="wood")
    recipe, images, _ = burnt()
    assert (recipe.facts["classes"], counts(images["scene.tif"])) == (["lake", "wood"], [4, 96])


@pytest.mark.parametrize("seed", range(3))
def test_sparse_polygons_are_split_whole_and_every_crop_holds_a_label(seed):
    write_raster("data/scene.tif", noise(size=(400, 300)))
    squares, names = samples_of_ground()
    squares = [shapely.transform(square, lambda points: points + 5 * points.min(0)) for square in squares]
    touching = [shapely.transform(square, lambda points: points + np.array([3, 0])) for square in squares]
    write_layer("data/samples.shp", squares * 2 + touching, label=names * 3)
    recipe, _ = new_recipe(seed=seed, test_share=0.25)
    datasets = recipe.read(Path("data"))
    masks = {split: recipe._files().classes(dataset.samples[0]) for split, dataset in datasets.items()}
    assert {split: counts(mask) for split, mask in masks.items()} == {
        "train": [36] * 3,
        "val": [18] * 3,
        "test": [18] * 3,
    }
    for square in squares:
        left, top, *_ = map(int, square.bounds)
        assert sorted((mask[top : top + 3, left : left + 6] != UNLABELLED).sum() for mask in masks.values()) == [
            0,
            0,
            18,
        ]
    treadle.seed(0)
    assert all(counts(crop) for _ in range(10) for crop in labels_of(datasets["train"]))


def test_the_folds_of_one_scene_hold_out_each_polygon_once():
    land_cover()
    (everything,) = burnt()[1].values()
    times_held_out = np.zeros(everything.shape, int)
    for fold in (1, 2, 3, 4):
        recipe, _ = new_recipe(folds=4, fold=fold)
        masks = {split: recipe._files().classes(part.samples[0]) for split, part in recipe.read(Path("data")).items()}
        assert [counts(masks[split]) for split in ("train", "val", "test")] == [[18] * 3, [9] * 3, [9] * 3]
        assert np.array_equal(sum(mask != UNLABELLED for mask in masks.values()), everything != UNLABELLED)
        times_held_out += masks["test"] != UNLABELLED
    assert np.array_equal(times_held_out, everything != UNLABELLED)

    squares, names = samples_of_ground()
    write_layer("data/samples.geojson", [shapely.box(10, 12, 12, 14), *squares], label=["forest", *names])
    stored, _ = new_recipe(json.loads(json.dumps(recipe.facts)), folds=4, fold=4)
    assert np.array_equal(labels_of(stored.read_to_score(Path("data"), None).dataset)[0], masks["test"])

    for settings, message in [({"folds": 13}, "has 12 on"), ({"folds": 2, "outside": "background"}, "into tiles")]:
        land_cover()
        with pytest.raises(DataError, match=message):
            new_recipe(**settings)[0].read(Path("data"))
    write_layer("data/samples.geojson", squares, label=names, split=["train", "train", "val", "test"] * 3)
    with pytest.raises(DataError, match="test polygons of its own"):
        new_recipe(folds=2)[0].read(Path("data"))


@pytest.mark.slow
def test_a_cross_validation_of_one_scene_scores_every_labelled_pixel_once(run):
    land_cover()
    run(*train("segment", "folds=2", "epochs=1", "batch_size=4"))
    with Path("run/cross-validation.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["fold"], row["truth_forest"], row["truth_water"]) for row in rows] == [
        (fold, "18", "18") for fold in "12"
    ]
    correct = sum(int(cell) for row in rows for heading, cell in row.items() if heading.startswith("correct_"))
    assert json.loads(run("evaluate", "run", "--json"))["accuracy"] == pytest.approx(correct / 108)
    assert "hectares" in run("predict", "run", "data/scene.tif")


def test_of_a_large_scene_only_windows_with_labels_are_scored_and_each_label_once():
    write_raster("data/scene.tif", noise(size=(1700, 60)))
    squares = [shapely.box(x, 5, x + 8, 10) for x in (20, 40, 764, 900)]
    write_layer("data/a.geojson", squares, label="abab", split=["train", "train", "val", "val"])
    windows = labels_of(new_recipe()[0].read(Path("data"))["val"])
    assert [(window.shape[1], counts(window)) for window in windows] == [(896, [20]), (1024, [20, 40])]


def test_a_strip_of_a_lone_image_has_objects_and_none_is_in_two_splits():
    write_raster("data/scene.tif", noise())
    houses = [shapely.box(2, 2, 8, 8), shapely.box(10, 20, 56, 24), shapely.box(44, 2, 50, 8)]
    write_layer("data/houses.geojson", houses)
    recipe, _ = new_recipe()
    datasets = recipe.read(Path("data"))
    trained, scored = (recipe._files().classes(datasets[split].samples[0]) for split in ("train", "val"))
    assert (trained.shape[1] + scored.shape[1], counts(scored)[1]) == (64, 36)
    assert (scored[20:24, : 56 - trained.shape[1]] == UNLABELLED).all()


def test_held_out_tiles_lose_the_ground_and_the_sparse_polygons_of_training():
    write_raster("data/train/a.tif", noise(1))
    write_raster("data/val/b.tif", noise(2), shifted(54))
    boxes = [(2, 2, 5, 5), (9, 9, 12, 12), (50, 2, 70, 5), (58, 9, 61, 12), (80, 2, 83, 5), (90, 9, 94, 13)]
    write_layer("data/samples.geojson", shapely.box(*np.transpose(boxes)), label="ababab")
    assert counts(labels_of(new_recipe()[0].read(Path("data"))["val"])[0]) == [9, 16]
    (scored,) = labels_of(new_recipe(outside="background")[0].read(Path("data"))["val"])
    assert np.array_equal(scored == UNLABELLED, np.broadcast_to(np.arange(64) < 10, (48, 64)))


def test_a_tile_with_an_empty_file_is_background_and_one_without_a_file_is_left_out():
    for number in range(4):
        write_raster(f"data/images/tile_{number}.tif", noise(number), shifted(64 * number))
    write_layer("data/labels/roofs_0.geojson", [shapely.box(60, 2, 66, 4)])
    write_layer("data/labels/roofs_2.geojson", [])
    write_layer("data/labels/roofs_3.geojson", [shapely.box(200, 2, 202, 4)])
    _, images, _ = burnt()
    assert {name[-5]: classes.sum() for name, classes in images.items()} == {"0": 8, "2": 0, "3": 4}


def test_after_an_edit_no_training_polygon_is_scored_and_new_ones_are_for_testing():
    land_cover()
    recipe, _ = new_recipe()
    (before,) = labels_of(recipe.read(Path("data"))["val"])
    squares, names = samples_of_ground()
    grown = [square.buffer(1, join_style="mitre") for square in squares]
    write_layer("data/samples.geojson", [shapely.box(10, 12, 12, 14), *grown[::-1]], label=["forest", *names[::-1]])
    stored, _ = new_recipe(json.loads(json.dumps(recipe.facts)))
    (after,) = labels_of(stored.read_to_score(Path("data"), "val").dataset)
    assert counts(after) == [25] * 3 and np.array_equal(after[before != UNLABELLED], before[before != UNLABELLED])
    assert counts(labels_of(stored.read_to_score(Path("data"), None).dataset)[0]) == [4]


def test_masks_and_polygons_of_one_scene_never_score_what_the_other_trained_on():
    land_cover()
    write_raster("data/scene_mask.tif", np.repeat(np.uint8([10, 20, 30]), 16)[:, None].repeat(64, 1))
    on_masks, _ = new_recipe(val_share=0.25)
    on_masks.read(Path("data"))
    stored, _ = new_recipe(on_masks.facts, val_share=0.25, polygons="*.geojson")
    (strip,) = labels_of(stored.read_to_score(Path("data"), None).dataset)
    assert (strip.shape[1], counts(strip)) == (16, [9, 9, 9])
    on_polygons, _ = new_recipe(polygons="*.geojson")
    on_polygons.read(Path("data"))
    with pytest.raises(DataError, match="trained on polygons"):
        new_recipe(on_polygons.facts)[0].read_to_score(Path("data"), None)


def test_polygons_that_cannot_be_trained_on_are_refused():
    def message():
        with pytest.raises(DataError) as error:
            new_recipe()[0].read(Path("data"))
        return str(error.value)

    write_raster("data/a.tif", noise())
    write_layer("data/a.geojson", [shapely.box(900, 2, 905, 4)])
    assert "x from 500000 to 500640" in message() and "x from 509000 to 509050" in message()
    write_layer("data/a.geojson", [shapely.Point(3, 3)])
    assert "holds no polygons" in message()
    write_layer("data/a.geojson", [shapely.box(2, 2, 5, 5), shapely.box(9, 9, 12, 12)], label="ab")
    assert "too few separate polygons" in message()
    write_raster("data/b.tif", noise(1))
    assert "show the same ground" in message()
    Path("data/b.tif").unlink()
    write_raster("data/a.tif", np.pad(np.ones((3, 3), np.uint8), ((2, 43), (2, 59))))
    assert "is a mask of the polygons" in message()


def write_coco(path, names, *more):
    square = {"category_id": 18, "segmentation": [[2, 2, 12, 2, 12, 12, 2, 12]]}
    content = {
        "images": [{"id": index, "file_name": name, "width": 64, "height": 48} for index, name in enumerate(names)],
        "categories": [{"id": 18, "name": "dog"}, {"id": 3, "name": "unused"}],
        "annotations": [{"image_id": 0} | square | annotation for annotation in ({}, *more)],
    }
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(content))


def test_coco_needs_no_extra_and_leaves_background_but_not_under_crowds_and_boxes(monkeypatch):
    remove_extra(monkeypatch)
    for seed, name in enumerate(["train2017/a.png", "train2017/b.png", "val2017/a.png"]):
        save(f"data/{name}", noise(seed))
    crowd = {"iscrowd": 1, "segmentation": {"size": [48, 64], "counts": [0, 48 * 4, 48 * 60]}}
    write_coco("data/annotations/train.json", ["a.png", "b.png"], crowd, {"segmentation": [], "bbox": [30, 0, 2, 3]})
    write_coco("data/annotations/val.json", ["a.png"])
    recipe, images, _ = burnt()
    assert {name: counts(classes) for name, classes in images.items()} == {
        "train2017/a.png": [48 * 60 - 80 - 6, 100],
        "train2017/b.png": [48 * 64],
        "val2017/a.png": [48 * 64 - 100, 100],
    }
    assert (recipe.facts["classes"], recipe.facts["legend"]["spans"][1]) == (["background", "dog"], (18, 18, 1))
    assert list(burnt("data/annotations/val.json")[1]) == ["val2017/a.png"]
    save("data/val2017/a.png", noise(size=(48, 64)))
    with pytest.raises(DataError, match=r"is for an image of 64 x 48.*EXIF"):
        burnt()


def test_labelme_with_lists_holes_and_embedded_images():
    for number in range(3):
        image = save(f"data/{number}.png", noise(number))
        shapes = [
            {"label": label, "shape_type": "rectangle", "points": [[0, 0], [side, side]]}
            for label, side in (("Crack", 10), ("_background_", 4), ("__ignore__", 2))
        ]
        content = {"imagePath": image.name, "imageData": base64.b64encode(image.read_bytes()).decode()}
        image.with_suffix(".json").write_text(json.dumps(content | {"shapes": shapes}))
    Path("data/2.png").unlink()
    Path("data/train.txt").write_text("0\n1\n")
    Path("data/val.txt").write_text("2\n")
    recipe, _ = new_recipe()
    image, classes = recipe.read(Path("data"))["val"][0]
    assert np.array_equal(image, noise(2)) and counts(classes.numpy()) == [64 * 48 - 88, 84]


def test_masks_come_before_polygons_unless_those_are_asked_for():
    save("data/images/a.png", noise())
    save("data/masks/a.png", np.eye(48, 64, dtype=np.uint8))
    write_coco("data/labels.json", ["images/a.png"])
    assert burnt()[1]["images/a.png"].sum() == 48
    assert burnt(polygons="*.json")[1]["images/a.png"].sum() == 100


@pytest.mark.parametrize("has_extra", [True, False])
def test_a_mask_elsewhere_on_the_map_is_refused(monkeypatch, has_extra):
    mask = np.eye(48, 64, dtype=np.uint8)
    for number in range(3):
        write_raster(f"data/images/{number}.tif", noise(number))
        write_raster(f"data/masks/{number}.tif", mask, shifted(3 * (number == 2)))
    image = Path("data/images/0.tif")
    with pytest.raises(DataError, match="elsewhere on the map"):
        check_same_place(image, write_raster("other_zone.tif", mask, crs="EPSG:32616"))
    check_same_place(image, write_raster("centres.tif", mask, shifted(0.5)))
    check_same_place(image, save("unplaced.png", mask))
    if not has_extra:
        remove_extra(monkeypatch)
    with pytest.raises(DataError, match=r"2\.tif.* on the map than its image.*\n.*1 problem"):
        new_recipe()[0].read(Path("data"))
    assert len(new_recipe(check_place=False)[0].read(Path("data"))["val"]) == 1


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", (0.05, 0, 10, 0, -0.05, 62)),
        ("EPSG:4807", (0.01, 0, 1, 0, -0.01, 54)),
        ("EPSG:3857", (900, 0, 1e6, 0, -900, 8.5e6)),
        ("EPSG:3857", (30, 0, 1e6, 0, -30, 500)),
        ("EPSG:3413", (900, 300, -2e4, 300, -900, 1e4)),
    ],
)
def test_areas_are_those_on_the_ellipsoid(crs, transform):
    place = read_place(write_raster("a.tif", noise(), rasterio.Affine(*transform), crs))
    classes = np.zeros((48, 64), np.uint8)
    classes[:10, :40] = 1
    outline = shapely.get_coordinates(shapely.box(0, 0, 40, 10).segmentize(0.1))
    degrees = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(*place.to_map(outline).T)
    square_metres, _ = pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*degrees)
    assert PixelAreas(place).by_class(classes)[1] == pytest.approx(abs(square_metres) / 1e4, rel=1e-4)


def test_areas_in_a_grid_of_feet_or_metres_are_the_grids_own():
    in_feet = read_place(write_raster("a.tif", noise(), rasterio.Affine(3, 0, 1e6, 0, -3, 2e5), "EPSG:2263"))
    assert PixelAreas(in_feet).uniform == pytest.approx((3 * 1200 / 3937) ** 2 / 1e4, rel=1e-12)
    assert PixelAreas(read_place(write_raster("b.tif", noise()))).uniform == 0.01


def test_a_local_grid_has_no_coordinate_system():
    assert read_place(write_raster("a.tif", noise(), crs='LOCAL_CS["site",UNIT["metre",1]]')).crs is None


def die_at_the_third_validation(*arguments):
    steps = []

    def die(self, trainer, scores):
        steps.append(trainer.step)
        if len(steps) == 3:
            os.killpg(0, signal.SIGKILL)

    Pictures.on_eval = die
    command_in_child(*arguments)


@pytest.mark.slow
def test_from_polygons_to_hectares_through_a_kill(run, monkeypatch):
    land_cover(crs="EPSG:4326", declare=False)
    settings = ("epochs=12", "lr=0.02", "checkpoint_every=3")
    run(*train("segment", *settings, out="whole"))
    assert processes.call(die_at_the_third_validation, *train("segment", *settings, "workers=1")) == -signal.SIGKILL
    assert "Resuming" in run(*train("segment", *settings))
    assert Path("run/scores.json").read_text() == Path("whole/scores.json").read_text()
    assert json.loads(run("evaluate", "run", "--json"))["accuracy"] > 0.9

    save("new/photo.png", tifffile.imread("data/scene.tif"))
    Path("new/photo.pgw").write_text("0.001\n0\n0\n-0.001\n10.0005\n59.9995\n")
    Path("new/photo.png.aux.xml").write_text("<PAMDataset><SRS>EPSG:4326</SRS></PAMDataset>")
    run("predict", "run", "data/scene.tif", "new", "--out", "out")
    rows = list(csv.DictReader(Path("out/areas.csv").read_text("utf-8-sig").splitlines()))
    with rasterio.open("out/masks/scene.tif") as file:
        mask = file.read(1)
        assert (file.transform, file.crs.to_epsg(), file.nodata, file.tags(1)["CLASS_20"]) == (GRID, 32615, 0, "water")
        colour = f"#{bytes(file.colormap(1)[20][:3]).hex()}"
    assert not mask[:2].any() and mask[2:].all()
    assert [(row["class"], row["value"]) for row in rows[:3]] == [("forest", "10"), ("water", "20"), ("field", "30")]
    assert [float(row["hectares"]) for row in rows[:3]] == [(mask == value).sum() / 100 for value in (10, 20, 30)]
    assert read_place(Path("out/masks/photo.tif")).transform == read_place(Path("new/photo.png")).transform

    for name, its_rows in (("scene", rows[:3]), ("photo", rows[3:])):
        (layer,) = read_annotations(Path(f"out/polygons/{name}.geojson"))
        total = sum(float(row["hectares"]) for row in its_rows)
        assert math.isclose(sum(map(float, layer.fields["hectares"])), total, rel_tol=1e-6)
        assert layer.fields["fill"][layer.fields["class"].index("water")] == colour
        assert shapely.is_ccw(shapely.get_exterior_ring(layer.polygons)).all()
    Path("again").mkdir()
    shutil.copy("data/scene.tif", "again")
    Path("again/traced.geojson").write_bytes(Path("out/polygons/scene.geojson").read_bytes())
    assert np.array_equal(burnt("again")[1]["scene.tif"] + np.uint8(1), mask // 10)

    remove_extra(monkeypatch)
    assert "treadle[geo]" in run("predict", "run", "data/scene.tif", "--out", "plain")
    assert Path("plain/masks/scene.tif").read_bytes() == Path("out/masks/scene.tif").read_bytes()
