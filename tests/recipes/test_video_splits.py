"""Frames of a video that are saved as images stay on one side of a split, and a fixed camera's other images do not."""

import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import tiny
from support.scenes import save, train

from treadle._builtin_recipes.classify.settings import ClassifySettings
from treadle._recipes.core.splitting import SplitItem, SplitTerms, split_with_copies
from treadle._recipes.image.manifest import content_of, image_copies, image_videos
from treadle._recipes.image.samples import Sample
from treadle.errors import DataError

SIDE = 48


def landscape(seed, width=SIDE):
    blotches = np.random.default_rng(seed).integers(0, 256, (6, width // 8, 3), np.uint8)
    return cv2.resize(blotches, (width, SIDE), interpolation=cv2.INTER_CUBIC)


def noisy(images, seed):
    return list(np.random.default_rng(seed).normal(images, 2).clip(0, 255).astype(np.uint8))


def pan(seed, length, step=3):
    view = landscape(seed, SIDE + step * length)
    return noisy([view[:, step * time : step * time + SIDE] for time in range(length)], seed)


def with_ball(image, centre, radius=8, colour=(255, 255, 255)):
    return cv2.circle(image.copy(), np.int32(np.multiply(centre, 16)), round(16 * radius), colour, -1, cv2.LINE_AA, 4)


def fixed_camera(seed, length, scene=None):
    """A ball rolls along a spiral."""
    turns = np.linspace(0, 1, length)
    angles = 5 * turns + seed
    centres = SIDE / 2 + (16 - 8 * turns)[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    background = landscape(seed if scene is None else scene)
    radius, colour = (8, (255,) * 3) if scene is None else (6 + seed % 4, (255 * (seed // 4 % 2),) * 3)
    return noisy([with_ball(background, centre, radius, colour) for centre in centres], seed)


def conveyor(seed, length, *, across=10, sizes=(5, 8)):
    """Each image has another part, while the light slowly fades."""
    rng = np.random.default_rng(seed)
    places = SIDE / 2 + rng.uniform(-1, 1, (length, 2)) * (14, across)
    parts = [with_ball(landscape(seed), place, rng.uniform(*sizes)) for place in places]
    return noisy(parts * np.linspace(1, 0.8, length)[:, None, None, None], seed)


def splits_of(clips, labels=None, *, is_shuffled=False, given=lambda clip, time: None, groups=None, **settings):
    """Return the split of each frame, in a row for each clip, and the findings."""
    places = [(clip, time) for clip, frames in enumerate(clips) for time in range(len(frames))]
    if is_shuffled:
        places = [places[index] for index in np.random.default_rng(0).permutation(len(places))]
    items = [
        SplitItem(f"{number}.png", given(clip, time), groups and groups[clip], labels and labels[clip])
        for number, (clip, time) in enumerate(places)
    ]
    contents = [content_of(Sample("", None), clips[clip][time], b"") for clip, time in places]
    copies = image_copies(contents, "near")
    videos = image_videos(items, contents, copies)
    result = split_with_copies(items, copies, ClassifySettings(**settings), SplitTerms(), videos)
    split_at = dict(zip(places, result.splits, strict=True))
    rows = [[split_at[clip, time] for time in range(len(frames))] for clip, frames in enumerate(clips)]
    return rows, " ".join(result.findings)


def frames_among(images):
    items = [SplitItem(f"{number}.png", stratum=number % 2) for number in range(len(images))]
    contents = [content_of(Sample("", None), image, b"") for image in images]
    return image_videos(items, contents, image_copies(contents, "near")).frames


def gap_in(row):
    """Return the fewest frames from a scored one to a training one."""
    trained, scored = (np.flatnonzero([split in names for split in row]) for names in (["train"], ["val", "test"]))
    return np.abs(trained[:, None] - scored).min()


WAYS = pytest.mark.parametrize("settings", [{"test_share": 0.2}, {"folds": 3, "fold": 2}], ids=["shares", "folds"])
SHUFFLED = pytest.mark.parametrize("is_shuffled", [False, True], ids=["in order", "shuffled"])


@WAYS
@SHUFFLED
@pytest.mark.parametrize(("film", "length"), [(pan, 6), (pan, 30), (fixed_camera, 30)])
@pytest.mark.parametrize("labels", [None, "ab" * 4])
def test_whole_clips_are_held_out(film, length, labels, is_shuffled, settings):
    rows, _ = splits_of([film(seed, length) for seed in range(8)], labels, is_shuffled=is_shuffled, **settings)
    assert [len(set(row)) for row in rows] == [1] * 8
    assert {row[0] for row in rows} == {"train", "val", "test"}


def test_whole_clips_of_one_scene_are_held_out():
    rows, _ = splits_of([fixed_camera(seed, 20, scene=0) for seed in range(8)], "ab" * 4)
    assert all(len(set(row) - {None}) == 1 for row in rows)
    assert sum(set(row) == {"val"} for row in rows) == 2


@WAYS
@SHUFFLED
@pytest.mark.parametrize("film", [pan, fixed_camera])
@pytest.mark.parametrize("labels", [None, "abcde"], ids=["one video", "one for each class"])
def test_too_few_videos_give_stretches_with_gaps(film, labels, is_shuffled, settings):
    clips = [film(seed, 80) for seed in range(5 if labels else 1)]
    rows, findings = splits_of(clips, labels, is_shuffled=is_shuffled, **settings)
    for row in rows:
        assert set(row) == {"train", "val", "test", None}
        assert gap_in(row) > 2
        assert row.count("train") >= 20
    assert "may not hold for new videos" in findings


def test_test_gets_a_whole_video_though_none_is_left_for_val():
    rows, _ = splits_of([pan(seed, 40) for seed in range(4)], "abab", test_share=0.2)
    assert sorted(len(set(row)) for row in rows) == [1, 1, 3, 3]
    assert sum(set(row) == {"test"} for row in rows) == 2


def test_groups_that_are_too_few_give_stretches_too():
    rows, _ = splits_of([pan(seed, 40) for seed in range(2)], "ab", groups=["first", "second"])
    assert min(map(gap_in, rows)) > 2


def test_a_group_that_is_parted_between_its_videos_is_named():
    rows, findings = splits_of([pan(seed, 12) for seed in range(6)], "ab" * 3, groups=["Ann", "Bo"] * 3)
    assert [len(set(row)) for row in rows] == [1] * 6
    assert "their groups (Ann, Bo) are too few" in findings


def test_a_patient_who_alone_has_a_class_is_not_parted():
    rows, _ = splits_of([pan(seed, 20) for seed in range(5)], "aaaab", groups="vwxyz")
    assert [len(set(row)) for row in rows] == [1] * 5
    assert rows[4][0] == "train"


def test_groups_that_cut_across_the_order_cost_no_training_images():
    rows, _ = splits_of([[frame] for frame in pan(0, 60)], groups="uvwxyz" * 10)
    assert rows == rows[:6] * 10
    assert {split for (split,) in rows} == {"train", "val"}


def test_a_brief_event_beside_a_held_out_stretch_stays_in_training():
    labels = [f"event {time // 15}" if time % 15 < 2 else "nothing" for time in range(150)]
    rows, _ = splits_of([[frame] for frame in pan(0, 150)], labels)
    assert {split for (split,), label in zip(rows, labels, strict=True) if label != "nothing"} == {"train"}
    assert gap_in([split if label == "nothing" else None for (split,), label in zip(rows, labels, strict=True)]) > 2


@SHUFFLED
def test_photos_beside_a_video_are_no_frames(is_shuffled):
    images = [*pan(0, 300), *(landscape(seed) for seed in range(1, 31))]
    order = np.random.default_rng(0).permutation(330) if is_shuffled else np.arange(330)
    assert set(order[list(frames_among([images[index] for index in order]))]) == set(range(300))


def test_stray_images_do_not_stand_in_for_a_video():
    rows, findings = splits_of([pan(0, 60), pan(1, 60), [landscape(2)]])
    assert sorted(row.count("val") for row in rows[:2]) == [0, 60]
    assert "60 val samples are frames of only 1 video(s)" in findings


def test_a_tables_order_does_not_change_the_split(run):
    rows = []
    for seed in range(8):
        for time, frame in enumerate(pan(seed, 6)):
            save(f"data/{seed}_{time}.png", frame)
            rows.append(f"{seed}_{time}.png,{seed % 2}")
    findings = set()
    for seed in range(3):
        Path("data/labels.csv").write_text("\n".join(["path,label", *np.random.default_rng(seed).permutation(rows)]))
        out = " ".join(run("check", "classify", "data", "model=small").split())
        findings.add(re.search(r"held out whole: .*? Other videos", out)[0])
    assert len(findings) == 1


def test_clips_too_short_for_a_gap_are_refused():
    with pytest.raises(DataError, match=r"no fair split.*Add other videos"):
        splits_of([pan(seed, 8) for seed in range(4)], "abcd")


def test_a_class_of_one_short_clip_stays_in_training():
    rows, _ = splits_of([pan(seed, 8) for seed in range(5)], "aabbc")
    assert set(rows[4]) == {"train"}


def test_folds_take_stretches_of_one_scene_but_never_part_one_of_several_videos():
    rows, _ = splits_of([fixed_camera(seed, 20, scene=0) for seed in (0, 3, 6)], folds=5, fold=1)
    assert sum(row.count("test") for row in rows) == 12
    with pytest.raises(DataError, match=r"folds=5 needs 5 videos.*Give folds=3 or fewer"):
        splits_of([pan(seed, 30) for seed in range(3)], folds=5, fold=1)


def test_cameras_that_tell_the_label_are_held_out_whole_though_their_frames_show_no_motion():
    rows, _ = splits_of([conveyor(seed, 30, sizes=(3, 5)) for seed in range(6)], "ab" * 3, is_shuffled=True)
    assert [len(set(row)) for row in rows] == [1] * 6


@pytest.mark.parametrize("variety", [{}, {"across": 0}, {"across": 0, "sizes": (6, 6)}], ids=str)
@pytest.mark.parametrize(("cameras", "length"), [(1, 30), (1, 150), (2, 100), (4, 60)])
def test_parts_on_a_conveyor_are_no_frames(cameras, length, variety):
    assert not frames_among([image for seed in range(cameras) for image in conveyor(seed, length, **variety)])


def test_flawless_parts_in_a_fading_light_are_no_frames():
    images = noisy(landscape(0) * np.linspace(1, 0.8, 100)[:, None, None, None], 0)
    assert not frames_among(images)


def every_fifth(clip, time):
    return "test" if time % 5 == 0 else "train"


@SHUFFLED
def test_a_given_split_of_interleaved_frames_is_refused_unless_allowed(is_shuffled):
    clips = [pan(seed, 30) for seed in range(4)]
    with pytest.raises(DataError, match=r"96 of the 96 training samples are frames.*shared_groups=true"):
        splits_of(clips, given=every_fifth, is_shuffled=is_shuffled)
    rows, findings = splits_of(clips, given=every_fifth, is_shuffled=is_shuffled, shared_groups=True)
    assert all(row.count("test") == 6 and row.count("train") + row.count("val") > 20 for row in rows)
    assert "will not hold for new videos" in findings


def test_a_given_split_that_parts_a_few_clips_loses_their_training_frames():
    clips = [pan(seed, 30) for seed in range(5)]
    rows, findings = splits_of(clips, given=lambda clip, time: every_fifth(clip, time) if clip == 0 else "train")
    assert set(rows[0]) == {"test", None}
    assert all(None not in row for row in rows[1:])
    assert "24 of the 144 training samples are frames" in findings


def test_a_given_stretch_of_the_only_video_gets_a_gap():
    (row,), _ = splits_of([pan(0, 60)], given=lambda clip, time: "val" if time >= 48 else "train")
    assert row == ["train"] * 45 + [None] * 3 + ["val"] * 12


@pytest.mark.slow
def test_labels_that_only_the_clip_tells_score_at_chance(run):
    for seed in range(40):
        for time, frame in enumerate(pan(seed, 10)):
            save(f"data/{'ab'[seed % 2]}/{10 * seed + time}.png", frame)
    plain = "flip=false", "colour=0", "image_size=32", "batch_size=16", "lr=0.005"
    arguments = "train", "classify", "data", "--out", "run", "model=small", "epochs=12", "test_share=0.4", *plain
    run(*arguments)
    assert 0.25 <= json.loads(run("evaluate", "run", "--json"))["accuracy"] <= 0.75
    assert json.loads(Path("run/scores.json").read_text())["scores"]["interval_groups"] == 16
    shutil.rmtree("run")
    run(*arguments, "copies=exact")
    assert json.loads(run("evaluate", "run", "--json"))["accuracy"] > 0.85, "the test could not have seen a leak"


@pytest.mark.slow
def test_the_frames_in_a_gap_stay_out_at_a_resume_and_in_evaluate(run):
    for time, frame in enumerate(pan(0, 50)):
        save(f"data/images/{time}.png", frame)
        save(f"data/masks/{time}.png", np.uint8(frame[..., 0] > 128))
    count = int(re.search(r"(\d+) train, 5 val", run(*train("segment", "epochs=1")))[1])
    held = sorted(int(Path(name).stem) for name in tiny.record("run")["info"]["facts"]["held_out"])
    assert held == list(range(held[0], held[0] + 5))
    assert count in (41, 43)
    run("resume", "run", "epochs=2", "extend=keep")
    assert json.loads(run("evaluate", "run", "--split", "train", "--json"))["samples"] == count
    assert json.loads(run("evaluate", "run", "--json"))["samples"] == 5
