"""The pictures of `detect`."""

import math

import numpy as np
import pytest
import torch

from treadle._builtin_recipes.detect import pictures
from treadle._builtin_recipes.detect.dataset import Item
from treadle._builtin_recipes.detect.scene import LabelledBox
from treadle._builtin_recipes.detect.tensors import true_boxes
from treadle.vision.drawing import contact_sheet

FACTS = {"classes": ["ant", "Möwe\n\udcff"]}


def where(picture, colour):
    """Return the left, top, right and bottom of the pixels with this colour."""
    rows, columns = (picture == colour).all(2).nonzero()
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def item_of(size, bounds, *boxes):
    truth = true_boxes(boxes, FACTS["classes"])
    return Item(torch.full((*size[::-1], 3), 90, dtype=torch.uint8), truth.float(), torch.tensor(bounds), truth)


@pytest.mark.parametrize(("side", "bands"), [(100, 3), (100, 5), (2000, 3)])
def test_boxes_are_drawn_in_their_place_on_a_copy(side, bands):
    image = np.full((side, side, bands), 90, np.uint8)
    picture = pictures.draw_boxes(
        image, torch.tensor([[0.1 * side, 0.5 * side, 0.9 * side, 0.8 * side, 0, 0.9]]), FACTS
    )
    assert picture.shape == (side, side, 3)
    assert (image == 90).all()
    left, top, right, bottom = where(picture, pictures.class_colours(FACTS)["ant"])
    assert np.divide((left, right, bottom), side) == pytest.approx((0.1, 0.9, 0.8), abs=0.011)
    assert 0.5 * side - top > max(10, side / 64)  # its text


def test_any_box_and_any_name_can_be_drawn():
    rows = [[-1e9, -1e9, 1e9, 1e9, 1, 1], [5, 5, 5, 5, 1, 1], [math.nan] * 4 + [0, 1], [90, 90, 99, 99, 0, 1]]
    for shape in ((1, 1, 3), (2, 300, 3), (40, 40, 3)):
        assert pictures.draw_boxes(np.zeros(shape, np.uint8), np.array(rows), FACTS).shape == shape


def test_outcomes_are_drawn_where_they_lie_in_a_resized_strip():
    boxes = LabelledBox("ant", (1100, 100, 1300, 300)), LabelledBox("ant", (1500, 100, 1700, 300))
    detections = [[1100, 100, 1300, 300, 0, 0.9], [1100, 500, 1400, 700, 0, 0.8], [1500, 100, 1700, 300, 0, 0.2]]
    item = item_of((224, 224), (1000.0, 0, 1896, 896), *boxes)
    outcomes = pictures.draw_outcomes(item, torch.tensor(detections), FACTS, 0.5)
    assert outcomes.summary == "1 found, 1 missed, 1 false at 0.5"
    expected = {"hit": (50, 150, 150), "miss": (250, 350, 150), "false alarm": (50, 200, 350)}
    for outcome, place in expected.items():
        left, _, right, bottom = where(outcomes.picture, pictures.OUTCOME_COLOURS[outcome])
        assert (left, right, bottom) == pytest.approx(place, abs=1)


def test_of_a_large_image_the_part_with_the_errors_is_shown():
    missed = [LabelledBox("ant", (left, 1400, left + 40, 1440)) for left in (100, 2800, 2900)]
    outcomes = pictures.draw_outcomes(item_of((3000, 1500), (0.0, 0, 3000, 1500), *missed), torch.zeros(0, 6), FACTS, 1)
    assert (outcomes.is_whole, outcomes.summary) == (False, "0 found, 3 missed, 0 false at 1")
    left, _, right, _ = where(outcomes.picture, pictures.OUTCOME_COLOURS["miss"])
    assert right - left == pytest.approx(140 / 2, abs=3)


@pytest.mark.parametrize(
    "caption", ["IMG_2045.jpg (a part): 112 found, 30 missed, 14 false at 0.35", "a_long_name" * 4]
)
def test_a_caption_is_whole_under_a_portrait_picture(caption):
    inks = []
    for shape in ((448, 100, 3), (100, 448, 3)):
        sheet = np.asarray(contact_sheet([np.full(shape, 255, np.uint8)], [caption], side=448).convert("L"))
        inks.append((255 - sheet[sheet < 200].astype(int)).sum())
    assert inks[0] == pytest.approx(inks[1], rel=0.02)
