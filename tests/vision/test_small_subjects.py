"""Bursts of a small subject on a plain background stay on one side of a split, and distinct subjects stay apart."""

import cv2
import numpy as np
import pytest

from treadle._builtin_recipes.classify.settings import ClassifySettings
from treadle._recipes.core.splitting import SplitItem, SplitTerms, find_copies, split_items, split_with_copies
from treadle._vision.duplicates import appearance_of, near_copy_images
from treadle.errors import DataError

SIDE = 96
SHOTS = 4


def part(number):
    colours = np.random.default_rng(number).integers(0, 180, (4, 4, 3), np.uint8)
    return cv2.resize(colours, (48, 48), interpolation=cv2.INTER_CUBIC), np.ones((48, 48), np.uint8)


def letter(number):
    mask = cv2.putText(np.zeros((48, 48), np.uint8), "AHKMSTWXZ47J"[number], (4, 42), 0, 1.6, 255, 5)
    return np.zeros((48, 48, 3), np.uint8), mask / 255


def ball(_):
    return np.zeros((48, 48, 3), np.uint8), cv2.circle(np.zeros((48, 48), np.uint8), (24, 24), 22, 1, -1)


def shot(subject, size, centre, rng):
    """A noisy JPEG of a subject before an unevenly lit wall. Its size and centre are shares of the image."""
    colours, mask = subject
    pixels = round(size * SIDE)
    layers = np.dstack([colours * mask[..., None], mask]).astype(np.float32)
    layers = cv2.resize(layers, (pixels, pixels), interpolation=cv2.INTER_AREA)
    layers = cv2.warpAffine(layers, np.column_stack([np.eye(2), centre * SIDE - pixels / 2]), (SIDE, SIDE))
    wall = np.linspace(205, 235, SIDE)[:, None, None]
    image = rng.normal(wall * (1 - layers[..., 3:]) + layers[..., :3], 2).clip(0, 255).astype(np.uint8)
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 90])[1], 1)


def places(count, rng):
    """Random places, of which no two are close."""
    chosen = []
    while len(chosen) < count:
        place = rng.uniform(0.17, 0.8, 2)
        if all(np.linalg.norm(place - other) > 0.07 for other in chosen):
            chosen.append(place)
    return chosen


def bursts(subject, size, centres, rng, shots=SHOTS):
    """Each subject moves by 1% of the image from shot to shot."""
    steps = 0.01 * np.arange(shots)[:, None] * (0.8, 0.6)
    return [shot(subject(number), size, centre + step, rng) for number, centre in enumerate(centres) for step in steps]


def copies_among(images, mode="near"):
    near = near_copy_images([appearance_of(image) for image in images])
    return find_copies(range(len(images)), lambda _: near, mode)


def firsts_of(images):
    return copies_among(images).firsts


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("subject", "size"), [(part, 0.12), (part, 0.25), (letter, 0.2), (ball, 0.08)])
def test_each_burst_is_one_set_of_copies(subject, size, is_shuffled):
    rng = np.random.default_rng(0)
    images = bursts(subject, size, places(12, rng), rng)
    order = rng.permutation(len(images)) if is_shuffled else np.arange(len(images))
    sets_and_bursts = set(zip(firsts_of([images[index] for index in order]), order // SHOTS, strict=True))
    assert len(sets_and_bursts) == len(dict(sets_and_bursts)) == 12


@pytest.mark.parametrize("shots", [2, 30])
def test_no_burst_of_a_centred_subject_is_parted_by_the_split(shots):
    rng = np.random.default_rng(0)
    images = bursts(letter, 0.2, np.full((6, 2), 0.4), rng, shots)
    items = [SplitItem(str(number)) for number in range(len(images))]
    splits = split_items(items, firsts_of(images), ClassifySettings(val_share=0.3), SplitTerms()).splits
    assert set(splits) == {"train", "val"}
    assert len({(number // shots, split) for number, split in enumerate(splits)}) == 6


@pytest.mark.parametrize(("subject", "count"), [(part, 60), (letter, 12)])
def test_distinct_subjects_in_one_place_are_no_copies(subject, count):
    rng = np.random.default_rng(0)
    images = [shot(subject(number), 0.12, rng.uniform(0.495, 0.505, 2), rng) for number in range(count)]
    assert firsts_of(images) == list(range(count))


def test_equal_parts_all_over_a_belt_are_no_copies():
    rng = np.random.default_rng(0)
    centres = [(0.2 + 0.13 * x, 0.17 + 0.07 * y) for x in range(5) for y in range(10)]  # none mirrors another
    assert firsts_of([shot(ball(0), 0.2, centre, rng) for centre in rng.permutation(centres)]) == list(range(50))


def equal_balls(count, shots, rng, *, place=0.01, size=0.02, light=4):
    """Bursts in one place. From one burst to the next, the ball and the light change too little to be seen."""
    images = []
    for _ in range(count):
        centre = 0.45 + rng.uniform(-place, place, 2)
        radius = 0.1 * SIDE * rng.uniform(1 - size, 1 + size)
        wall = 220 + rng.uniform(-light, light)
        for _ in range(shots):
            offsets = np.mgrid[:SIDE, :SIDE].T - SIDE * rng.normal(centre, 0.0005)
            mask = np.clip(radius - np.linalg.norm(offsets, axis=2, keepdims=True), 0, 1)
            images.append(rng.normal(wall * (1 - mask) + 40 * mask, 2, (SIDE, SIDE, 3)).astype(np.uint8))
    return images


@pytest.mark.parametrize(
    ("count", "shots", "changes", "is_shuffled"),
    [
        (16, 4, {}, False),
        (16, 4, {}, True),
        (30, 2, {}, True),
        (16, 4, {"size": 0, "light": 0}, False),
        (16, 4, {"place": 0, "light": 0}, False),
        (16, 4, {"place": 0, "size": 0}, False),
    ],
)
def test_bursts_of_equal_subjects_in_one_place_are_told_apart(count, shots, changes, is_shuffled):
    rng = np.random.default_rng(0)
    images = equal_balls(count, shots, rng, **changes)
    order = rng.permutation(len(images)) if is_shuffled else np.arange(len(images))
    firsts = firsts_of([images[index] for index in order])
    assert len(set(zip(firsts, order // shots, strict=True))) == count  # none is parted
    assert len(set(firsts)) >= 0.7 * count  # two bursts may agree by chance


@pytest.mark.parametrize("changes", [{}, {"size": 0, "light": 0}, {"place": 0, "size": 0}])
def test_single_shots_of_equal_subjects_in_one_place_are_no_copies(changes):
    assert firsts_of(equal_balls(64, 1, np.random.default_rng(0), **changes)) == list(range(64))


def shuffled_bursts(count, shots, **changes):
    """Return the images, and each one's burst."""
    rng = np.random.default_rng(0)
    images = equal_balls(count, shots, rng, **changes)
    order = rng.permutation(len(images))
    return [images[index] for index in order], (order // shots).tolist()


def splits_of(copies, labels, groups=None, **settings):
    items = [SplitItem(str(n), None, groups and str(groups[n]), label) for n, label in enumerate(labels)]
    return split_with_copies(items, copies, ClassifySettings(**settings), SplitTerms()).splits


@pytest.mark.parametrize(("count", "shots", "changes"), [(6, 30, {}), (60, 4, {}), (30, 4, {"place": 0.05})])
def test_no_burst_of_equal_subjects_is_parted_when_the_names_are_shuffled(count, shots, changes):
    images, bursts = shuffled_bursts(count, shots, **changes)
    copies = copies_among(images)
    for settings in ({"val_share": 0.3}, {"folds": 3, "fold": 1}, {"folds": 3, "fold": 2}):
        splits = splits_of(copies, [burst % 2 for burst in bursts], **settings)
        assert {"train", "val"} <= set(splits)
        assert len(set(zip(bursts, splits, strict=True))) == count


@pytest.mark.parametrize(
    ("count", "changes"), [(16, {"size": 0, "light": 0}), (16, {"place": 0, "light": 0}), (5, {})], ids=str
)
def test_bursts_that_cannot_be_told_apart_are_refused_until_the_user_decides(count, changes):
    images, bursts = shuffled_bursts(count, 4, **changes)
    copies = copies_among(images)
    labels = [burst % 2 for burst in bursts]
    with pytest.raises(DataError, match=r"of 2 classes look the same.*group.*copies=exact"):
        splits_of(copies, labels)
    assert len(set(zip(bursts, splits_of(copies, labels, bursts), strict=True))) == count
    assert "val" in splits_of(copies_among(images, "exact"), labels)


def test_a_class_whose_images_all_look_the_same_is_split():
    rng = np.random.default_rng(0)
    flawed = [shot(part(number), 0.2, np.full(2, 0.45), rng) for number in range(20)]
    splits = splits_of(copies_among(equal_balls(60, 1, rng) + flawed), ["good"] * 60 + ["flawed"] * 20)
    assert splits[:60].count("val") == 6
