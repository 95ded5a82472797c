"""What `add_picture` makes of tensors, arrays, batches and figures."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from support import tiny
from torchvision.utils import make_grid

from treadle._logging.pixels import to_rgb_image
from treadle.errors import SettingError

RGB = torch.randint(256, (3, 6, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
RGB[:, 0, :2] = torch.tensor([0, 255], dtype=torch.uint8)
UNIT = RGB / 255


def pixels(picture):
    return torch.from_numpy(np.array(to_rgb_image("look", picture))).permute(2, 0, 1)


@pytest.mark.parametrize(
    "picture",
    [
        RGB,
        RGB.permute(1, 2, 0).numpy(),
        UNIT.clone().requires_grad_(),
        UNIT.permute(1, 2, 0).double().numpy(),
        UNIT.half(),
        UNIT[None],
        torch.cat([UNIT, torch.ones(1, 6, 8)]),
        2 * UNIT - 1,
        (UNIT - 0.45) / 0.22,
        RGB.float(),
        Image.fromarray(RGB.permute(1, 2, 0).numpy()),
    ],
)
def test_each_form_of_a_picture_gives_the_same_pixels(picture):
    assert torch.equal(pixels(picture), RGB)


def test_floats_within_their_range_are_not_stretched():
    assert pixels(torch.tensor([[0.25, 0.5]], dtype=torch.bfloat16))[0].tolist() == [[64, 128]]
    assert pixels(torch.tensor([[-0.05, 0.4, 1.1]]))[0].tolist() == [[0, 102, 255]]
    assert pixels(torch.tensor([[-0.6, 0.2]]))[0].tolist() == [[51, 153]]


def test_grey_pictures_and_masks():
    for picture in (UNIT[0], UNIT[:1], UNIT[0, :, :, None], RGB[0]):
        assert torch.equal(pixels(picture), RGB[:1].expand(3, -1, -1))
    assert pixels(torch.tensor([[True, False]]))[0].tolist() == [[255, 0]]


@pytest.mark.filterwarnings("error")
def test_no_values_are_refused_and_those_that_are_not_finite_are_magenta():
    assert pixels(torch.tensor([[torch.nan, torch.inf, 0.0]]))[:, 0].T.tolist() == [[255, 0, 255]] * 2 + [[0, 0, 0]]
    for value in (torch.nan, 7.0, -7.0, 0.0):
        assert pixels(torch.full((5, 5), value)).shape == (3, 5, 5)


def test_what_is_transparent_is_white():
    assert pixels(torch.zeros(4, 5, 5)).unique().tolist() == [255]


def test_a_batch_or_a_list_is_a_grid():
    batch = torch.stack([RGB.roll(shift, 2) for shift in range(11)])
    expected = make_grid(batch, pad_value=255)[:, 2:-2, 2:-2]
    for picture in (batch, batch.permute(0, 2, 3, 1) / 255, list(batch)):
        assert torch.equal(pixels(picture), expected)


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (torch.zeros(3, 8, 3), "first or last"),
        (torch.zeros(16, 8, 8), r"x\[:, None\]"),
        (torch.zeros(8, 8, dtype=torch.int64), "pixels or class labels"),
        (torch.zeros(8), r"shape \(8,\)"),
        (torch.zeros(0, 3, 8, 8), r"shape \(0, 3, 8, 8\)"),
        ([RGB, UNIT], "differ"),
        ("cat.png", "is a str"),
        (torch.zeros(1, 70_000), "70,000 pixels"),
    ],
)
def test_what_is_ambiguous_or_no_picture_is_refused(picture, cause):
    with pytest.raises(SettingError, match=cause):
        to_rgb_image("look", picture)


def test_a_run_keeps_a_figure():
    figure = Figure((2, 1), dpi=50, facecolor="black")
    tiny.trainer(callbacks=[tiny.At(1, lambda trainer: trainer.add_picture("plot", figure))]).fit(
        tiny.loader(), steps=1
    )
    with Image.open("run/pictures/plot/step-0000000001.jpg") as image:
        assert (image.size, image.getpixel((9, 9))) == ((100, 50), (0, 0, 0))


@pytest.mark.gpu
def test_a_picture_may_be_on_a_gpu():
    assert torch.equal(pixels(UNIT.cuda().requires_grad_()), RGB)
