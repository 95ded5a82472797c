"""The detector's crops, loss, tiles and decoding, and a trained one from its labels to its export."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support.paths import TESTS
from support.scenes import save, train
from support.shapes import CATEGORIES, PAINT, coco_shapes, shapes
from torch import nn
from torchvision.ops import box_iou, generalized_box_iou

import treadle
from treadle._builtin_recipes.detect import decoding, tiles
from treadle._builtin_recipes.detect.assignment import assign, iou_and_giou
from treadle._builtin_recipes.detect.dataset import collate_crops
from treadle._builtin_recipes.detect.objective import loss_sums
from treadle._builtin_recipes.detect.recipe import Detect
from treadle._builtin_recipes.detect.scene import LabelledBox, Scene
from treadle._builtin_recipes.detect.settings import DetectSettings
from treadle._builtin_recipes.detect.sizing import learn_sizes
from treadle._builtin_recipes.detect.strips import cut_into_strips
from treadle._builtin_recipes.detect.suppression import detections_in
from treadle._builtin_recipes.detect.tensors import true_boxes
from treadle._cli.main import app
from treadle._recipes.image.settings import fitted_to
from treadle.errors import DataError
from treadle.vision import warp
from treadle.vision.framing import scale_for


def read(**settings):
    recipe = Detect(DetectSettings(model="small", width=8, **settings), None, lambda text: None)
    return recipe, recipe.read(Path("data"))


def boxes(*bounds, kind="object"):
    return true_boxes([LabelledBox("a", box, kind) for box in bounds], ["a", "b"]).float()


def perfect_maps(true, rows, columns):
    """Return maps in which each of the four cells around a box's centre predicts that box."""
    maps = torch.full((6, rows, columns), -20.0)  # of one class
    for shift in torch.cartesian_prod(*[torch.tensor([-2.0, 2.0])] * 2):
        column, row = (((true[:, :2] + true[:, 2:4]) / 2 + shift) // 8).long().T
        maps[:4, row, column] = decoding.sides_for(true[:, :4], column, row).log().T
        maps[4, row, column] = 5 + shift.sum() / 10
    return maps


@pytest.mark.parametrize("scale", [0.75, 1, 2])
def test_a_crops_boxes_lie_on_their_objects(scale):
    coco_shapes(4)
    recipe, sets = read(scale=scale, image_size=64, any_way_up=True, colour=0, zoom=1.5, copies="exact")
    treadle.seed(0)
    checked = 0
    for index in range(40):
        crop = sets["train"][index % len(sets["train"])]
        for class_index, category in enumerate(recipe.facts["class_ids"]):
            is_painted = np.abs(crop.image.numpy() - PAINT[category]).max(2) < 72
            stats = cv2.connectedComponentsWithStats(is_painted.view(np.uint8))[2][1:]
            labelled = crop.boxes[crop.boxes[:, 4] == class_index, :4].numpy()
            for left, top, width, height, _ in stats[stats[:, 2:4].min(1) > 3]:
                assert np.abs(labelled - (left, top, left + width, top + height)).max(1).min() < 1.5
                checked += 1
    assert checked > 30


def test_the_ious_are_torchvisions():
    corners = torch.rand(2, 50, 2, 2, generator=torch.Generator().manual_seed(0)).sort(2).values.flatten(2) * 100
    iou, giou = iou_and_giou(*corners)
    torch.testing.assert_close(iou, box_iou(*corners).diagonal())
    torch.testing.assert_close(giou, generalized_box_iou(*corners).diagonal())


def test_every_object_gets_cells_of_its_own_however_small_or_near_the_edge():
    objects = boxes((0, 0, 2, 2), (61, 62, 64, 64), (10, 10, 60, 60), (30, 30, 41, 41), (7.5, 40, 8.5, 41))
    cells = assign(objects[:, :4], torch.zeros(5, dtype=torch.long), torch.Size([1, 8, 8]))
    assert torch.zeros(5).index_add(0, cells.objects, cells.centrality / cells.totals).tolist() == pytest.approx(
        [1] * 5
    )
    assert len(set(zip(cells.rows.tolist(), cells.columns.tolist(), strict=True))) == len(cells.rows)


def test_fault_4_images_without_objects_are_trained_on():
    coco_shapes(8, share=0.1)
    recipe, sets = read(scale=1, image_size=64, copies="exact")
    empty = [index for index, scene in enumerate(sets["train"].samples) if not scene.boxes]
    model = recipe.model()
    result = recipe.scoring()["objective"](model, collate_crops([sets["train"][index] for index in empty[:2]]))
    sum(result.loss.values()).backward()
    assert (result.weight["loss/objectness"], result.weight["loss/box"]) == (2, 0)
    assert model.decoder.output.bias.grad[4] > 0


@pytest.mark.parametrize("kind", ["crowd", "difficult"])
def test_an_ignored_box_is_no_background(kind):
    maps = torch.zeros(1, 6, 4, 4, requires_grad=True)
    class_losses, box_losses, counts = loss_sums(maps, [boxes((8, 8, 24, 16), kind=kind)])
    (class_losses + box_losses).sum().backward()
    assert (maps.grad[0, 4] == 0).nonzero().tolist() == [[1, 1], [1, 2]]
    assert counts.tolist() == [0]


def test_an_images_loss_does_not_depend_on_its_batch():
    maps = torch.randn(3, 6, 8, 8, generator=torch.Generator().manual_seed(0))
    truth = [boxes((3, 4, 30, 40), (20, 20, 50, 60)), boxes(), boxes((10, 12, 33, 41))]
    alone = [torch.stack(loss_sums(maps[index, None], [truth[index]])) for index in range(3)]
    torch.testing.assert_close(torch.stack(loss_sums(maps, truth)), torch.cat(alone, 1))


@pytest.mark.parametrize("size", [(33, 500), (320, 290), (129, 128), (5, 7)])
@pytest.mark.parametrize("flip_test", [False, True])
def test_tiles_give_the_maps_of_the_whole_image(size, flip_test):
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 6, 56, stride=8, padding=24)
    seen = []

    def model(images):
        seen.append(max(images.shape[1:3]))
        return convolution(images.permute(0, 3, 1, 2) / 255)

    image = torch.randint(256, (*size, 3), dtype=torch.uint8)
    tiled = tiles.maps_of_image(model, image, 128, 50, flip_test=flip_test)
    assert max(seen) <= 128
    torch.testing.assert_close(tiled, tiles.maps_of_image(model, image, 1024, 50, flip_test=flip_test))


def test_fault_3_thousands_of_objects_are_each_found_once():
    _, objects = shapes(0, (2400, 1200), share=0.9)
    true = torch.tensor(objects, dtype=torch.float32)[:, 1:]
    detections = detections_in(perfect_maps(true, 150, 300), (2400, 1200), 0.5, 32)
    assert len(detections) == len(true) > 2000
    assert sorted(detections[:, :4].round().tolist()) == sorted(true.tolist())


def test_an_object_of_doubtful_class_is_counted_once():
    maps = perfect_maps(torch.tensor([[5.0, 9, 30, 26]]), 4, 8)
    detections = detections_in(torch.cat([maps, maps[5:] - 0.1]), (64, 32), 0.5, 32)
    assert detections[:, 4].tolist() == [0, 1]
    assert detections[0, 5] > 0.5 > 0.1 > detections[1, 5]


def test_a_large_object_on_the_border_of_two_blocks_is_found_once():
    true = torch.tensor([500.0, 40, 1000, 200])
    maps = torch.full((6, 30, 200), -20.0)
    columns = torch.arange(65, 123)
    maps[:4, 15, columns] = decoding.sides_for(true, columns, torch.full_like(columns, 15)).log().T
    maps[4, 15, columns] = 3 - columns / 100
    [detection] = detections_in(maps, (1600, 240), 0.5, 500)
    assert detection[:4].tolist() == pytest.approx(true.tolist())


def test_each_class_is_in_a_held_out_split():
    coco_shapes(30, size=(32, 32), share=1)
    for seed in range(6):
        _, sets = read(seed=seed, copies="exact")
        assert {box.label for scene in sets["val"].samples for box in scene.boxes} == {"red", "blue"}


def test_mirrored_maps_give_mirrored_boxes():
    maps = perfect_maps(torch.tensor([[5.0, 9, 30, 26]]), 4, 8)
    [detection] = detections_in(decoding.mirrored(maps[None])[0], (64, 32), 0.5, 32)
    assert detection[:4].tolist() == pytest.approx([34, 9, 59, 26])


@pytest.mark.parametrize(
    ("name", "size", "side", "other_size", "scale"),
    [
        ("a.jpg", (4000, 3000), 150, (2000, 1500), 640 / 2000),  # a photo: a smaller copy shows the same
        ("a.jpg", (6000, 4000), 48, (600, 400), 0.5),  # a survey: a smaller image shows less
        ("a.tif", (400, 400), 24, (9000, 9000), 1),
        ("a.jpg", (4000, 3000), 2000, (4000, 3000), 320 / 4000),
        ("a.jpg", (320, 240), 3, (320, 240), 2),
    ],
)
def test_the_scale_follows_the_objects_size(name, size, side, other_size, scale):
    settings = DetectSettings(object_size=24)
    paths = [save(f"{folder}/{name}", np.zeros((1, 1), np.uint8)) for folder in "ab"]
    scenes = [Scene(str(path), path, (LabelledBox("a", (0, 0, side, side)),)) for path in paths]
    facts = learn_sizes(scenes, dict.fromkeys(paths, size), settings)
    assert scale_for(other_size, facts, settings) == pytest.approx(scale)


def test_animals_with_poses_get_more_pixels():
    box = LabelledBox("a", (0, 0, 100, 100))
    frames = [Scene("a.png", Path("a.png"), (box,), frame_kind="labelled", has_poses=kind) for kind in (False, True)]
    scales = [learn_sizes([frame], {frame.image: (1000, 1000)}, DetectSettings())["scale"] for frame in frames]
    assert scales == [0.32, 0.64]


@pytest.mark.parametrize(
    ("has_poses", "settings", "most_degrees"),
    [(False, {}, 0), (True, {}, 180), (True, {"any_way_up": False}, 0), (True, {"rotate": 10}, 10)],
)
def test_only_animals_with_poses_turn_freely_and_only_by_default(monkeypatch, has_poses, settings, most_degrees):
    coco_shapes(4)
    recipe, sets = read(copies="exact", flip=False, **settings)
    scene = replace(sets["train"].samples[0], frame_kind="labelled", has_poses=has_poses)
    crops = recipe.make_dataset([scene], augment=True)
    angles = []
    draw = warp.warp

    def noting_the_angle(image, view, *rest):
        angles.append(abs(np.degrees(np.arctan2(view[1, 0], view[0, 0]))))
        return draw(image, view, *rest)

    monkeypatch.setattr(warp, "warp", noting_the_angle)
    treadle.seed(0)
    for _ in range(40):
        crops[0]
    assert 0.8 * most_degrees <= max(angles) <= most_degrees


def test_a_lone_images_budget_counts_its_crops():
    coco_shapes(1, size=(640, 640))
    recipe, sets = read(scale=1, image_size=64)
    assert len(sets["train"]) == pytest.approx(100 * (1 - recipe.settings.val_share), abs=5)
    settings = fitted_to(recipe.settings.model_copy(update={"epochs": "auto"}), len(sets["train"]))
    assert settings.epochs * len(sets["train"]) == pytest.approx(settings.EFFORTS["balanced"].total_samples, rel=0.02)


def test_each_object_of_a_lone_image_counts_in_one_strip():
    scene = Scene("a", Path("a"), tuple(LabelledBox("a", (left, 0, left + 15, 9)) for left in range(0, 200, 10)))
    strips = cut_into_strips(scene, (220, 9), {"test": 0.2, "val": 0.25})
    counted = {strip.split: sum(box.kind == "object" for box in strip.boxes) for strip in strips}
    assert counted == {"train": 12, "val": 4, "test": 4}
    assert sorted(strip.region[::2] for strip in strips) == [(0, 122), (122, 162), (162, 220)]
    assert all(s.region[0] <= box.bounds[0] < box.bounds[2] <= s.region[2] for s in strips for box in s.boxes)
    with pytest.raises(DataError, match="too few objects"):
        cut_into_strips(Scene("a", Path("a"), scene.boxes[:1]), (220, 9), {"val": 0.2})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    coco_shapes(24, folder / "data")
    settings = ("epochs=14", "width=16", "lr=0.01", "scale=1.25", "validate_every=7", "window=256")
    app(train("detect", *settings, data=str(folder / "data"), out=str(folder / "run")), standalone_mode=False)
    return folder / "run"


def confident(run, image):
    model = treadle.load(run)
    [(_, detections)] = model.predict(image)
    return detections[detections[:, 5] >= model.about["confidence"]], model.about


@pytest.mark.slow
def test_fault_3_a_crowded_image_far_larger_than_any_in_training_loses_no_object(trained):
    pixels, objects = shapes(99, (672, 416), share=0.9)
    detections, about = confident(trained, save("large.png", pixels))
    ious, matches = box_iou(torch.tensor(objects)[:, 1:], torch.from_numpy(detections[:, :4])).max(1)
    assert len(objects) > 200
    assert len(detections) == pytest.approx(len(objects), rel=0.05)
    assert (ious > 0.5).float().mean() > 0.95
    ids = np.take(about["class_ids"], detections[matches, 4].astype(int))
    assert (ids == np.array(objects)[:, 0]).mean() > 0.95


@pytest.mark.slow
def test_faults_1_and_5_the_export_gives_the_same_boxes_and_the_users_ids_on_oblong_images(run, trained, capsys):
    run("export", trained, "--out", "model.onnx")
    example = runpy.run_path(str(TESTS.parent / "examples/onnx_detect.py"))
    for size in ((173, 68), (44, 141)):
        pixels, objects = shapes(5, size, share=0.8)
        example["main"]("model.onnx", str(save("new.png", pixels)))
        rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
        assert sorted((int(row[1]), row[2]) for row in rows) == sorted((row[0], CATEGORIES[row[0]]) for row in objects)
        predicted = confident(trained, "new.png")[0][:, [5, 0, 1, 2, 3]]
        assert np.array([row[3:] for row in rows], float) == pytest.approx(predicted, abs=0.02)


@pytest.mark.slow
def test_a_lone_image_is_scored_on_its_strip_in_the_files_pixels(run, trained):
    coco_shapes(1, size=(640, 128), first=50)
    run(*train("detect", f"init_from={trained}", "width=16", "scale=1.25", "epochs=1", "lr=1e-5", "val_share=0.3"))
    assert json.loads(run("evaluate", "run", "--json"))["ap50"] > 0.8


@pytest.mark.slow
def test_a_slimmed_detector_still_finds_the_objects(run, trained):
    run("slim", trained, "--flops", "0.7", "epochs=3", "--out", "slim")
    summary = json.loads(Path("slim/slim.json").read_text())
    assert summary["after"]["flops"] <= 0.7 * summary["before"]["flops"]
    assert summary["after"]["ap50"] > 0.8
