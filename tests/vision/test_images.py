"""Decoding and warping images: formats, bit depths, bands, orientation and value ranges."""

import os
import struct
import subprocess
import sys
import unicodedata
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support.photos import RGB_FACTS, photo

from treadle._builtin_recipes.classify.crops import centre_view, random_view
from treadle._builtin_recipes.segment.masks import read_mask
from treadle._vision import warp
from treadle._vision.bands import ImageDecoder, learn_bands
from treadle._vision.decoding import read_bands, read_image, upright_size
from treadle._vision.files import images_under, locate, name_within
from treadle.errors import DataError

ORANGE = Image.new("RGB", (8, 6), (255, 102, 0))


def read_rgb(path):
    return read_image(path).as_bytes()


def photo_decoder(side):
    return ImageDecoder.for_photos(RGB_FACTS, side) if side else ImageDecoder(RGB_FACTS)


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
    pixels = read_rgb(path)
    assert (pixels.shape, pixels.dtype) == ((6, 8, 3), np.uint8)
    assert np.abs(pixels.astype(int) - colour).max() <= 6


@pytest.mark.parametrize("side", [None, 16])
def test_exif_orientation_6_comes_upright(side):
    stored = np.zeros((64, 128, 3), np.uint8)
    stored[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).save("a.jpg", exif=exif)
    upright = photo_decoder(side)(Path("a.jpg"))
    assert upright.shape[0] == 2 * upright.shape[1] == 2 * (side or 64)
    assert upright[1, -2, 0] > 200
    assert upright[1, 1, 0] < 50


def mottled(width=500, height=375):
    coarse = np.random.default_rng(0).integers(0, 256, (15, 20, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("side", [None, 8])
def test_a_cut_file_is_named(side):
    mottled().save(path := Path("cut.jpg"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(DataError, match=r"cut\.jpg cannot be read"):
        photo_decoder(side)(path)


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}]
)
@pytest.mark.parametrize("padding", [b"", b"\0\0\0"])
def test_a_jpeg_has_pillows_pixels_and_is_read_in_silence(options, padding, capfd):
    mottled(97, 61).save(path := Path("a.jpg"), **options)
    path.write_bytes(path.read_bytes().replace(b"\xff\xda", padding + b"\xff\xda", 1))  # as some cameras leave
    assert np.array_equal(read_rgb(path), np.asarray(Image.open(path)))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("side", [336, 200, 100, 41])
def test_a_shrunk_image_is_close_to_pillows_and_a_stored_runs_is_the_same(name, side):
    mottled().save(path := Path(name))
    with Image.open(path) as file:
        file.draft(None, (side, side))
        expected = np.asarray(file.resize((round(file.width * side / file.height), side), Image.Resampling.BILINEAR))
    assert np.array_equal(ImageDecoder.for_photos({"shrinking": "filtered"}, side)(path), expected)
    assert np.abs(ImageDecoder.for_photos({"shrinking": "linear"}, side)(path) - expected.astype(int)).mean() < 5


def test_shrinking_skips_no_line():
    lines = np.zeros((700, 700), np.uint8)
    lines[::7] = 210
    Image.fromarray(lines).save("a.png")
    assert np.abs(photo_decoder(90)(Path("a.png"))[2:-2] - 30.0).max() < 5


def test_a_link_in_a_circle_is_followed_once():
    path = photo("a/1.png", (0, 0, 0))
    Path("a/again").symlink_to(Path("a").resolve())
    assert list(images_under(Path("a"))) == [path]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_sixteen_bits_keep_their_values(name):
    Image.fromarray(np.array([[0, 300, 40000]], np.uint16)).save(name)
    assert read_bands(Path(name)).tolist() == [[[0], [300], [40000]]]


def test_sixteen_bit_colour_keeps_its_values_and_their_order():
    cv2.imwrite("a.png", np.array([[[3, 300, 40000]]], np.uint16))
    assert read_bands(Path("a.png")).tolist() == [[[40000, 300, 3]]]


@pytest.mark.parametrize("bands", [2, 4, 7])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", ["u1", ">u2", "f4"])
def test_a_tiff_keeps_all_its_bands(bands, planar, dtype):
    values = np.random.default_rng(0).integers(1, 250, (5, 9, bands)).astype(dtype)
    layout = {"planarconfig": "separate" if planar else "contig", "photometric": "rgb" if bands == 4 else "minisblack"}
    tifffile.imwrite("a.tif", np.moveaxis(values, 2, 0) if planar else values, compression="lzw", **layout)
    assert np.array_equal(read_bands(Path("a.tif")), values)
    assert upright_size(Path("a.tif")) == (9, 5)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
def test_every_orientation_comes_upright_in_every_reader(name, orientation):
    stored = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 9)
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored.save(name, exif=exif, lossless=True)
    turns = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
    expected = stored.transpose(turns[orientation]) if orientation > 1 else stored
    assert read_bands(Path(name)).tolist() == read_rgb(Path(name)).tolist() == np.asarray(expected).tolist()
    assert upright_size(Path(name)) == expected.size


def test_twelve_bits_fill_the_eight_that_the_model_gets():
    Image.fromarray(np.linspace(100, 4000, 10_000).astype(np.uint16).reshape(100, 100)).save("a.png")
    pixels = ImageDecoder(learn_bands([Path("a.png")]))(Path("a.png"))
    assert (pixels.shape, pixels.min(), pixels[50, 0, 0], pixels.max()) == ((100, 100, 3), 0, 128, 255)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [23_000, 100_000])
@pytest.mark.parametrize("read", [photo_decoder(16), read_bands, upright_size])
def test_an_image_past_the_limit_is_refused_from_its_header(read, side):
    data = photo("a.png", (0, 0, 0)).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    Path("a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    tifffile.imwrite("a.tif", shape=(side, side), dtype="u1", bigtiff=True)  # a sparse file
    os.truncate("a.tif", 4096)
    for name in ("a.png", "a.tif"):
        with pytest.raises(DataError, match=rf"{name}.* over the limit of 500,000,000 pixels"):
            read(Path(name))


def test_a_sentinel_tile_is_within_the_limit():
    Image.new("1", (14_000, 14_000)).save("a.png")
    assert upright_size(Path("a.png")) == (14_000, 14_000)


@pytest.mark.parametrize("width", [90, 40_000])
def test_one_view_moves_an_image_its_mask_and_its_points_together(width):
    rng = np.random.default_rng(0)
    point = np.array([width - 40, 30])
    mask = np.zeros((70, width), np.uint8)
    mask[27:34, width - 43 : width - 36] = 1
    image = np.dstack([mask * 200] * 5)
    for _ in range(30):
        view = warp.view(point + rng.uniform(-9, 9, 2), (60, 45), (128, 96), rng.uniform(0, 360), rng.random() < 0.5)
        for warped in (warp.warp(image, view, (128, 96), 0)[..., 4], warp.warp_mask(mask, view, (128, 96), 0)):
            centre = [np.average(axis, weights=warped) for axis in np.indices(warped.shape)[::-1]]
            assert np.abs(centre - warp.warp_points(point, view)).max() < 0.3


def test_a_view_of_a_resized_copy_shows_the_same():
    ramp = np.dstack(np.indices((60, 120), np.float32))
    view = warp.view((50, 30), (30, 30), (10, 10), 20)
    small = warp.warp(cv2.resize(ramp, (40, 30)), warp.onto_resized(view, (120, 60), (40, 30)), (10, 10))
    assert np.abs(small - warp.warp(ramp, view, (10, 10))).max() < 0.1


def test_a_view_crops_flips_and_turns_exactly():
    image = np.random.default_rng(0).integers(0, 255, (6, 10, 3), np.uint8)
    square = image[:, 2:8]
    assert np.array_equal(warp.warp(image, centre_view(image, 6, 1), (6, 6)), square)
    assert np.array_equal(warp.warp(image, warp.view((5, 3), (6, 6), (6, 6), flip=True), (6, 6)), square[:, ::-1])
    assert np.array_equal(warp.warp(image, warp.view((5, 3), (6, 6), (6, 6), 90), (6, 6)), np.rot90(square))


def test_a_random_view_stays_inside_the_image():
    rng = np.random.default_rng(0)
    image = np.zeros((30, 50, 3), np.uint8)
    for _ in range(200):
        matrix = random_view(image, 8, rng, least_area=0.2, degrees=0, flip=True)
        corners = matrix @ np.array([[-0.5, 7.5], [-0.5, 7.5], [1, 1]]) + 0.5
        assert ((corners > -1e-9) & (corners < np.array([[50], [30]]) + 1e-9)).all()


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}])
@pytest.mark.parametrize("read", [read_rgb, read_bands, upright_size, read_mask])
def test_a_tiff_stack_is_refused(read, options):
    tifffile.imwrite("a.tif", np.ones((5, 6, 8), np.uint8), **options)
    with pytest.raises(DataError, match=r"a\.tif is a stack"):
        read(Path("a.tif"))


def test_a_maps_overviews_and_mask_make_no_stack():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(np.full((6, 8), 7, np.uint8))
        file.write(np.ones((6, 8), bool), subfiletype=4, photometric="mask")
        file.write(np.ones((3, 4), np.uint8), subfiletype=1)
    assert read_bands(Path("a.tif")).tolist() == [[[7]] * 8] * 6


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "f4", "f8"])
def test_a_mask_may_be_a_tiff_of_numpys_own_types(dtype):
    tifffile.imwrite("a.tif", np.array([[0, 1, 300]], dtype))
    mask = read_mask(Path("a.tif"))
    assert (mask.codes.tolist(), mask.size) == ([0, 1, 300], (3, 1))


def test_accents_spelt_as_on_a_mac_change_neither_the_order_nor_what_is_found():
    for form in ("NFC", "NFD"):
        for name in ("é", "f"):
            photo(f"{form}/été/{unicodedata.normalize(form, name)}.png", (0, 0, 0))
        assert [name_within(path, Path(form)) for path in images_under(Path(form))] == ["été/f.png", "été/é.png"]
        assert all(locate(unicodedata.normalize(spelling, "été/é.png"), [Path(form)]) for spelling in ("NFC", "NFD"))


@pytest.mark.parametrize("alpha", ["assocalpha", "unassalpha"])
def test_a_soft_edge_is_blended_with_white_as_pillow_does(alpha):
    pixels = np.full((10, 10, 4), (100, 20, 60, 255), np.uint8)
    pixels[0, :, 3] = 128
    tifffile.imwrite("a.tif", pixels, photometric="rgb", extrasamples=[alpha])
    expected = Image.alpha_composite(Image.new("RGBA", (10, 10), "white"), Image.open("a.tif")).convert("RGB")
    assert np.abs(read_rgb(Path("a.tif")) - np.asarray(expected, int)).max() <= 1


@pytest.mark.slow
def test_reading_images_changes_no_global_of_another_library():
    program = """
import logging, os, pathlib, cv2, PIL.Image, PIL.ImageFile
def state():
    pillow = PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES
    return cv2.getNumThreads(), pillow, logging.getLogger("tifffile").level, os.environ.get("OPENCV_FOR_THREADS_NUM")
cv2.setNumThreads(3)
before = state()
from treadle._vision import decoding, drawing, warp
decoding.read_image(pathlib.Path("a.tif"))
assert state() == before, (before, state())
"""
    ORANGE.convert("P").save("a.tif")
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg", "a.gif"])
def test_an_image_over_pillows_limit_is_read_with_that_limit_in_place(name, monkeypatch):
    ORANGE.convert("RGB" if name == "a.jpg" else "P").save(name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_rgb(Path(name)).shape == (6, 8, 3)


def test_a_random_view_of_the_whole_frame_cuts_nothing_off():
    rng = np.random.default_rng(0)
    image = np.zeros((30, 200, 3), np.uint8)
    corners = np.array([[-0.5, -0.5], [199.5, 29.5]])
    for _ in range(200):
        view = warp.random_whole_view(image, (16, 16), rng, least_area=1, degrees=0, flip=True)
        assert (np.abs(warp.warp_points(corners, view) - 7.5) <= 8 + 1e-9).all()


def as_the_model_sees(images):
    paths = [Path(f"{number}.tif") for number in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        tifffile.imwrite(path, image)
    decode = ImageDecoder(learn_bands(paths))
    return np.stack([decode(path)[..., 0] for path in paths]).astype(int)


@pytest.mark.parametrize(
    ("dtype", "background", "spots"),
    [
        ("u2", 100, (500, 4000)),
        ("u2", 100, (500, 4000, 65535)),
        ("u2", 5000, (100, 4000)),
        ("f4", 100, (-4000, -500, 500, 4000)),
    ],
)
@pytest.mark.parametrize("side", [128, 600])
def test_sparse_spots_stay_apart_from_each_other_and_from_the_background(dtype, background, spots, side):
    images = np.random.default_rng(0).normal(background, 3, (len(spots), side, side)).astype(dtype)
    images[:, 7, 7] = spots
    levels = as_the_model_sees(images)
    in_order = np.argsort([*spots, background])
    assert np.diff(np.append(levels[:, 7, 7], np.median(levels))[in_order]).min() >= 20


def temperatures():
    return np.random.default_rng(0).uniform(20, 30, (6, 64, 64)).astype(np.float32)


def test_a_hot_pixel_leaves_the_bulk_a_third_of_the_levels():
    images = temperatures()
    images[0, 0, 0] = 60_000
    assert len(np.unique(as_the_model_sees(images)[1:])) >= 85


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-99, -999, -999.9, -9999, 9999, -99999, 1e20, 9.96921e36, -3.4028235e38])
@pytest.mark.parametrize("rows", [2, 50])
def test_a_customary_fill_value_is_no_data_without_being_declared(fill, rows):
    images = temperatures()
    images[:, :rows] = images[0] = np.nan
    assert np.array_equal(as_the_model_sees(np.nan_to_num(images, nan=fill)), as_the_model_sees(images))


@pytest.mark.parametrize(("dtype", "fills"), [("f4", [-1234]), ("f4", [-888, -777, 5555]), ("u2", [9999])])
def test_any_other_fill_value_leaves_the_bulk_a_third_of_the_levels(dtype, fills):
    images = (temperatures() * 10).astype(dtype)
    images[:, : len(fills)] = np.array(fills)[:, None]
    assert np.ptp(as_the_model_sees(images)[:, len(fills) :]) >= 85


@pytest.mark.parametrize("values", [np.arange(-999, 25, dtype="i2"), np.linspace(1e20, 2e20, 1024, dtype="f4")])
def test_a_measurement_that_looks_like_a_fill_value_is_kept(values):
    levels = as_the_model_sees([values.reshape(32, 32)])
    assert np.abs(levels.ravel() - np.linspace(0, 255, 1024)).max() <= 1
