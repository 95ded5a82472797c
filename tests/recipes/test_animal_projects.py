"""`detect` and `keypoints` on the same SLEAP or DeepLabCut project."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from support.animals import NODES, add_frame, add_prediction, picture, pose, project, save_project, sleap_io, write_clip
from support.scenes import save, train

from treadle._builtin_recipes.detect.recipe import Detect
from treadle._builtin_recipes.keypoints.recipe import Keypoints
from treadle._vision.video.seeking import FrameSeeker
from treadle.errors import DataError, SettingError
from treadle.vision.poses import animal_boxes


def make(recipe, facts=None, **settings):
    return recipe(recipe.Settings(model="small", image_size=64, **settings), facts, lambda text: None)


def sleap_project(clips=1, count=20, edit=None):
    names = [f"clip{clip}.mov" for clip in range(clips)]
    for clip, name in enumerate(names):
        write_clip(f"data/{name}", count + 2, clip)
    labels = project(names, count)
    if edit:
        edit(labels)
    return save_project(labels)


def deeplabcut_project(clips=1, count=20):
    columns = [(animal, part, axis) for animal in ("a", "b") for part in NODES for axis in "xy"]
    columns += [("single", "corner", axis) for axis in "xy"]
    header = [["scorer", *["me"] * len(columns)]]
    header += [[name, *cells] for name, *cells in zip(("individuals", "bodyparts", "coords"), *columns, strict=True)]
    for clip in range(clips):
        rows = []
        for number in range(count):
            name = f"labeled-data/test{clip}/img{number:03d}.png"
            save(f"data/{name}", picture(number, clip))
            rows.append([name, *pose(number, 0).ravel(), *pose(number, 1).ravel(), 1, 2])
        text = "\n".join(",".join(map(str, row)) for row in header + rows)
        Path(f"data/labeled-data/test{clip}/CollectedData_me.csv").write_text(text)
    Path("data/config.yaml").write_text("multianimalproject: true\nidentity: true\nskeleton: [[head, tail]]\n")


def frames_by_split(recipe):
    datasets = recipe.read(Path("data"))
    return {split: sorted({sample.source for sample in datasets[split].samples}) for split in datasets}


@pytest.mark.parametrize("write", [sleap_project, deeplabcut_project])
def test_keypoints_crops_by_the_boxes_that_detect_learns(write):
    write(count=2)
    keypoints = make(Keypoints)
    figures = keypoints.list_samples("data")
    bounds = [box.bounds for scene in make(Detect).list_samples("data") for box in scene.boxes]
    assert bounds[0] == pytest.approx((11.15, 11.4, 30.35, 22.6))
    assert np.allclose([(x, y, x + w, y + h) for x, y, w, h in (figure.box for figure in figures)], bounds)
    assert (keypoints.facts["joints"], keypoints.facts["limbs"]) == (NODES, [(0, 1)])


@pytest.mark.parametrize("write", [sleap_project, deeplabcut_project])
@pytest.mark.parametrize("clips", [1, 3])
def test_both_hold_out_the_same_video_or_stretch_and_keep_every_frame(write, clips):
    write(clips)
    keypoints = make(Keypoints, val_share=0.25)
    splits = frames_by_split(keypoints)
    assert splits == frames_by_split(make(Detect, val_share=0.25))
    assert len(splits["train"]) + len(splits["val"]) == 20 * clips
    assert len({Path(name).parent for name in splits["val"]}) == 1
    numbers = [int(Path(name).stem[-3:]) for name in splits["val"]]
    assert numbers == list(range(numbers[0], numbers[0] + (5 if clips == 1 else 20)))
    assert any("a stretch of time" in finding for finding in keypoints._findings) == (clips == 1)


@pytest.mark.parametrize("recipe", [Keypoints, Detect])
def test_packages_that_share_a_video_are_split_anew_by_time(recipe):
    with h5py.File("clip.h5", "w") as file:
        file["frames"] = [picture(number) for number in range(12)]
    for first, split in enumerate(("train", "val")):
        labels = project([sleap_io().Video.from_filename("clip.h5")], 12)
        del labels.labeled_frames[first::2]
        save_project(labels, f"data/{split}.pkg.slp", embed="user")
    with pytest.raises(DataError, match="both trained on and scored"):
        make(recipe).read(Path("data"))
    val = frames_by_split(make(recipe, named_splits=False, val_share=0.25))["val"]
    assert np.diff(sorted(int(name[-6:]) for name in val)).tolist() == [1, 1]


@pytest.mark.parametrize("folder", ["labels", "annotations"])
def test_both_name_the_frames_of_a_video_beside_the_labels_folder_alike(folder):
    write_clip("videos/clip.mov", 1)
    path = str(save_project(project(["/gone/videos/clip.mov"], 1), f"{folder}/x.slp"))
    samples = [make(recipe).list_samples(path)[0] for recipe in (Keypoints, Detect)]
    assert {(sample.source, sample.group) for sample in samples} == {
        ("../videos/clip.mov/000000", "../videos/clip.mov")
    }


def test_the_folds_of_one_video_score_each_frame_once():
    sleap_project()
    folds = [frames_by_split(make(Keypoints, folds=2, fold=fold))["test"] for fold in (1, 2)]
    assert sorted(folds[0] + folds[1]) == [f"clip0.mov/{number:06d}" for number in range(20)]


def test_empty_frames_are_background_and_unconfirmed_animals_are_not():
    def edit(labels):
        add_prediction(labels, labels[0], pose(50, 0))
        add_frame(labels, 20, is_negative=True)
        add_frame(labels, 21)

    sleap_project(edit=edit)
    scenes = make(Detect).list_samples("data")
    assert [box.kind for box in scenes[0].boxes] == ["object", "object", "difficult"]
    assert (len(scenes), scenes[-1].boxes) == (21, ())
    for seed in range(2):
        expected = frames_by_split(make(Keypoints, val_share=0.5, seed=seed))
        next(names for names in expected.values() if "clip0.mov/000019" in names).append("clip0.mov/000020")
        assert frames_by_split(make(Detect, val_share=0.5, seed=seed)) == expected


def test_another_video_of_the_same_arena_is_scored_whole():
    sleap_project()
    recipe = make(Keypoints)
    recipe.read(Path("data"))
    write_clip("other/new.mov", 5, clip=7)
    other = save_project(project(["new.mov"], 5), "other/labels.slp")
    assert len(make(Keypoints, recipe.facts).read_to_score(other, None).dataset) == 10


def test_a_start_and_a_resume_decode_the_video_in_order_before_training(monkeypatch):
    sleap_project()
    asked = []
    pixels = FrameSeeker.pixels
    monkeypatch.setattr(FrameSeeker, "pixels", lambda self, number: asked.append(number) or pixels(self, number))
    facts = None
    for _ in range(2):
        recipe = make(Keypoints, facts)
        dataset = recipe.read(Path("data"))["train"]
        assert asked[-20:] == list(range(20))
        asked.clear()
        for index in reversed(range(len(dataset))):
            dataset.image(index)
        assert not asked
        facts = recipe.facts


def test_animals_turn_every_way_in_a_box_that_fits_and_mirror_by_their_symmetries():
    sleap_project()
    recipe = make(Keypoints, zoom=1, shift=0)
    dataset = recipe.read(Path("data"))["train"]
    assert recipe.facts["mirror"] == [0, 1, 3, 2]
    dataset._fix_views(1, seed=0)
    points = [dataset[index].points.numpy() for index in range(len(dataset))]
    assert len({tuple(np.sign(head - tail)) for head, tail, _, _ in points}) == 4
    boxes = animal_boxes(points)
    assert np.allclose((boxes[:, :2] + boxes[:, 2:]) / 2, 32, atol=0.01)
    assert np.allclose((boxes[:, 2:] - boxes[:, :2]).max(1), 64 / 1.25, atol=0.01)


@pytest.mark.parametrize("recipe", [Keypoints, Detect])
def test_what_is_missing_is_asked_for(recipe):
    def keep_one_point(labels):
        for instance in labels.instances:
            instance.points["visible"][1:] = False

    path = sleap_project(count=2, edit=keep_one_point)
    with pytest.raises(SettingError, match="box_size"):
        make(recipe).list_samples(str(path))
    assert make(recipe, box_size=10).list_samples(str(path))

    labels = project(["clip0.mov"], 1)
    labels[0].instances.clear()
    add_prediction(labels, labels[0], pose(0, 0))
    with pytest.raises(DataError, match="use_predictions=true"):
        make(recipe).list_samples(str(save_project(labels)))
    assert len(make(recipe, use_predictions=True).list_samples(str(path))) == 1

    with pytest.raises(DataError, match=r"gone\.mov"):
        make(recipe).read(save_project(project(["gone.mov"])))


@pytest.mark.slow
def test_a_resumed_run_without_a_cache_ends_on_the_same_weights(run):
    sleap_project(count=6)
    run(*train("keypoints", "schedule=constant", "warmup_epochs=0", out="whole"))
    run(*train("keypoints", "schedule=constant", "warmup_epochs=0", "epochs=1"))
    run("resume", "run", "epochs=2", "cache_mb=0", "cache_disk_mb=0", "workers=1")
    whole, resumed = (max(Path(name).glob("checkpoints/step-*")) / "model.safetensors" for name in ("whole", "run"))
    assert whole.read_bytes() == resumed.read_bytes()
