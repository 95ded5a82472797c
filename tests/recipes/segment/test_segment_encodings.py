"""The same images and masks, saved in each ordinary way, and files that declare no-data."""

import csv
import json
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score
from support.scenes import LEGEND, save, scene, scenes, train, with_palette

import treadle
from treadle._builtin_recipes.segment import predicted_masks
from treadle._builtin_recipes.segment.recipe import Segment
from treadle._builtin_recipes.segment.settings import SegmentSettings
from treadle._migration.metadata import migrate_run_json
from treadle._migration.settings import format_1_values
from treadle.errors import DataError, TreadleError

COUNT = 4
GEO_TAGS = [(33550, "d", 3, (10, 10, 0)), (34735, "H", 4, (1, 1, 0, 0))]
GAP = np.broadcast_to(np.arange(48) < 12, (40, 48))


def tiff(no_data=None, **options):
    def write(path, values):
        tags = [] if no_data is None else [*GEO_TAGS, (42113, "s", 0, str(no_data))]
        tifffile.imwrite(path.with_suffix(".tif"), values, extratags=tags, **options)

    return write


def picture(suffix=".png", **options):
    return lambda path, values: save(path.with_suffix(suffix), values, **options)


def opencv(path, values):
    cv2.imwrite(str(path.with_suffix(".png")), values[..., ::-1])


def packed_png(bits):
    """Greys of under 8 bits, as GDAL's NBITS and optipng write them."""

    def write(path, values):
        rows = np.packbits(np.unpackbits(values[..., None], 2)[..., -bits:].reshape(len(values), -1), 1)
        header = struct.pack(">IIBBBBB", *values.shape[::-1], bits, 0, 0, 0, 0)
        chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes()), b"IEND"]
        body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        path.with_suffix(".png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)

    return write


def write_set(written_folder, write, encode=lambda values: values, numbers=range(COUNT)):
    """Write one folder, images or masks, in that way, and the other as plain PNG unless it is there."""
    for number in numbers:
        for folder, values in zip(("images", "masks"), scene(number), strict=True):
            path = Path("data", folder, str(number))
            path.parent.mkdir(parents=True, exist_ok=True)
            earlier = list(path.parent.glob(f"{number}.*"))
            if folder == written_folder:
                for file in earlier:
                    file.unlink()
                write(path, encode(values))
            elif not earlier:
                picture()(path, values)


def read(**settings):
    """The recipe, and the images and the classes as its model gets them."""
    recipe = Segment(SegmentSettings(image_size=32, scale=1, **settings), None, lambda text: None)
    recipe.read(Path("data"))
    return recipe, *decoded(recipe)


def decoded(recipe):
    dataset = recipe.make_dataset(recipe.list_samples("data"), augment=False)
    return [np.stack(column) for column in zip(*(dataset[n] for n in range(len(dataset))), strict=True)]


def clean():
    return [np.stack(column) for column in zip(*map(scene, range(COUNT)), strict=True)]


def as_type(dtype):
    return lambda values: values.astype(dtype)


def thrice(dtype):
    return lambda values: np.dstack([values] * 3).astype(dtype)


COLOURMAP = np.pad(LEGEND.T.astype("u2") * 257, ((0, 0), (0, 253)))
MASKS = {
    "png": (picture(), as_type("u1")),
    "png of 2 bits": (packed_png(2), as_type("u1")),
    "png of 4 bits": (packed_png(4), as_type("u1")),
    "png of 16 bits": (picture(), as_type("u2")),
    "png in rgb": (picture(), thrice("u1")),
    "png in rgb of 16 bits": (opencv, thrice("u2")),
    "png with alpha": (picture(), lambda values: Image.fromarray(values).convert("LA")),
    "png with a palette of 2 bits": (picture(bits=2), lambda values: with_palette(values, LEGEND)),
    "png with a clear index": (picture(transparency=0), lambda values: with_palette(values, LEGEND)),
    "png whose alpha is all 0": (picture(), lambda values: np.dstack([values, 0 * values])),
    "gif": (picture(".gif"), lambda values: with_palette(values, LEGEND)),
    "bmp": (picture(".bmp"), as_type("u1")),
    "lossless webp": (picture(".webp", lossless=True), as_type("u1")),
    "tiff of 2 bits": (tiff(bitspersample=2), as_type("u1")),
    "tiff of 4 bits": (tiff(bitspersample=4), as_type("u1")),
    "tiff whose 0 is white": (tiff(photometric="miniswhite"), as_type("u1")),
    "tiled bigtiff": (tiff(bigtiff=True, tile=(16, 16), compression="zstd"), as_type("u1")),
    "big-endian tiff": (tiff(byteorder=">"), as_type("u2")),
    "tiff with a palette": (tiff(colormap=COLOURMAP), as_type("u1")),
    "tiff of 16 bits with a palette": (tiff(colormap=np.pad(COLOURMAP, ((0, 0), (0, 65280)))), as_type("u2")),
    "tiff of three bands": (tiff(photometric="minisblack", planarconfig="contig"), thrice("u1")),
    "tiff of three real bands": (tiff(photometric="rgb"), thrice("f4")),
    "tiff with an unused no-data value": (tiff(-9999), as_type("i2")),
    **{f"tiff of {dtype}": (tiff(), as_type(dtype)) for dtype in ("i1", "i2", "i4", "i8", "u4", "f2", "f4", "f8")},
}


@pytest.mark.slow
@pytest.mark.parametrize("way", MASKS)
def test_masks_give_the_clean_files_classes_however_they_are_saved(way):
    write_set("masks", *MASKS[way])
    recipe, _, classes = read()
    assert recipe.facts["classes"] == ["0", "1", "2"]
    assert np.array_equal(classes, clean()[1])


@pytest.mark.parametrize(
    ("write", "encode", "cause"),
    [
        (picture(".jpg", quality=90), as_type("u1"), "JPEG"),
        (picture(".jpg", quality=90), lambda values: LEGEND[values], "JPEG"),
        (picture(".jpg", quality=90), lambda values: np.array([0, 128, 255], "u1")[values], "JPEG"),
        (picture(".webp", quality=90), as_type("u1"), "lossy"),
        (tiff(compression="jpeg"), as_type("u1"), "JPEG"),
        (picture(), lambda values: cv2.GaussianBlur(values * 100, (3, 3), 0.6), "resized smoothly"),
        (tiff(), lambda values: values / np.float32(2), "values such as 0.5"),
        (tiff(photometric="minisblack", planarconfig="contig"), lambda values: np.eye(5, dtype="u1")[values], "argmax"),
    ],
)
@pytest.mark.parametrize("names", [None, ["floor", "ball", "box"]])
def test_masks_that_have_lost_their_classes_are_refused_with_the_cause(write, encode, cause, names):
    write_set("masks", write, encode)
    with pytest.raises(TreadleError, match=f"{cause}|no class stands|hold colours" if names else cause):
        read(classes=names)


def test_a_small_grey_class_in_jpeg_masks_is_not_taken_for_a_soft_edge():
    mask = np.zeros((160, 192), np.uint8)
    mask[11:70, 13:90] = 255
    mask[100:117, 100:119] = 128
    write_set("images", picture(), lambda pixels: pixels.repeat(4, 0).repeat(4, 1))
    write_set("masks", picture(".jpg", quality=90), lambda _: mask)
    with pytest.raises(DataError, match="JPEG"):
        read()
    recipe, _, classes = read(classes={0: "floor", 128: "ball", 255: "box"}, unknown="nearest")
    assert np.array_equal(classes[0], mask // 127)
    assert any("JPEG" in finding for finding in recipe._findings)


def test_a_lossy_mask_is_refused_when_it_comes_to_be_scored():
    write_set("masks", picture())
    recipe = read()[0]
    write_set("masks", picture(".jpg", quality=100), numbers=[0])
    with pytest.raises(DataError, match=r"0\.jpg was saved as JPEG"):
        decoded(recipe)


BINARY = {
    "0 and 1": (picture(), np.sign),
    "0 and 255": (picture(), lambda values: np.sign(values) * np.uint8(255)),
    "0 and 65535": (picture(), lambda values: np.sign(values) * np.uint16(65535)),
    "0.0 and 1.0": (tiff(), lambda values: np.sign(values).astype("f4")),
    "png of one bit": (picture(), as_type(bool)),
    "tiff of one bit": (picture(".tif", compression="group4"), as_type(bool)),
    "tiff of one bit whose 0 is white": (tiff(), as_type(bool)),
    "jpeg": (picture(".jpg", quality=95), lambda values: np.sign(values) * np.uint8(255)),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", BINARY)
@pytest.mark.parametrize("named_in", ["nothing", "settings", "file"])
def test_binary_masks_give_the_same_objects_however_they_are_saved(way, named_in):
    write_set("masks", *BINARY[way])
    if named_in == "file":
        Path("data/classes.txt").write_text("floor\ntoy\n")
    recipe, _, classes = read(classes=["floor", "toy"] if named_in == "settings" else None)
    assert np.array_equal(classes, clean()[1] > 0)
    assert named_in == "nothing" or recipe.facts["classes"] == ["floor", "toy"]


@pytest.mark.parametrize(
    ("odd", "others"),
    [
        ("png of one bit", "0 and 1"),
        ("png of one bit", "0 and 255"),
        ("png of one bit", "0 and 65535"),
        ("0 and 255", "0 and 255"),
        ("0 and 255", "0 and 65535"),
        ("0 and 65535", "0 and 255"),
        ("0 and 65535", "0 and 65535"),
    ],
)
def test_white_is_one_class_at_any_depth(odd, others):
    write_set("masks", *BINARY[others])
    earlier = read()[0]
    write_set("masks", *BINARY[odd], numbers=[0])
    assert np.array_equal(read()[2], clean()[1] > 0)
    assert np.array_equal(decoded(earlier)[1], clean()[1] > 0)


@pytest.mark.parametrize(("white", "names"), [(255, None), (255, ["floor", "toy"]), (65535, None)])
def test_one_mask_with_white_among_masks_of_0_and_1_is_asked_about(white, names):
    write_set("masks", *BINARY["0 and 1"])
    write_set("masks", *BINARY[f"0 and {white}"], numbers=[0])
    with pytest.raises(DataError, match=f"Say what {white} is"):
        read(classes=names)
    assert np.array_equal(read(classes={0: "floor", f"1-{white}": "toy"})[2], clean()[1] > 0)


def painted(*colours):
    """Return an encoder that paints the classes after the first on a clear layer."""
    return lambda values: np.array([(9, 9, 9, 0), *((*colour, 255) for colour in colours)], "u1")[values]


BLACK = (0, 0, 0)
RED = (255, 0, 0)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_black_paint_is_not_the_clear_layer_that_it_is_on(suffix):
    write_set("masks", picture(suffix), painted(BLACK, RED))
    write_set("masks", picture(suffix), painted(BLACK, BLACK), numbers=[0])
    expected = clean()[1]
    expected[0] = expected[0] > 0
    recipe, _, classes = read()
    assert recipe.facts["classes"] == ["#000000", "#ff0000", "clear"]
    assert np.array_equal((classes + 1) % 3, expected)
    assert np.array_equal(read(classes={"clear": "floor", "#000000": "ball", "#ff0000": "box"})[2], expected)
    with pytest.raises(DataError, match="has clear, which no class stands for"):
        read(classes={"#000000": "ball", "#ff0000": "box"})
    path = Path(f"data/masks/1{suffix}")
    path.write_bytes(predicted_masks.encode_mask(classes[1], recipe.facts, suffix, Path("data/images/1.png")))
    assert np.array_equal(decoded(recipe)[1], classes)


@pytest.mark.parametrize("colour", [BLACK, RED, (255, 255, 255)])
def test_one_colour_on_a_clear_layer_is_a_binary_mask(colour):
    write_set("masks", picture(), painted(colour, colour))
    assert np.array_equal(read()[2], clean()[1] > 0)


def test_a_layer_whose_colours_may_have_been_erased_is_refused():
    paint = painted(RED, RED)
    write_set("masks", picture(), paint)
    write_set("masks", picture(), lambda values: paint(values) * np.uint8([1, 1, 1, 0]), numbers=[0])
    with pytest.raises(DataError, match=r"0\.png is transparent everywhere"):
        read()


IMAGES = {
    "bmp": (picture(".bmp"), as_type("u1")),
    "lossless webp": (picture(".webp", lossless=True), as_type("u1")),
    "png with alpha": (picture(), lambda pixels: Image.fromarray(pixels).convert("RGBA")),
    "tiff with alpha": (picture(".tif"), lambda pixels: Image.fromarray(pixels).convert("RGBA")),
    "tiff of planes": (tiff(photometric="rgb", planarconfig="separate"), lambda pixels: pixels.transpose(2, 0, 1)),
    "tiff of plain bands": (tiff(photometric="minisblack", planarconfig="contig", compression="lzw"), as_type("u1")),
    "png of 16 bits": (opencv, lambda pixels: pixels * np.uint16(257)),
    "tiff of 12 bits": (tiff(photometric="rgb"), lambda pixels: pixels * np.uint16(16)),
    "signed tiff": (tiff(photometric="rgb"), lambda pixels: pixels.astype("i2") * 4 - 500),
    "tiff of reflectances": (tiff(photometric="rgb"), lambda pixels: pixels / np.float32(255)),
}


@pytest.mark.parametrize("way", IMAGES)
def test_images_give_the_clean_files_pixels_however_they_are_saved(way):
    write, encode = IMAGES[way]
    write_set("images", write, encode)
    recipe, images, classes = read()
    assert np.array_equal(classes, clean()[1])
    if recipe.facts["ranges"]:  # each band of a deep image is stretched
        assert all(np.corrcoef(images[..., n].ravel(), clean()[0][..., n].ravel())[0, 1] > 0.999 for n in range(3))
        assert np.ptp(images, (0, 1, 2)).min() > 150
    else:
        assert np.array_equal(images, clean()[0])


def with_gap(value, dtype):
    return lambda values: np.where(
        GAP if values.ndim == 2 else GAP[..., None], np.array(value, dtype), values.astype(dtype)
    )


def with_hiding_page(path, values):
    with tifffile.TiffWriter(path.with_suffix(".tif")) as file:
        file.write(values, extratags=GEO_TAGS)
        file.write(~GAP, subfiletype=4, photometric="mask")


def clear_in_the_gap(pixels):
    return np.dstack([pixels, np.where(GAP, 0, 255).astype("u1")])


UNLABELLED = {
    "255": ("masks", picture(), with_gap(255, "u1")),
    "65535": ("masks", picture(), with_gap(65535, "u2")),
    "-1": ("masks", tiff(), with_gap(-1, "i1")),
    "-100": ("masks", tiff(), with_gap(-100, "i8")),
    "nan": ("masks", tiff(), with_gap(np.nan, "f4")),
    "declared 7": ("masks", tiff(7), with_gap(7, "u1")),
    "declared 3 in 2 bits": ("masks", tiff(3, bitspersample=2), with_gap(3, "u1")),
    "declared index": ("masks", tiff(9, colormap=COLOURMAP), with_gap(9, "u1")),
    "declared -9999": ("masks", tiff(-9999), with_gap(-9999, "i2")),
    "declared largest": ("masks", tiff(4294967295), with_gap(4294967295, "u4")),
    "declared lowest": ("masks", tiff("-3.40282e+38"), with_gap(np.finfo("f4").min, "f4")),
    "hidden in the mask": ("masks", with_hiding_page, as_type("u1")),
    "declared in the image": ("images", tiff(0, photometric="rgb"), with_gap(0, "u2")),
    "nan in the image": ("images", tiff(photometric="rgb"), with_gap(np.nan, "f4")),
    "hidden in the image": ("images", with_hiding_page, as_type("u1")),
    "undeclared in the image": ("images", tiff(photometric="rgb"), with_gap(-999, "f4")),
    "clear in a png": ("images", picture(), clear_in_the_gap),
    "clear in a webp": ("images", picture(".webp", lossless=True), clear_in_the_gap),
    "clear in a tiff": ("images", picture(".tif"), clear_in_the_gap),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", UNLABELLED)
@pytest.mark.parametrize("names", [None, ["0", "1", "2"]])
def test_what_is_unlabelled_or_has_no_data_is_no_class(way, names):
    write_set(*UNLABELLED[way])
    recipe, _, classes = read(classes=names)
    assert recipe.facts["classes"] == ["0", "1", "2"]
    assert np.array_equal(classes, np.where(GAP, 255, clean()[1]))


def test_a_value_that_lies_only_where_the_image_has_no_data_is_no_class():
    write_set(*UNLABELLED["declared in the image"])
    write_set("masks", picture(), with_gap(9, "u1"))
    assert read()[0].facts["classes"] == ["0", "1", "2"]


def test_objects_on_a_clear_background_are_refused_with_the_setting_that_keeps_it():
    write_set(*UNLABELLED["clear in a png"])
    write_set("masks", picture(), lambda _: ~GAP)
    with pytest.raises(DataError, match=r"25\.0% of the pixels are transparent.*no_data=off"):
        read()
    assert np.array_equal(read(no_data="off")[2][0], ~GAP)


def test_a_declared_value_that_is_also_a_class_is_asked_about():
    write_set("masks", tiff(0))
    with pytest.raises(DataError, match=r"declares 0 to be no data.*'floor'.*\n  ignore=0\n  no_data=images"):
        read(classes=["floor", "ball", "box"])
    assert np.array_equal(read(classes=["floor", "ball", "box"], no_data="images")[2], clean()[1])
    assert read(classes=["No Data", "ball", "box"])[0].facts["classes"] == ["ball", "box"]
    write_set("masks", tiff(0), np.sign)
    with pytest.raises(DataError, match="If it is a class, pass no_data=images"):
        read()


def test_negative_values_can_be_classes_of_their_own():
    write_set("masks", tiff(), lambda values: -values.astype("i2"))
    recipe, _, classes = read(classes={0: "floor", -1: "ball", -2.0: "box"})
    assert np.array_equal(classes, clean()[1])
    Path("new.tif").write_bytes(
        predicted_masks.encode_mask(classes[0], recipe.facts, ".tif", Path("data/images/0.png"))
    )
    assert np.array_equal(tifffile.imread("new.tif"), tifffile.imread("data/masks/0.tif"))


def test_an_older_run_reads_masks_as_it_was_trained_on_them():
    write_set("masks", tiff(0, bitspersample=2))
    write_set(*UNLABELLED["declared in the image"])
    recipe, _, classes = read(**{key: format_1_values("segment")[key] for key in ("no_data", "mask_values")})
    assert recipe.facts["classes"] == ["0", "85", "170"]
    assert np.array_equal(classes, clean()[1])
    spans = [[0, 0, 0], [1, 1, 1], [65535, 65535, 255]]
    legend = {"spans": spans, "unknown": "refuse", "is_coloured": False, "palette": None, "trusts_indices": False}
    write_set("masks", tiff(), lambda values: np.array([0, 1, -7], "i4")[values])
    info = {"recipe": "segment", "settings": {}, "facts": recipe.facts | {"legend": legend}}
    migrate_run_json({"format": 1, "info": info})
    older = Segment(recipe.settings, info["facts"], print)
    assert np.array_equal(decoded(older)[1], np.array([0, 1, 255])[clean()[1]])


@pytest.mark.slow
def test_no_data_stays_out_of_shares_scores_baselines_and_predictions(run):
    write_set("images", tiff(0, photometric="rgb"), lambda pixels: with_gap(0, "u2")(pixels | 1), range(8))
    write_set("masks", tiff(), numbers=range(8))
    for folder in ("images", "masks"):
        Path("data/val", folder).mkdir(parents=True)
        for number in (6, 7):
            Path(f"data/{folder}/{number}.tif").rename(f"data/val/{folder}/{number}.tif")
    run(*train("segment", "epochs=6", "lr=0.02"))
    run("predict", "run", "data/val/images", "--out", "new")
    truth = np.stack([scene(number)[1] for number in range(8)])[:, ~GAP]
    guess = np.stack([tifffile.imread(f"new/masks/{number}.tif") for number in (6, 7)])
    assert np.array_equal(guess == 255, [GAP, GAP])
    with tifffile.TiffFile("new/masks/6.tif") as file:
        assert (file.pages.first.nodata, file.pages.first.tags[33550].value) == (255, (10, 10, 0))
    assert np.array_equal([mask for _, mask in treadle.load("run").predict("data/val/images")], guess)
    facts = json.loads(Path("run/run.json").read_text())["info"]["facts"]
    assert any(finding.startswith("25.0% of the pixels have no data") for finding in facts["findings"])
    assert facts["shares"] == pytest.approx(np.bincount(truth[:6].ravel()) / truth[:6].size)
    truth = truth[6:].ravel()
    guess = guess[:, ~GAP]
    assert json.loads(run("evaluate", "run", "--json"))["miou"] == pytest.approx(
        jaccard_score(truth, guess.ravel(), average="macro")
    )
    trivial = json.loads(Path("run/scores.json").read_text())["trivial"]
    assert trivial["accuracy"] == pytest.approx(accuracy_score(truth, truth * 0))
    row = list(csv.reader(Path("new/shares.csv").read_text("utf-8-sig").splitlines()))[1]
    assert list(map(float, row[1:])) == pytest.approx(np.bincount(guess[0], minlength=3) / guess[0].size, abs=1e-6)


@pytest.mark.parametrize(
    ("write", "encode", "declared"),
    [
        (tiff(0), lambda values: values + 1, 0),
        (tiff(-9999), as_type("i2"), -9999),
        (tiff("nan"), as_type("f4"), 255),
        (tiff(colormap=COLOURMAP), as_type("u1"), 255),
        (tiff(), lambda values: np.sign(values) * np.uint8(255), 127),
        (tiff(), as_type(bool), 255),
        (tiff(), lambda values: np.array([(0, 0, 255), (0, 255, 0), (255, 0, 0)], "u1")[values], 127),
        (picture(), as_type("u1"), 255),
    ],
)
def test_a_predicted_file_declares_a_no_data_value_that_is_no_class(write, encode, declared):
    write_set("masks", write, encode)
    recipe, _, classes = read()
    marked = with_gap(255, "u1")(classes[0])
    path = Path(f"data/masks/0{recipe.facts['suffix']}")
    path.write_bytes(predicted_masks.encode_mask(marked, recipe.facts, path.suffix, Path("data/images/0.png")))
    if path.suffix == ".tif":
        with tifffile.TiffFile(path) as file:
            assert file.pages.first.nodata == declared
            assert (file.asarray()[GAP] == declared).all()
            assert (file.asarray()[~GAP] != declared).all()
    else:
        assert Image.open(path).info["transparency"] == declared
    assert np.array_equal(decoded(recipe)[1][0], marked)


@pytest.mark.parametrize(
    ("settings", "legend"),
    [
        ({"classes": {0.0: "Floor", "1.0": "soft toy", 2: " Soft\u00a0 Toy"}}, None),
        ({"classes": ["Floor ", "soft toy", "SOFT TOY"]}, None),
        ({}, "0.0,Floor\n1.0,soft toy\n2.0,Soft  toy\n-1,No data"),
        ({}, "0\u00a0Floor\n1 soft\u00a0toy\n2 soft toy\u200b\n"),
    ],
)
def test_class_names_are_one_however_they_are_spelled(settings, legend):
    scenes(COUNT)
    if legend:
        Path("data/classes.txt").write_text(legend, "utf-8")
    recipe, _, classes = read(mean_without=["floor"], class_weights={"Soft Toy ": 3}, **settings)
    assert (recipe.facts["classes"], recipe.facts["mean_without"]) == (["Floor", "soft toy"], ("Floor",))
    assert np.array_equal(classes, clean()[1] > 0)
    assert recipe._class_weights() == [1, 3]


def test_a_tables_groups_are_one_however_they_are_spelled():
    scenes(6)
    cells = ["Ann", "ANN ", "7", "7.0", "unknown", "NA"]
    rows = "".join(f"images/{n}.png,masks/{n}.png,{cell}\n" for n, cell in enumerate(cells))
    Path("data/pairs.csv").write_text(f"image,mask,Case ID\n{rows}")
    assert [pair.group for pair in read()[0].list_samples("data")] == ["Ann", "Ann", "7", "7", None, None]
