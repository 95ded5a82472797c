"""Images and masks, laid out and encoded as people do."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.paths import SHARED_DATA
from support.scenes import LEGEND, needs_shared, save, scene, scenes, with_palette

import treadle
from treadle._builtin_recipes.segment.listing import list_pairs
from treadle._builtin_recipes.segment.recipe import Segment
from treadle._builtin_recipes.segment.settings import SegmentSettings
from treadle._commands import config
from treadle.errors import DataError, SettingError

ISPRS = np.array(
    [(0, 0, 0), (255, 255, 255), (0, 0, 255), (0, 255, 255), (0, 255, 0), (255, 255, 0), (255, 0, 0)], "u1"
)


def read(data="data", **settings):
    """The job, its data sets, and what it said."""
    messages = []
    recipe = Segment(SegmentSettings(**{"image_size": 32, "scale": 1} | settings), None, messages.append)
    return recipe, recipe.read(Path(data)), "\n".join(messages)


def classes_in(recipe, name="images/0.png"):
    pair = next(pair for pair in recipe.list_samples("data") if pair.name == name)
    return recipe.make_dataset([pair], augment=False)[0][1].numpy()


def listed(data="data", **settings):
    reports = {}
    pairs = list_pairs(
        Path(data), SegmentSettings(**settings), lambda what, items: items and reports.update({what: items})
    )
    return pairs, reports


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Images/a{}.JPG", "Labels/a{}_label.PNG"),
        ("train/{}.png", "trainannot/{}.png"),
        ("train/f{}.png", "train_labels/f{}_L.png"),
        ("f{}.png", "f{}_mask.png"),
        ("segmentation/f{}.png", "segmentation/f{}_mask.png"),
        ("f{}_sat.jpg", "f{}_mask.png"),
        ("all/image_{}.png", "all/mask_{}.png"),
        ("img_dir/train/{}.png", "ann_dir/train/{}.png"),
        ("PNGImages/Fudan{}.png", "PedMasks/Fudan{}_mask.png"),
        ("images/{}_training.tif", "1st_manual/{}_manual1.gif"),
        ("photos/{}.jpg", "ground truth/{}.jpg.png"),
        ("leftImg8bit/train/ulm/ulm_{}_leftImg8bit.png", "gtFine/train/ulm/ulm_{}_gtFine_labelIds.png"),
        ("Tile {}/images/a.jpg", "Tile {}/masks/a.png"),
        ("images/p{}_L.png", "masks/p{}_L.png"),
        ("images/face_mask_{}.jpg", "mask_images/face_mask_{}.png"),
        ("imagesTr/case_{}_0000.png", "labelsTr/case_{}.png"),
        ("01/t{}.tif", "01_GT/SEG/man_seg{}.tif"),
        ("case{}/image.png", "case{}/mask.png"),
        ("images/é {}.png", "masks/e\u0301 {}.png"),
    ],
)
def test_pairs_are_found_by_name(image, mask):
    scenes(12, f"data/{image}", f"data/{mask}")
    for litter in ("Thumbs.db", "README.md", "._0.png", "__MACOSX/masks/0.png", ".ipynb_checkpoints/0.png"):
        Path("data", litter).parent.mkdir(parents=True, exist_ok=True)
        Path("data", litter).write_bytes(b"litter")
    pairs, reports = listed()
    assert {(pair.image, pair.mask) for pair in pairs} == {
        (Path("data", image.format(n)), Path("data", mask.format(n))) for n in range(12)
    }
    assert not reports


def test_a_missing_mask_is_not_made_up_from_another_tile_or_split():
    for folder in ("Tile 1", "Tile 2", "test"):
        scenes(3, f"data/{folder}/images/{{}}.png", f"data/{folder}/masks/{{}}.png")
    for gone in ("Tile 1/masks/0", "Tile 2/images/0", "test/images/0", "test/masks/0", "test/masks/1"):
        Path(f"data/{gone}.png").unlink()
    pairs, reports = listed()
    assert all(pair.image.parent.parent == pair.mask.parent.parent for pair in pairs)
    assert [[Path(name).as_posix() for name in names] for names in reports.values()] == [
        ["data/Tile 1/images/0.png", "data/test/images/1.png"],
        ["data/Tile 2/masks/0.png"],
    ]


def test_two_kinds_of_mask_are_asked_about_and_the_answer_works():
    scenes(3)
    scenes(3, mask="data/labels/{}.png")
    with pytest.raises(DataError, match="Say which are the masks") as error:
        listed()
    pairs, _ = listed(masks=str(error.value).split("'")[-2])
    assert [pair.mask.parent.name for pair in pairs] == ["labels"] * 3


def test_pascal_voc():
    scenes(6, "data/VOC2012/JPEGImages/2007_{}.jpg", "data/VOC2012/SegmentationClass/2007_{}.png")
    scenes(6, "data/VOC2012/JPEGImages/2007_{}.jpg", "data/VOC2012/SegmentationObject/2007_{}.png")
    lists = {"Segmentation/train": "0 1 2", "Segmentation/val": "3 4", "Segmentation/trainval": "0", "Main/val": "9"}
    for name, numbers in lists.items():
        Path("data/VOC2012/ImageSets", name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"data/VOC2012/ImageSets/{name}.txt").write_text("".join(f"2007_{n}\r\n" for n in numbers.split()))
    pairs, reports = listed()
    assert [(pair.mask.parent.name, pair.split) for pair in pairs] == [
        ("SegmentationClass", split) for split in ["train"] * 3 + ["val"] * 2
    ]
    assert [Path(name).name for (name,) in reports.values()] == ["2007_5.jpg"]


def test_lists_with_paths_from_another_machine():
    scenes(3, "data/a b/{}.png", "data/c/{}.png")
    Path("data/train.txt").write_text("/x/a b/0.png /x/c/0.png\n\nD:\\x\\a b\\1.png\tD:\\x\\c\\1.png\n")
    Path("data/val.txt").write_text("a b/2.png,c/2.png")
    expected = [(f"a b/{n}.png", Path(f"data/c/{n}.png"), split) for n, split in enumerate(["train", "train", "val"])]
    assert [(pair.name, pair.mask, pair.split) for pair in listed()[0]] == expected
    assert len(listed("data/train.txt")[0]) == 2
    Path("data/c/2.png").unlink()
    with pytest.raises(DataError, match=r"c.2\.png cannot be read"):  # and the image of that name is no mask
        read()
    assert "1 unusable, skipped" in read(skip_bad=True)[2]


def test_lists_and_tables_give_their_splits_and_say_what_they_leave_out():
    def splits(data="data"):
        pairs, reports = listed(data)
        return [pair.split for pair in pairs], [len(names) for names in reports.values()]

    scenes(5, "data/train_images/a_{}.png", "data/train_masks/a_{}.png")
    Path("data/trainval.txt").write_text("a_0 1 1\na_1 1 1")
    Path("data/test.txt").write_text("a_2 1 1\na_9 1 1")
    assert splits() == (["test", "train", "train"], [1, 2])
    assert splits("data/trainval.txt")[0] == ["train"] * 2
    for split, numbers in (("train", "012"), ("val", "3")):
        rows = "".join(f"train_images/a_{n}.png,train_masks/a_{n}.png\n" for n in numbers)
        Path(f"data/{split}.csv").write_text(f"image,mask\n{rows}")
    assert splits() == (["train"] * 3 + ["val"], [1])


@pytest.mark.parametrize(("named_splits", "splits"), [(True, ["test", "train"]), (False, [None, None])])
def test_folders_give_their_splits_also_under_a_table(named_splits, splits):
    for folder in ("TEST", "train_val"):
        scenes(1, f"data/{folder}/images/{{}}.png", f"data/{folder}/masks/{{}}.png")
    assert [pair.split for pair in listed(named_splits=named_splits)[0]] == splits
    Path("data/all.csv").write_text(
        "image,mask\n" + "".join(f"{f}/images/0.png,{f}/masks/0.png\n" for f in ("TEST", "train_val"))
    )
    assert [pair.split for pair in listed(named_splits=named_splits)[0]] == splits


def test_a_second_set_of_masks_under_looser_names_is_asked_about():
    for mask in ("1st_manual/{}_manual1.gif", "mask/{}_training_mask.gif"):
        scenes(4, "data/images/{}_training.tif", f"data/{mask}")
    with pytest.raises(DataError, match="Say which are the masks"):
        listed()
    assert {pair.mask.parent.name for pair in listed(masks="1st_manual")[0]} == {"1st_manual"}


def test_a_folder_with_masks_of_its_own_borrows_none():
    for animal in ("cats", "dogs"):
        scenes(3, f"data/images/{animal}/{{}}.png", f"data/masks/{animal}/{{}}.png")
    Path("data/masks/cats/2.png").unlink()
    Path("data/images/dogs/2.png").unlink()
    assert len(listed()[0]) == 4


def test_binary_masks_never_lose_their_objects_in_silence():
    scenes(encode=lambda classes: np.sign(classes) * np.uint8(255))
    assert read(classes=["floor", "toy"])[0].facts["classes"] == ["floor", "toy"]
    save("data/masks/0.png", np.sign(scene(0)[1]))
    with pytest.raises(DataError, match="Say what 255 is"):
        read()


def test_indices_are_trusted_when_the_user_says_so():
    scenes(encode=lambda classes: with_palette(classes, LEGEND))
    recipe, _, _ = read(palette="indices")
    save("data/masks/0.png", with_palette(scene(0)[1], LEGEND[::-1]))
    assert np.array_equal(classes_in(recipe), scene(0)[1])


def test_a_table_gives_splits_and_groups():
    scenes(8, "data/a/{}.png", "data/b/{}.png")
    rows = "".join(f"a/{n}.png;b/{n}.png;p{n // 2}\n" for n in range(8))
    Path("data/pairs.csv").write_text(f"Our scans\nImage;Mask;Patient\n{rows}", "utf-8-sig")
    _, sets, _ = read(test_share=0.25)
    groups = [{pair.group for pair in sets[split].samples} for split in ("train", "val", "test")]
    assert (list(map(len, groups)), len(set().union(*groups))) == ([2, 1, 1], 4)


def shuffled_palette(classes):
    order = np.random.default_rng(int(classes.sum())).permutation(3)
    return with_palette(order[classes].astype(np.uint8), LEGEND[np.argsort(order)])


@pytest.mark.parametrize(
    ("encode", "names"),
    [
        (lambda classes: classes, ["0", "1", "2"]),
        (lambda classes: np.array([0, 300, 40000], np.uint16)[classes], ["0", "300", "40000"]),
        (lambda classes: np.dstack([classes] * 3), ["0", "1", "2"]),
        (lambda classes: with_palette(classes, LEGEND), ["0", "1", "2"]),
        (lambda classes: with_palette(classes, [(9, 9, 9)] * 3), ["0", "1", "2"]),
        (lambda classes: LEGEND[[0, 2, 1]][classes], ["#3c1098", "#6ec1e4", "#8429f6"]),
        (lambda classes: shuffled_palette(np.array([0, 2, 1])[classes]), ["#3c1098", "#6ec1e4", "#8429f6"]),
        (
            lambda classes: np.array([(9, 9, 9, 0), (0, 0, 1, 255), (0, 1, 0, 255)], np.uint8)[classes],
            ["#000000", "#000001", "#000100"],
        ),
    ],
)
def test_each_encoding_gives_the_same_classes(encode, names):
    scenes(encode=encode)
    recipe, _, messages = read()
    assert (recipe.facts["classes"], "With no legend" in messages) == (names, True)
    assert np.array_equal(classes_in(recipe), scene(0)[1])


def test_palette_ids_survive_a_resize_and_255_is_ignored():
    scenes(encode=lambda classes: with_palette(np.where(np.arange(48) < 9, 255, classes).astype("u1"), LEGEND))
    recipe, sets, messages = read(scale=0.6, zoom=2)
    treadle.seed(0)
    assert recipe.facts["classes"] == ["0", "1", "2"]
    assert "Ignored as unlabelled: 255" in messages
    assert {int(value) for n in range(9) for value in sets["train"][n][1].unique()} == {0, 1, 2, 255}


def test_palettes_that_could_be_either_are_asked_about():
    rng = np.random.default_rng(0)
    scenes(encode=lambda classes: with_palette(classes, rng.integers(0, 255, (3, 3))))
    with pytest.raises(DataError, match=r"masks.0\.png and another in .*\n  palette=indices"):
        read()
    assert np.array_equal(classes_in(read(palette="indices")[0]), scene(0)[1])


def test_a_reordered_palette_in_new_data_is_read_by_its_colours():
    scenes(encode=lambda classes: with_palette(classes, LEGEND))
    recipe, _, _ = read()
    save("data/masks/0.png", with_palette(2 - scene(0)[1], LEGEND[::-1]))
    assert np.array_equal(classes_in(recipe), scene(0)[1])


@pytest.mark.parametrize(("suffix", "least"), [("png", 1), ("jpg", 0.995)])
def test_in_a_binary_mask_255_is_the_object(suffix, least):
    scenes(mask=f"data/masks/{{}}.{suffix}", encode=lambda classes: (classes == 1).astype(np.uint8) * 255)
    recipe, _, _ = read()
    assert len(recipe.facts["classes"]) == 2
    assert (classes_in(recipe) == (scene(0)[1] == 1)).mean() >= least


def test_too_many_colours_are_refused_with_settings_that_work():
    noise = np.random.default_rng(0)
    scenes(encode=lambda c: LEGEND[c] + noise.integers(0, 9, (40, 48, 3), np.uint8) * (noise.random((40, 48, 1)) < 0.2))
    with pytest.raises(DataError, match=r"too many values or colours to be labels: data.masks") as error:
        read()
    Path("pasted.yaml").write_text(str(error.value).partition("\n")[2])
    recipe = Segment(config.for_training("pasted.yaml", "data", {}).settings, None, print)
    recipe.read(Path("data"))
    assert np.array_equal(np.array([0, 2, 1])[classes_in(recipe)], scene(0)[1])


def test_classes_can_be_named_merged_and_ignored():
    scenes(encode=lambda classes: classes * 3)
    recipe, _, _ = read(classes={0: "floor", "1-5": "toy", 6: "toy"})
    assert np.array_equal(classes_in(recipe), scene(0)[1] > 0)
    recipe, _, _ = read(classes={0: "floor", 3: "ball"}, unknown="ignore")
    assert np.array_equal(classes_in(recipe), np.array([0, 1, 255])[scene(0)[1]])
    with pytest.raises(DataError, match=r"masks.0\.png has 6, which no class stands for"):
        read(classes={0: "floor", 3: "ball"})
    scenes(encode=lambda classes: LEGEND[classes])
    recipe, _, _ = read(classes={"#3C1098": "floor", (132, 41, 246): "ball"}, ignore=[[110, 193, 228]])
    assert np.array_equal(classes_in(recipe), np.array([0, 1, 255])[scene(0)[1]])
    with pytest.raises(SettingError, match="These masks hold colours"):
        read(classes=["floor", "ball", "box"])


@pytest.mark.parametrize(
    ("name", "text", "is_coloured"),
    [
        ("class_dict.csv", "name, r, g, b\nfloor, 60, 16, 152\nred ball,132,41,246\nbox,110,193,228", True),
        ("labelmap.txt", "# label:color_rgb:parts\nfloor:60,16,152::\nred ball:132,41,246::\nbox:110,193,228::", True),
        ("label_colors.txt", "60 16 152\tfloor\n132 41 246\tred ball\n110 193 228 box\n0 0 0\tVoid", True),
        ("classes.json", '{"floor": [60, 16, 152], "red ball": "#8429F6", "box": [110, 193, 228]}', True),
        ("class_dict.csv", '"B";"G";"R";"Name"\n152.0;16;60;floor\n246;41;132;red ball\n228;193;110;box', True),
        ("classes.txt", "floor 0\nred ball 1\nbox 2", False),
        ("train/_classes.csv", "0, floor\n1, red ball\n2, box", False),
        ("classes.txt", "floor\nred ball\nbox\n", False),
        ("_classes.csv", "Pixel Value, Class\n0, floor\n1, red ball\n2, box", False),
        ("classes.json", '{"classes": [{"title": "floor"}, {"title": "red ball"}, {"title": "box"}]}', False),
    ],
)
def test_a_legend_file_names_the_classes(name, text, is_coloured):
    scenes(encode=lambda classes: LEGEND[classes] if is_coloured else classes)
    Path("data", name).parent.mkdir(exist_ok=True)
    Path("data", name).write_text(text)
    recipe, _, _ = read()
    assert recipe.facts["classes"] == ["floor", "red ball", "box"]
    assert np.array_equal(classes_in(recipe), scene(0)[1])


def test_a_legend_files_ids_come_before_its_order():
    scenes()
    Path("data/classes.json").write_text(json.dumps([{"id": n, "name": "abc"[n]} for n in (2, 0, 1)]))
    recipe, _, _ = read()
    assert np.array_equal(np.array(recipe.facts["classes"])[classes_in(recipe)], np.array([*"abc"])[scene(0)[1]])


def test_a_legend_file_with_other_colours_is_passed_over():
    scenes(encode=lambda classes: LEGEND[classes])
    Path("data/classes.json").write_text(json.dumps([{"title": t, "color": f"#50e3c{n}"} for n, t in enumerate("abc")]))
    assert "classes.json does not list what the masks hold" in read()[2]


def test_what_a_turn_or_a_small_image_adds_is_ignored():
    scenes(encode=lambda classes: classes // 2 + 1)
    _, sets, _ = read(image_size=96, rotate=45, zoom=1)
    treadle.seed(0)
    for index in range(9):
        classes = sets["train"][index][1]
        assert abs(int((classes != 255).sum()) - 48 * 40) < 48 * 40 * 0.2


def test_a_mask_stays_on_its_image_through_every_augmentation():
    scenes()
    _, sets, _ = read(scale=1.5, rotate=30, any_way_up=True, colour=0)
    treadle.seed(0)
    pairs = [sets["train"][index % 9] for index in range(60)]
    images, classes = (np.stack(column) for column in zip(*pairs, strict=True))
    assert ((images[..., 0] > 140) == (classes == 1))[classes != 255].mean() > 0.99


def test_a_turned_photo_needs_an_upright_mask():
    scenes(image="data/images/{}.jpg")
    pixels, classes = scene(0)
    exif = Image.Exif()
    exif[0x0112] = 6
    save("data/images/0.jpg", np.rot90(pixels), exif=exif, quality=95)
    recipe, _, _ = read()
    assert ((recipe.open_image(recipe.list_samples("data")[0])[..., 0] > 140) == (classes == 1)).mean() > 0.98
    save("data/masks/0.png", np.rot90(classes))
    with pytest.raises(DataError, match=r"0\.png is 40 x 48, but its image .* is 48 x 40.*EXIF"):
        read()


def test_potsdam_and_vaihingen_have_their_splits_and_classes():
    for tile in ("2_10", "2_11", "3_12", "2_13"):
        pixels = scene(int(tile.replace("_", "")))[0]
        classes = scene(0)[1]
        save(f"data/2_Ortho_RGB/top_potsdam_{tile}_RGB.tif", pixels)
        save(f"data/3_Ortho_IRRG/top_potsdam_{tile}_IRRG.tif", pixels)
        save(f"data/5_Labels_all/top_potsdam_{tile}_label.tif", ISPRS[classes + 4] // 3 * 3 - (ISPRS[classes + 4] > 0))
        save(f"data/eroded/top_potsdam_{tile}_label_noBoundary.tif", ISPRS[classes * 3])
    recipe, sets, _ = read()
    assert [pair.mask.name for pair in sets["test"].samples] == ["top_potsdam_2_13_label_noBoundary.tif"]
    assert {pair.image.stem[-4:] for pair in sets["train"].samples} == {"_RGB"}
    assert np.array_equal(sets["val"][0][1], classes + 3)
    assert np.array_equal(sets["test"][0][1], np.array([255, 2, 5])[classes])
    assert recipe.facts["mean_without"] == ("clutter",)
    assert {pair.image.stem[-4:] for pair in listed(images="*_IRRG.tif")[0]} == {"IRRG"}
    for area in (1, 2, 3, 4):
        save(f"other/top/top_mosaic_09cm_area{area}.tif", pixels)
        save(f"other/gts_for_participants/top_mosaic_09cm_area{area}.tif", ISPRS[classes + 1])
    assert [pair.split for pair in listed("other")[0]] == ["train", "test", "train", "test"]


def test_one_tile_is_cut_into_its_splits():
    scenes(1)
    _, sets, _ = read(test_share=0.25, val_share=1 / 3)
    whole = np.hstack([scene(0)[1][:, :24], sets["val"][0][1], sets["test"][0][1]])
    assert np.array_equal(whole, scene(0)[1])
    assert sets["train"].samples[0].columns == pytest.approx((0, 0.5))


def test_an_image_with_other_bands_is_named():
    scenes(image="data/images/{}.tif")
    tifffile.imwrite("data/images/3.tif", np.ones((40, 48, 5), "u1"), photometric="minisblack", planarconfig="contig")
    with pytest.raises(DataError, match=r"3\.tif has 5 band"):
        read()


def test_the_scale_follows_the_thinnest_class():
    classes = np.zeros((600, 800), np.uint8)
    classes[100:500, 200:600] = 1
    for number in range(3):
        save(f"data/images/{number}.png", classes + number)
        save(f"data/masks/{number}.png", classes)
    assert read(scale=None, image_size=128)[0].facts["scale"] == 0.21
    classes[:, 20:23] = 2
    save("data/masks/0.png", classes)
    assert read(scale=None, image_size=128)[0].facts["scale"] == 1


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    ("data", "classes", "images"),
    [("formats/isprs-potsdam", 6, 1), ("formats/isprs-vaihingen", 6, 1), ("camvid", 12, 164)],
)
def test_real_sets_load(data, classes, images):
    recipe, sets, _ = read(SHARED_DATA / data)
    assert len(recipe.facts["classes"]) == classes
    assert len({pair.name for dataset in sets.values() for pair in dataset.samples}) == images


@pytest.mark.slow
@needs_shared
def test_dubais_palette_masks_are_read_by_their_colours_and_its_tiles_kept_apart():
    recipe, sets, _ = read(SHARED_DATA / "dubai")
    pair = next(pair for pair in recipe.list_samples(str(SHARED_DATA / "dubai")) if pair.group == "Tile 2")
    colours = np.array([*recipe.legend_colours().values()])[recipe.make_dataset([pair], augment=False)[0][1]]
    assert np.array_equal(colours, Image.open(pair.mask).convert("RGB"))
    assert not {pair.group for pair in sets["train"].samples} & {pair.group for pair in sets["val"].samples}


def test_a_legend_may_have_spaces_accents_from_a_mac_and_ids_with_a_point():
    scenes(4)
    classes = [{"name": " sky ", "id": 0.0}, {"name": "fore\u0302t", "id": 1.0}, {"id": 2.0}]
    Path("data/classes.json").write_text(json.dumps(classes))
    assert read()[0].facts["classes"] == ["sky", "forêt", "2"]
