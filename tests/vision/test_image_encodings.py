"""The same images, saved in each ordinary way, give `classify` and `reid` the clean files' result or a refusal."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import treadle
from treadle._builtin_recipes.classify.recipe import Classify
from treadle._builtin_recipes.reid.recipe import Reid
from treadle._commands import config
from treadle.errors import DataError

QUICK = {
    "classify": ["model=small", "image_size=32", "epochs=2", "batch_size=4", "val_share=0.34"],
    "reid": ["model=small", "image_size=32", "epochs=2", "batch_size=4", "per_identity=2", "val_share=0.34"],
}
NAMES = [f"{folder}/{number}" for folder in "abcdef" for number in range(3)]
both_recipes = pytest.mark.parametrize("recipe", QUICK)


def picture(name, is_grey=False):
    """Blocks of under 256 colours, so that a palette loses nothing. Each band reaches from 0 to 255."""
    blocks = np.random.default_rng(list(name.encode())).integers(0, 256, (3, 5, 3), np.uint8)
    blocks[0, :2] = [[0], [255]]
    pixels = blocks.repeat(16, 0).repeat(16, 1)
    return pixels[..., 0] if is_grey else pixels


def pillow(suffix, change=lambda image: image, **options):
    return lambda stem, pixels: change(Image.fromarray(pixels)).save(stem.with_suffix(suffix), **options)


def tiff(change=lambda pixels: pixels, **options):
    def save(stem, pixels):
        usual = {"photometric": "rgb" if pixels.ndim == 3 else "minisblack"}
        tifffile.imwrite(stem.with_suffix(".tif"), change(pixels), **usual | options)

    return save


def opencv(suffix, change):
    return lambda stem, pixels: cv2.imwrite(
        str(stem.with_suffix(suffix)), change(pixels[..., ::-1] if pixels.ndim == 3 else pixels)
    )


def turned(suffix, orientation, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    undo = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}[orientation]
    return pillow(suffix, lambda image: image.transpose(Image.Transpose[undo]), exif=exif, **options)


def in_mode(mode):
    return lambda image: image.convert(mode)


def with_palette(image):
    return image.convert("RGB").quantize(256, dither=Image.Dither.NONE)


def sixteen_bits(pixels):
    return pixels.astype(np.uint16) * 257


def with_band(pixels, value):
    return np.dstack([pixels, np.full(pixels.shape[:2], value, pixels.dtype)])


def clear_where_white(pixels):
    """The colour under a clear pixel is arbitrary."""
    is_clear = (pixels == 255).all(2, keepdims=True)
    return np.dstack([np.where(is_clear, 17, pixels), 255 * ~is_clear]).astype(np.uint8)


def misnamed(stem, pixels):
    Image.fromarray(pixels).save(stem.with_suffix(".JPG"), "PNG")


LOSSLESS = {
    "BMP": pillow(".bmp"),
    "PPM": pillow(".ppm"),
    "TGA": pillow(".tga", compression="tga_rle"),
    "WebP": pillow(".webp", lossless=True),
    "JPEG 2000": pillow(".jp2"),
    "PNG called JPG": misnamed,
    "PNG with a palette": pillow(".png", with_palette),
    "GIF": pillow(".gif", with_palette),
    "BMP with a palette": pillow(".bmp", with_palette),
    "TIFF with a palette": pillow(".tif", with_palette),
    "PNG with alpha": pillow(".png", in_mode("RGBA")),
    "TIFF with alpha": pillow(".tif", in_mode("RGBA")),
    "PNG with clear pixels": opencv(".png", clear_where_white),
    "TIFF with clear pixels": tiff(clear_where_white, extrasamples=["unassalpha"]),
    "PNG whose alpha is all 0": opencv(".png", lambda pixels: with_band(pixels, 0)),
    "TIFF whose alpha is all 0": tiff(lambda pixels: with_band(pixels, 0), extrasamples=["unassalpha"]),
    "OpenCV's TIFF with alpha": opencv(".tif", lambda pixels: with_band(pixels, 255)),
    "OpenCV's TIFF with clear pixels": opencv(".tif", clear_where_white),
    "TIFF with an opaque fourth band": tiff(lambda pixels: with_band(pixels, 255), extrasamples=["unspecified"]),
    "TIFF in CMYK": pillow(".tif", in_mode("CMYK")),
    "TIFF": tiff(),
    "TIFF, LZW": tiff(compression="lzw", predictor=True),
    "TIFF, Deflate": tiff(compression="zlib"),
    "TIFF, PackBits": tiff(compression="packbits"),
    "TIFF, Zstandard": tiff(compression="zstd"),
    "BigTIFF in tiles": tiff(bigtiff=True, tile=(32, 32), byteorder=">"),
    "TIFF in planes": tiff(lambda pixels: np.moveaxis(pixels, 2, 0), planarconfig="separate"),
    "TIFF of three grey bands": tiff(photometric="minisblack", planarconfig="contig"),
    "PNG, turned": turned(".png", 6),
    "TIFF, turned": turned(".tif", 8),
    "WebP, mirrored": turned(".webp", 5, lossless=True),
}
LOSSY = {
    "JPEG": pillow(".jpg", quality=95),
    "progressive JPEG": pillow(".jpeg", quality=95, progressive=True),
    "JPEG in CMYK": pillow(".jpg", in_mode("CMYK"), quality=95),
    "JPEG, upside down": turned(".jpg", 3, quality=95),
    "JPEG, turned": turned(".jpg", 6, quality=95),
    "JPEG, mirrored": turned(".jpg", 2, quality=95),
    "TIFF, JPEG": pillow(".tif", compression="jpeg", quality=95),
    "TIFF, JPEG in YCbCr": tiff(compression="jpeg"),
    "lossy WebP": pillow(".webp", quality=95),
    "AVIF": pillow(".avif", quality=95, speed=10),
}
DEEP = {
    "PNG of 16 bits": opencv(".png", sixteen_bits),
    "PNG of 16 bits with alpha": opencv(".png", lambda pixels: with_band(sixteen_bits(pixels), 65535)),
    "PNG of 16 bits whose alpha is all 255": opencv(".png", lambda pixels: with_band(sixteen_bits(pixels), 255)),
    "TIFF of floats with alpha": tiff(lambda pixels: with_band(pixels / np.float32(255), 1)),
    "PPM of 16 bits": opencv(".ppm", sixteen_bits),
    "TIFF of 16 bits": tiff(sixteen_bits, byteorder=">"),
    "TIFF of 12 bits in 16": tiff(lambda pixels: pixels.astype(np.uint16) * 16),
    "TIFF of signed numbers": tiff(lambda pixels: pixels.astype(np.int16) * 8 - 1000),
    "TIFF of floats to 1": tiff(lambda pixels: pixels / np.float32(255), compression="zlib", predictor=True),
    "TIFF of floats to 255": tiff(lambda pixels: pixels.astype(np.float64)),
}
GREY = {
    "grey as RGB": pillow(".png", in_mode("RGB")),
    "grey with alpha": pillow(".png", in_mode("LA")),
    "grey with a palette": pillow(".gif"),
    "PGM": pillow(".pgm"),
    "TIFF whose 0 is white": tiff(lambda pixels: 255 - pixels, photometric="miniswhite"),
    "grey of 16 bits": opencv(".png", sixteen_bits),
    "PGM of 16 bits": opencv(".pgm", sixteen_bits),
    "thermal counts": opencv(".png", lambda pixels: pixels.astype(np.uint16) + 7000),
    "kelvins": tiff(lambda pixels: 290 + pixels / np.float32(25)),
    "grey of 32 bits": tiff(lambda pixels: pixels.astype(np.int32) * 1000),
}
WAYS = LOSSLESS | LOSSY | DEEP | GREY
clean = pillow(".png")


def save_set(folder, save, is_grey=False, names=NAMES):
    for name in names:
        stem = Path(folder, name)
        stem.parent.mkdir(parents=True, exist_ok=True)
        save(stem, picture(name, is_grey))
    return str(folder)


def recipe_for(recipe, data, *more):
    settings = config.for_training(recipe, data, config.split_arguments([*QUICK[recipe], *more])[1]).settings
    return {"classify": Classify, "reid": Reid}[recipe](settings, None, print)


def seen_by_the_model(recipe, data, *more):
    """Each image's split, and its pixels without augmentation."""
    instance = recipe_for(recipe, data, *more)
    splits = {}
    pixels = {}
    for split, dataset in instance.read(Path(data)).items():
        plain = instance.make_dataset(dataset.samples, augment=False)
        for index, sample in enumerate(plain.samples):
            name = sample.name.partition(".")[0]
            splits[name] = split
            pixels[name] = plain[index][0].numpy().astype(int)
    return splits, np.stack([pixels[name] for name in sorted(pixels)])


@pytest.mark.slow
@both_recipes
@pytest.mark.parametrize("way", WAYS)
def test_a_set_saved_in_any_way_gives_the_clean_sets_samples_and_pixels(recipe, way):
    clean_splits, clean_pixels = seen_by_the_model(recipe, save_set("clean", clean, way in GREY))
    splits, pixels = seen_by_the_model(recipe, save_set("saved", WAYS[way], way in GREY))
    assert (sorted(splits), sorted(splits.values())) == (sorted(clean_splits), sorted(clean_splits.values()))
    assert np.abs(pixels - clean_pixels).mean() <= (4 if way in LOSSY else 0)


@pytest.fixture(scope="module")
def models():
    return {}


@pytest.fixture
def trained(models, run, recipe):
    """A model that was trained on the clean files, or on ones of thermal counts."""

    def model(way):
        if (recipe, way) not in models:
            data = save_set("data", clean) if way == "clean" else save_set("data", GREY[way], is_grey=True)
            run("train", recipe, data, "--out", "run", *QUICK[recipe])
            models[recipe, way] = treadle.load("run")
        return models[recipe, way]

    return model


def answer(model, save, is_grey=False):
    folder = save_set(f"new{len(list(Path().glob('new*')))}", save, is_grey, ["x"])
    return model.predict(folder)[0][1]


@pytest.mark.slow
@both_recipes
def test_a_new_image_saved_in_any_way_gets_the_clean_files_answer_or_a_refusal(trained):
    model = trained("clean")
    expected = answer(model, clean)
    for way, save in LOSSLESS.items():
        assert np.array_equal(answer(model, save), expected), way
    for way, save in LOSSY.items():
        assert answer(model, save) == pytest.approx(expected, abs=0.02), way
    for save in DEEP.values():
        with pytest.raises(DataError, match=r"x\.\w+ holds values of the type .*the training images of uint8"):
            answer(model, save)
    with pytest.raises(DataError, match=r"x\.tif has 4 band\(s\), and the training images have 3"):
        answer(model, tiff(lambda pixels: with_band(pixels, 90), extrasamples=["unassalpha"]))


@pytest.mark.slow
@both_recipes
def test_a_model_of_thermal_counts_refuses_other_types_bands_and_units(trained):
    model = trained("thermal counts")
    as_tiff = tiff(lambda pixels: pixels.astype(np.uint16) + 7000)
    assert np.array_equal(answer(model, as_tiff, True), answer(model, GREY["thermal counts"], True))
    for save, is_grey, cause in [
        (clean, True, "of the type uint8"),
        (GREY["kelvins"], True, "of the type float"),
        (as_tiff, False, "3 bands of colour"),
        (GREY["grey of 16 bits"], True, "outside the range of the training images.*check_range=false"),
    ]:
        with pytest.raises(DataError, match=cause):
            answer(model, save, is_grey)


def test_check_range_lets_other_values_through(run, refused):
    run("train", "classify", save_set("data", GREY["thermal counts"], True), "--out", "run", *QUICK["classify"])
    hot = save_set("hot", opencv(".png", lambda pixels: pixels.astype(np.uint16) + 9000), True, ["a/hot"])
    for command_name in ("predict", "evaluate"):
        assert "check_range=false" in refused(command_name, "run", hot)
    run("predict", "run", hot, "check_range=false")
    assert json.loads(run("evaluate", "run", hot, "check_range=false", "--json"))["samples"] == 1


@pytest.mark.slow
@both_recipes
@pytest.mark.parametrize(
    ("most", "odd", "cause"),
    [
        (clean, GREY["grey of 16 bits"], "of the type uint16"),
        (GREY["thermal counts"], clean, "of the type uint8"),
        (GREY["kelvins"], tiff(lambda pixels: 17 + pixels / np.float32(25)), "outside the range"),
        (DEEP["TIFF of floats to 1"], DEEP["TIFF of floats to 255"], "outside the range"),
        (clean, tiff(lambda pixels: np.stack([pixels] * 5)), "a stack"),
    ],
)
def test_one_image_that_was_saved_otherwise_than_its_set_is_named(recipe, most, odd, cause):
    save_set("data", most, is_grey=True)
    save_set("data", odd, is_grey=True, names=["c/odd"])
    with pytest.raises(DataError, match=rf"(?s)odd\.\w+ .*{cause}.*That is 1 problem"):
        seen_by_the_model(recipe, "data")


@both_recipes
def test_the_scale_comes_from_the_training_split_alone(recipe):
    save_set("data", GREY["thermal counts"], is_grey=True)
    held_out = [name for name, split in seen_by_the_model(recipe, "data")[0].items() if split == "val"]
    save_set("data", opencv(".png", lambda pixels: pixels.astype(np.uint16) + 7040), True, held_out)
    instance = recipe_for(recipe, "data")
    instance.read(Path("data"))
    assert instance.facts["ranges"] == [[7000, 7255]]


@both_recipes
def test_an_infrared_band_reaches_the_model(recipe):
    def with_infrared(pixels):
        return np.dstack([pixels, pixels[::-1, :, 0] // 2 + 1])

    pixels = seen_by_the_model(recipe, save_set("data", tiff(with_infrared, extrasamples=["unassalpha"])))[1]
    infrared = save_set(
        "infrared", pillow(".png", lambda image: Image.fromarray(with_infrared(np.array(image))[..., 3]))
    )
    assert np.abs(pixels[..., :3] - seen_by_the_model(recipe, save_set("clean", clean))[1]).mean() < 2
    assert np.abs(pixels[..., 3:] - seen_by_the_model(recipe, infrared)[1]).mean() < 2


@pytest.mark.slow
@both_recipes
@pytest.mark.parametrize("no_data", [-9999.0, 0.0, float("nan"), -3.4028235e38])
def test_no_data_is_white_and_leaves_the_scale_alone(recipe, no_data):
    def with_gap(pixels, value):
        return np.vstack([pixels[:32], np.full_like(pixels[32:], value)])

    declared = tiff(
        lambda pixels: with_gap(290 + pixels / np.float32(25), no_data), extratags=[(42113, "s", 0, f"{no_data:g}")]
    )
    expected = seen_by_the_model(recipe, save_set("clean", tiff(lambda pixels: with_gap(pixels, 255)), True))[1]
    assert np.array_equal(seen_by_the_model(recipe, save_set("data", declared, True))[1], expected)
