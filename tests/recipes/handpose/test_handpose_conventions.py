"""The same hands, saved in the ways that people and their cameras save them, and the published files of centres."""

import csv
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.io import savemat
from support.scenes import save, train
from support.subjects import hands

from treadle._builtin_recipes.handpose.listing import list_frames, list_frames_to_predict
from treadle._builtin_recipes.handpose.recipe import Handpose
from treadle._builtin_recipes.handpose.settings import HandposeSettings
from treadle._formats.unpacking import read_mat
from treadle._migration.settings import format_1_values
from treadle.errors import DataError

COUNT = 4
FORMER = format_1_values("handpose")


def listed(data="data", **settings):
    return list_frames(Path(data), HandposeSettings(**settings), lambda *_: None)[1]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The joints' names, the camera, the depth images, and x, y and z. The last joint of frame 1 is missing."""
    folder = tmp_path_factory.mktemp("hands") / "data"
    hands(COUNT, folder)
    header, *rows = csv.reader((folder / "joints.csv").read_text().splitlines())
    xyz = np.array([row[3:] for row in rows], float).reshape(COUNT, -1, 3)
    xyz[1, -1] = np.nan
    depths = [np.asarray(Image.open(folder / row[0])) for row in rows]
    return [name[:-2] for name in header[3::3]], np.loadtxt(folder / "intrinsics.txt"), depths, xyz


def write(clean, folder, depth=None, points=None, axes="xyz", missing=("",) * 3, heading="{}_{}", edit=str, **tiff):
    names, camera, depths, xyz = clean
    Path(folder).mkdir()
    np.savetxt(f"{folder}/intrinsics.txt", camera)
    values = xyz.copy()
    if axes != "xyz":
        values[..., :2] = xyz[..., :2] * camera[:2] / xyz[..., 2:] + camera[2:]
    values = points(values) if points else values
    rows = [["file", *(heading.format(name, axis) for name in names for axis in axes.lower())]]
    for number, (image, joints) in enumerate(zip(depths, values.tolist(), strict=True)):
        name = f"{number}.tif" if depth else f"{number}.png"
        if depth:
            tifffile.imwrite(f"{folder}/{name}", depth(image), **tiff)
        else:
            save(f"{folder}/{name}", image)
        rows.append([name, *(cell for joint in joints for cell in (missing if np.isnan(joint[0]) else joint))])
    Path(folder, "joints.csv").write_text(edit("\n".join(",".join(map(str, row)) for row in rows)), "utf-8")


def seen(folder, **settings):
    recipe = Handpose(HandposeSettings(image_size=32, **settings), None, lambda text: None)
    crops = recipe.make_dataset(recipe.list_samples(folder), augment=False)
    return recipe.facts["joints"], [crops[index] for index in range(len(crops))]


def metres(missing):
    return lambda depth: np.where(depth, depth / 1000, missing).astype(np.float32)


SAME = {
    "pixels": ({"axes": "uvd"}, {}),
    "joints in m": ({"points": lambda xyz: xyz / 1000, "heading": "{} {} (m)"}, {}),
    "joints in cm": ({"points": lambda xyz: xyz / 10}, {}),
    "pixels and m": ({"axes": "uvd", "points": lambda uvd: uvd / (1, 1, 1000)}, {}),
    "y up": ({"points": lambda xyz: xyz * (1, -1, 1)}, "camera"),
    "missing as 0": ({"missing": (0, 0, 0)}, {}),
    "missing as -1": ({"axes": "uvd", "missing": (-1, -1, -1)}, {}),
    "missing as 9999": ({"missing": (9999, 9999, 9999)}, {}),
    "missing with a depth": ({"axes": "uvd", "missing": (0, 0, 400)}, {}),
    "upper case": ({"edit": lambda text: text.replace("wrist", "WRIST").replace("_x", "\u00a0X")}, {}),
    "semicolons": ({"edit": lambda text: text.replace(",", ";").replace(".", ",").replace(",png", ".png")}, {}),
    "floats": ({"depth": np.float32}, {}),
    "32 bits": ({"depth": np.int32}, {}),
    "three bands": ({"depth": lambda depth: np.dstack([depth] * 3), "photometric": "rgb"}, {}),
    **{f"m with {missing}": ({"depth": metres(missing)}, {}) for missing in (0, np.nan, np.inf, -1, 9999)},
    "65535": ({"depth": lambda depth: np.where(depth, depth, 65535).astype(np.uint16)}, {}),
    "declared": ({"depth": lambda depth: np.maximum(depth, 99), "extratags": [(42113, "s", 0, "99")]}, {}),
    "eighths": ({"depth": lambda depth: depth * 8}, {"depth_unit": 0.125}),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", SAME)
def test_each_way_of_saving_gives_the_same_crops(clean, way):
    options, settings = SAME[way]
    write(clean, "clean")
    write(clean, "other", **options)
    if settings == "camera":
        settings = {"camera": tuple(clean[1] * (1, -1, 1, 1))}
    names, expected = seen("clean")
    found_names, actual = seen("other", **settings)
    assert found_names == names == clean[0]
    np.testing.assert_allclose([crop.truth for crop in expected], clean[3], atol=1e-3)
    np.testing.assert_allclose([crop.depth for crop in actual], [crop.depth for crop in expected], atol=1e-5)
    np.testing.assert_allclose([crop.joints for crop in actual], [crop.joints for crop in expected], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": lambda depth: depth * 8}, r"depth_unit \(0.125 would fit\)"),
        ({"depth": lambda depth: depth // 10}, r"depth_unit \(10 would fit\)"),
        ({"depth": lambda depth: np.float32(depth / depth.max() / 8)}, "depth_unit"),
        ({"points": lambda xyz: xyz * (1, -1, 1)}, "upside down"),
        ({"points": lambda xyz: xyz * (1, -1, -1)}, "in front of the camera"),
        ({"axes": "XYZ"}, "x and y are pixels"),
        ({"axes": "uvd", "points": lambda uvd: uvd[..., [1, 0, 2]]}, "rows and columns are swapped"),
        ({"axes": "uvd", "points": lambda uvd: uvd / (320, 240, 1)}, "shares of the image"),
        ({"edit": lambda text: text.replace("thumb_1", "Wrist")}, "wrist has a second x"),
    ],
)
def test_a_way_that_cannot_be_known_is_refused_with_its_cause(clean, options, message):
    write(clean, "data", **options)
    with pytest.raises(DataError, match=message):
        seen("data")


def test_former_values_read_as_the_first_release_did(clean):
    write(clean, "data", axes="uvd", points=lambda uvd: uvd / (1, 1, 1000), missing=(0, 0, 400))
    frames = listed(**FORMER)
    assert (frames[0].uvd[0, 2], frames[1].uvd[-1].tolist()) == (clean[3][0, 0, 2] / 1000, [0, 0, 400])


def test_tables_may_order_their_joints_and_spell_their_subjects_and_flags_differently():
    Path("data").mkdir()
    Path("data/a.csv").write_text("file,subject id,a_u,a_v,a_d,b_u,b_v,b_d\n1.png,Ann Lee,1,2,300,4,5,600")
    rows = ["2.png,ANN  LEE,4,5,600,1,2,300,N", "3.png,7.0,4,5,600,1,2,300,1.0", "4.png,unknown,4,5,600,1,2,300,"]
    Path("data/b.csv").write_text("\n".join(["file,Subject,B_u,B_v,B_d,A_u,A_v,A_d,B_vis", *rows]))
    frames = listed(camera=(99, 99, 0, 0), test_subject="ann lee")
    assert [frame.uvd.tolist() for frame in frames] == [[[1, 2, 300], [4, 5, 600]]] * 4
    assert [(frame.group, frame.split) for frame in frames] == [*[("Ann Lee", "test")] * 2, ("7", None), (None, None)]
    assert [frame.visible[1] for frame in frames] == [True, False, True, True]
    Path("data/b.csv").write_text(Path("data/b.csv").read_text() + "partly")
    with pytest.raises(DataError, match="line 4: 'partly' does not say whether a joint is visible"):
        listed(camera=(99, 99, 0, 0))


def msra():
    """V2V-PoseNet keeps MSRA's x and y for its centres, and negates z."""
    centres = {}
    for subject in range(3):
        for index, gesture in enumerate(["1", "IP", "T", "TIP"]):
            Path(f"data/P{subject}/{gesture}").mkdir(parents=True)
            Path(f"data/P{subject}/{gesture}/joint.txt").write_text("1\n" + f"{subject} {60 + index} -300 " * 21)
            centres[subject] = centres.get(subject, "") + f"{subject} {60 + index} 300\n"
    for subject, lines in centres.items():
        Path(f"data/center_test_{subject}_refined.txt").write_text(lines)
        others = "".join(centres[other] for other in centres if other != subject)
        Path(f"data/center_train_{subject}_refined.txt").write_text(others)
    Path("all.txt").write_text("".join(centres.values()))


@pytest.mark.parametrize("settings", [{}, {"test_subject": "P1"}, {"test_subject": "p2"}, {"centres": "all.txt"}])
def test_msras_published_centres_lie_on_its_joints(settings):
    msra()
    frames = listed(**settings)
    np.testing.assert_allclose([frame.centre for frame in frames], [frame.uvd[0] for frame in frames])
    assert frames[0].centre == pytest.approx((160, 120 - 241.42 * 60 / 300, 300))


def test_a_stored_run_keeps_its_msra_centres():
    msra()
    assert listed(**FORMER)[0].centre is None
    assert listed(**FORMER, centres="all.txt")[0].centre[1] == pytest.approx(120 + 241.42 * 60 / 300)


def test_msras_joints_need_no_count_above_them():
    Path("data/P0/1").mkdir(parents=True)
    Path("data/P0/1/joint.txt").write_text("1 2 -300 " * 21 + "\n" + "1 2 -400 " * 20 + "0 0 0")
    first, second = listed()
    assert (first.name, first.uvd[0, 2]) == ("P0/1/000000_depth.bin", 300)
    assert np.isnan(second.uvd[20]).all()


@pytest.mark.parametrize("distances", [[301, 302, 303, 304, 305], [302, 304]])
@pytest.mark.parametrize("published", [None, "data/center_train_refined.txt"])
def test_icvls_centres_may_cover_its_rotated_copies(distances, published):
    names = ["90/a/0.png", "a/0.png", "-22-5/a/1.png", "a/1.png", "45/a/1.png"]
    Path("data").mkdir()
    Path("data/labels.txt").write_text("".join(f"{name} {'160 120 350 ' * 16}\n" for name in names))
    Path("data/test_seq_1.txt").write_text(f"test_seq_1/0.png {'160 120 350 ' * 16}")
    Path("data/center_train_refined.txt").write_text("".join(f"0 0 {distance}\n" for distance in distances))
    facts = {"joints": range(16)}
    for frames in (
        listed(centres=published),
        list_frames_to_predict(["data"], HandposeSettings(centres=published), facts),
    ):
        assert [frame.centre for frame in frames] == [(160, 120, 302), (160, 120, 304), None]
    Path("data/center_train_refined.txt").write_text("0 0 300\n" * 4)
    with pytest.raises(DataError, match="has 4 centres for"):
        listed(centres=published)


def bumps(seed):
    """A patch of random heights, half a metre from the camera."""
    return np.pad(np.random.default_rng(seed).integers(450, 550, (6, 6)).repeat(8, 0).repeat(8, 1), 8).astype(np.uint16)


def as_nyu():
    for split, first in (("train", 0), ("test", 6)):
        for number in range(6):
            bands = [np.zeros((64, 64)), *np.divmod(bumps(first + number), 256)]
            save(f"data/{split}/depth_1_{number + 1:07d}.png", np.dstack(bands).astype(np.uint8))
        savemat(f"data/{split}/joint_data.mat", {"joint_uvd": np.tile([32.0, 32, 500], (3, 6, 36, 1))})


def as_icvl():
    files = {"Training/labels.txt": ["201403121135", "201403121137"]}
    files |= {f"Testing/test_seq_{number}.txt": [f"test_seq_{number}"] for number in (1, 2)}
    seeds = iter(range(12))
    for file, folders in files.items():
        names = [f"{folder}/image_{number:04d}.png" for folder in folders for number in range(3)]
        for name in names:
            save(Path("data", file).parent / "Depth" / name, bumps(next(seeds)))
        Path("data", file).write_text("".join(f"{name} {'32 32 500 ' * 16}\n" for name in names))


def as_msra():
    for subject in range(3):
        folder = Path(f"data/P{subject}/1")
        folder.mkdir(parents=True)
        (folder / "joint.txt").write_text("6\n" + f"{'0 0 -500 ' * 21}\n" * 6)
        for number in range(6):
            header = struct.pack("<6i", 320, 240, 128, 88, 192, 152)
            (folder / f"{number:06d}_depth.bin").write_bytes(header + bumps(6 * subject + number).astype("<f4").data)


@pytest.mark.parametrize(("write", "settings"), [(as_nyu, {}), (as_icvl, {}), (as_msra, {"test_subject": "P1"})])
def test_a_benchmarks_own_split_is_kept(write, settings):
    write()
    sets = Handpose(HandposeSettings(**settings), None, lambda text: None).read(Path("data"))
    groups = {split: {frame.group for frame in part.samples} for split, part in sets.items()}
    assert len(sets["test"]) == 6
    assert not groups["test"] & (groups["train"] | groups["val"])


@pytest.mark.slow
def test_data_without_signal_scores_at_chance_though_every_sample_has_copies(run):
    rng = np.random.default_rng(0)
    rows = ["file,tip_u,tip_v,tip_d"]
    for seed in range(14):
        depth = bumps(seed)
        noisy = np.where(depth, depth + rng.normal(0, 2, depth.shape), 0).astype(np.uint16)
        for copy, image in enumerate([depth, depth, noisy]):
            save(f"data/{seed}-{copy}.png", image)
            rows.append(f"{seed}-{copy}.png,32,32,{440 + 120 * (seed % 2)}")
    Path("data/joints.csv").write_text("\n".join(rows))
    plain = "camera=120,120,32,32", "rotate=0", "zoom_share=0", "shift_mm=0", "drop=0"
    errors = {}
    for copies in ("near", "ignore"):
        settings = "epochs=8", "validate_every=8", "lr=0.01", "val_share=0.3", f"copies={copies}"
        run(*train("handpose", *settings, *plain, out=copies))
        errors[copies] = json.loads(Path(copies, "scores.json").read_text())["scores"]["error_mm"]
    held_out = json.loads(Path("near/run.json").read_text())["info"]["facts"]["held_out"]
    assert len(held_out) == 3 * len({name.partition("-")[0] for name in held_out})
    assert errors["near"] > 40  # any guess is 60 mm off on average
    assert errors["ignore"] < 30, "the test could not have seen a leak"


def test_a_small_mat_file_may_not_unpack_to_a_large_one():
    savemat("a.mat", {"joint_uvd": np.zeros((1, 70_000, 36, 3), np.uint8)}, do_compression=True)
    with pytest.raises(DataError, match=r"a\.mat has .* would unpack to at least 60 MB. The limit is"):
        read_mat(Path("a.mat"), "joint_uvd")
    savemat("a.mat", {"joint_uvd": np.zeros((1, 1))})
    plain = Path("a.mat").read_bytes()
    packed = zlib.compress(plain[128:] + bytes(51_000_000), 9)  # more than its shape declares
    Path("a.mat").write_bytes(plain[:128] + struct.pack("=II", 15, len(packed)) + packed)
    with pytest.raises(DataError, match="would unpack to"):
        read_mat(Path("a.mat"), "joint_uvd")
