"""Images as people save them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.photos import photo

from treadle._vision import warp
from treadle._vision.cache import ImageCache
from treadle._vision.files import images_under, read_image
from treadle.errors import DataError

ORANGE = Image.new("RGB", (8, 6), (255, 102, 0))


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("a.JPG", ORANGE.convert("CMYK"), (255, 102, 0)),
        ("a.png", ORANGE.convert("P"), (255, 102, 0)),
        ("a.Gif", ORANGE, (255, 102, 0)),
        ("a.webp", ORANGE.convert("RGBA"), (255, 102, 0)),
        ("a.tiff", ORANGE.convert("LAB"), (255, 102, 0)),
        ("a.bmp", Image.new("1", (8, 6), 1), (255, 255, 255)),
        ("a.png", Image.new("LA", (8, 6), (90, 255)), (90, 90, 90)),
        ("a.png", Image.new("RGBA", (8, 6), (9, 9, 9, 0)), (255, 255, 255)),
        ("a.png", Image.fromarray(np.full((6, 8), 40000, np.uint16)), (156, 156, 156)),
        ("a.tif", Image.fromarray(np.full((6, 8), 0.5, np.float32)), (128, 128, 128)),
    ],
)
@pytest.mark.parametrize("renamed", [None, "b.jpeg", "no suffix"])
def test_any_mode_and_any_name_give_the_right_colours(name, image, colour, renamed):
    image.save(name)
    path = Path(name).rename(renamed or name)
    assert list(images_under(Path())) == [path]
    pixels = read_image(path)
    assert (pixels.shape, pixels.dtype) == ((6, 8, 3), np.uint8)
    assert np.abs(pixels.astype(int) - colour).max() <= 6


@pytest.mark.parametrize("side", [None, 16])
def test_exif_orientation_6_comes_upright(side):
    stored, exif = np.zeros((64, 128, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[0x0112] = 255, 6
    Image.fromarray(stored).save("a.jpg", exif=exif)
    upright = read_image(Path("a.jpg"), side)
    assert upright.shape[0] == 2 * upright.shape[1] == 2 * (side or 64)
    assert (upright[1, -2, 0] > 200, upright[1, 1, 0] < 50) == (True, True)


def test_a_cut_file_is_named():
    path = photo("cut.jpg", (100, 100, 100))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(DataError, match=r"cut\.jpg cannot be read"):
        read_image(path, 8)


def test_a_link_in_a_circle_is_followed_once():
    path = photo("a/1.png", (0, 0, 0))
    Path("a/again").symlink_to(Path("a").resolve())
    assert list(images_under(Path("a"))) == [path]


def test_a_hit_and_a_miss_of_the_cache_are_the_same():
    path, roomy = photo("a.jpg", (100, 50, 0)), ImageCache(12, 1)
    assert roomy[path] is roomy[path]
    assert np.array_equal(roomy[path], ImageCache(12, 0)[path])


def test_a_view_crops_flips_and_turns_exactly():
    image = np.random.default_rng(0).integers(0, 255, (6, 10, 3), np.uint8)
    square = image[:, 2:8]
    assert np.array_equal(warp.warp(image, warp.centre_view(image, 6, 1), 6), square)
    assert np.array_equal(warp.warp(image, warp.view((5, 3), (6, 6), 6, flip=True), 6), square[:, ::-1])
    assert np.array_equal(warp.warp(image, warp.view((5, 3), (6, 6), 6, 90), 6), np.rot90(square))


def test_a_random_view_stays_inside_the_image():
    rng, image = np.random.default_rng(0), np.zeros((30, 50, 3), np.uint8)
    for _ in range(200):
        matrix = warp.random_view(image, 8, rng, least_area=0.2, degrees=0, flip=True)
        corners = matrix @ np.array([[-0.5, 7.5], [-0.5, 7.5], [1, 1]]) + 0.5
        assert ((corners > -1e-9) & (corners < np.array([[50], [30]]) + 1e-9)).all()
