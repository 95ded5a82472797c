"""The handpose recipe: depth frames, crops, benchmarks' files, scores and the command."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat
from support.paths import SHARED_DATA
from support.scenes import needs_shared, save, train
from support.subjects import hands
from torch.utils.data import default_collate

import treadle
from treadle._builtin_recipes.handpose import benchmarks, network, skeletons
from treadle._builtin_recipes.handpose.cropping import Cube, HandCentre
from treadle._builtin_recipes.handpose.dataset import Crops
from treadle._builtin_recipes.handpose.frame import Camera, DepthDecoder
from treadle._builtin_recipes.handpose.listing import list_frames
from treadle._builtin_recipes.handpose.objective import objective
from treadle._builtin_recipes.handpose.recordings import camera_of
from treadle._builtin_recipes.handpose.scores import JointError, Success
from treadle._builtin_recipes.handpose.settings import HandposeSettings
from treadle._vision.cache import ImageCache
from treadle.errors import DataError, SettingError


def listed(data="data", **settings):
    return list_frames(Path(data), HandposeSettings(**settings), lambda *_: None)[1]


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(("method", "error"), [("CVPR14", 12.578), ("NEUCOM18", 6.791), ("CVPR18", 6.284)])
def test_published_errors_on_icvl(method, error):
    frames = listed(SHARED_DATA / "formats/icvl-oracle")
    (file,) = (SHARED_DATA / "formats/icvl-oracle/results").glob(f"{method}*")
    predicted = np.array([values.reshape(16, 3) for _, values in benchmarks.read_numbers(file, 48)])
    output, truth = (
        torch.tensor(frames[0].camera.to_xyz(uvd)).float() for uvd in (predicted, np.array([f.uvd for f in frames]))
    )
    assert (len(frames), round(JointError(skeletons.ICVL)(output, truth), 3)) == (1596, error)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(("data", "count"), [("depth-hand", 35), ("nyu-frame", 1)])
def test_real_hands_are_found_from_depth_alone(data, count):
    frames = listed(SHARED_DATA / "formats" / data)
    assert len(frames) == count
    for frame in frames:
        offsets = frame.camera.to_xyz(frame.uvd) - frame.camera.to_xyz(HandCentre(frame.camera)(frame.image))
        assert np.linalg.norm(offsets.mean(0)) < 45
        assert np.abs(offsets).max() < 140


@given(
    centre=st.tuples(st.floats(0, 640), st.floats(0, 480), st.floats(200, 2000)),
    side=st.floats(100, 400),
    degrees=st.floats(-180, 180),
)
def test_crop_and_uncrop_are_inverse(centre, side, degrees):
    cube = Cube.around(np.array(centre), side, benchmarks.NYU_CAMERA, 128, degrees)
    uvd = np.array([centre, (5, 400, 333)])
    assert np.column_stack([cube.to_crop(uvd), [1, 1]]) @ cube.to_frame_matrix().T == pytest.approx(uvd, abs=1e-6)
    assert cube.to_crop(uvd)[0] == pytest.approx([63.5, 63.5, 0], abs=1e-6)


def test_a_crop_is_a_cube_and_all_else_is_background():
    depth = np.full((100, 100), 500, np.uint16)
    depth[50, 48:53] = [0, 300, 450, 590, 40000]
    cube = Cube.around(np.array([50, 50, 500]), 200, Camera(12.5, -12.5, 0, 0), 5)  # five pixels across
    assert cube.crop(depth, 5)[2].tolist() == pytest.approx([1, 1, -0.5, 0.9, 1])
    assert Cube.around(np.array([0, 0, 500]), 200, Camera(12.5, 12.5, 0, 0), 5).crop(depth, 5)[2].tolist() == [
        1,
        1,
        0,
        0,
        0,
    ]


def test_under_any_augmentation_joints_stay_on_the_hand_and_lead_back_to_the_truth():
    hands(6)
    treadle.seed(0)
    crops = Crops(listed(), ImageCache(9), HandposeSettings(image_size=128, drop=0), augment=True)
    batch = default_collate([crops[index % 6] for index in range(24)])
    result = objective(lambda _: batch.joints, batch)
    assert result.loss == 0
    assert (result.output - batch.truth).abs().max() < 0.01
    u, v = batch.joints[..., :2].round().long().clamp(0, 127).unbind(2)
    assert (batch.depth[torch.arange(24)[:, None], v, u] < batch.joints[..., 2]).float().mean() > 0.97


def test_the_loss_is_in_pixels_and_millimetres_over_what_is_annotated_and_visible():
    hands(1)
    (frame,) = listed()
    frame.uvd[0] = np.nan
    frames = [replace(frame, visible=(True, False, *[True] * 19)), replace(frame, visible=(False,) * 21)]
    crops = Crops(frames, ImageCache(9), HandposeSettings(), augment=False)
    results = [
        objective(lambda _, batch=batch: batch.joints.nan_to_num() + torch.tensor([1, -2, 6 / 140]), batch)
        for batch in (default_collate([crops[index]]) for index in (0, 1))
    ]
    assert [(result.loss.item(), result.weight) for result in results] == [(pytest.approx(3, 1e-4), 57), (0, 0)]


def test_success_goes_by_the_worst_annotated_joint():
    truth = torch.zeros(2, 2, 3)
    output = torch.tensor([[[3.0, 4, 0], [0, 0, 1]], [[0, 0, 21], [0, 0, 999]]])
    truth[1, 1] = torch.nan
    assert [Success()(output, truth)[f"{limit}mm"] for limit in (0, 5, 20, 25, 80)] == [0, 0.5, 0.5, 1, 1]
    assert JointError("ab")(output, truth) == 9


def test_nyu():
    uvd = np.random.default_rng(0).uniform(100, 900, (3, 2441, 36, 3))
    for split, frames in (("train", 2), ("test", 2441)):
        save(f"data/{split}/depth_1_0000001.png", np.array([[(0, 2, 7), (0, 7, 209), (0, 0, 0)]], np.uint8))
        savemat(f"data/{split}/joint_data.mat", {"joint_uvd": uvd[:, :frames]})
    Path("data/center_train_refined.txt").write_text("100 50 500\ninvalid invalid invalid\n")
    frames = listed()
    assert np.array_equal(frames[0].uvd, uvd[0, 0, [0, 3, 6, 9, 12, 15, 18, 21, 24, 25, 27, 30, 31, 32]])
    assert [(frame.split, round(frame.cube)) for frame in frames[2439:2442]] == [
        ("test", 280),
        ("test", 233),
        ("train", 280),
    ]
    assert frames[2441].centre == pytest.approx((320 + 588.03 / 5, 240 - 587.07 / 10, 500))
    assert DepthDecoder()(frames[0].image).tolist() == [[519, 0, 0]]


def test_msra_leaves_one_subject_out():
    for subject in ("P0", "P8"):
        Path(f"data/{subject}/IP").mkdir(parents=True)
        Path(f"data/{subject}/IP/joint.txt").write_text("1\n" + "10 20 -400 " * 21)
        content = struct.pack("<6i2f", 320, 240, 5, 9, 7, 10, 300.4, 0)
        Path(f"data/{subject}/IP/000000_depth.bin").write_bytes(content)
    first, second = listed(test_subject="P8")
    assert (first.cube, first.split, second.cube, second.split) == (200, None, 150, "test")
    assert first.uvd[0] == pytest.approx([160 + 241.42 / 40, 120 - 241.42 / 20, 400])
    assert (DepthDecoder()(first.image).sum(), DepthDecoder()(first.image)[9, 5]) == (300, 300)
    first.image.write_bytes(content[:-4])
    with pytest.raises(DataError, match=r"000000_depth\.bin cannot be read"):
        DepthDecoder()(first.image)


def test_icvl_without_its_rotated_copies():
    Path("data").mkdir()
    numbers = " ".join(map(str, range(1, 49)))
    Path("data/labels.txt").write_bytes(f"a/image_0000.png {numbers}\r\r\n90/a/image_0000.png {numbers}\n".encode())
    assert [(frame.name, frame.uvd[1].tolist()) for frame in listed()] == [("Depth/a/image_0000.png", [4, 5, 6])]
    Path("data/labels.txt").write_text(f"\na/image_0000.png {numbers[:-3]}")
    with pytest.raises(DataError, match=r"labels\.txt, line 2: it has 47 numbers"):
        listed()


def test_a_users_own_table():
    save("data/a.png", np.array([[0, 300, 40000]], np.uint16))
    text = "Take 3\nFile;Wrist U;Wrist V;Wrist D;tip_x;tip_y;tip_z;tip_visible;thumb_u;thumb_v;thumb_d"
    text += "\na.png;1,5;2;300;50;0;500;0;;;"
    Path("data/joints.csv").write_text(text)
    with pytest.raises(SettingError, match="Give camera=fx,fy,cx,cy"):
        listed()
    Path("data/intrinsics.json").write_text('{"fx": 100, "ppx": 7, "fy": 100, "ppy": 8}')
    (frame,) = listed()
    assert np.array_equal(frame.uvd, [(1.5, 2, 300), (17, 8, 500), [np.nan] * 3], equal_nan=True)
    assert (frame.visible, DepthDecoder()(frame.image).tolist()) == ((True, False, True), [[0, 300, 0]])
    save("data/a.png", np.full((2, 2), 9, np.uint8))
    with pytest.raises(DataError, match="is no depth image"):
        DepthDecoder()(frame.image)


def test_the_full_network_has_the_published_shape():
    model = network.TriHorn(14, network.WIDTHS["trihorn"], 128).eval()
    assert model.stem(torch.zeros(1, 1, 128, 128)).shape == (1, 256, 64, 64)
    assert model(torch.zeros(1, 64, 64)).shape == (1, 14, 3)


@pytest.mark.slow
def test_it_learns_and_its_score_is_that_of_its_predicted_file(run, refused):
    hands(60)
    run(*train("handpose", "epochs=12", "lr=0.01", "rotate=0", "validate_every=6"))
    scores = json.loads(run("evaluate", "run", "--json"))
    known = json.loads(Path("run/scores.json").read_text())
    frames = [frame for frame in listed() if frame.split == "test"]
    run("predict", "run", *(frame.image for frame in frames), "--out", "new")
    predicted = frames[0].camera.to_xyz(np.loadtxt("new/predicted.txt").reshape(6, 21, 3))
    errors = np.linalg.norm(predicted - [frame.camera.to_xyz(frame.uvd) for frame in frames], axis=2)
    assert (scores["samples"], scores["error_mm"]) == (6, pytest.approx(errors.mean(), abs=0.01))
    assert scores["error_mm"] < 0.8 * known["trivial"]["error_mm"]
    assert "taken from the labels" in run("evaluate", "run", "centre=labels")
    assert "give centre=depth" in refused("predict", "run", "data", "centre=labels")
    assert "60 prediction(s)" in run("predict", "run", "data")


def test_one_frame_can_be_checked_but_not_trained_on(run, refused):
    hands(1)
    assert "holds only one picture. Training needs more." in run("check", "handpose", "data")
    assert "too few" in refused(*train("handpose"))


@pytest.mark.parametrize(
    "text", ["fx = 475,5\nfy = 476\ncx = 315\ncy = 245", "475.5 0 315\n0 476 245\n0 0 1", "475.5 0 0 0 476 0 315 245 1"]
)
def test_a_camera_is_read_as_it_is_written(text):
    Path("intrinsics.txt").write_text(text)
    assert camera_of(Path("a.png"), None) == (475.5, 476, 315, 245)


def test_a_file_with_two_cameras_is_refused():
    Path("camera.json").write_text(json.dumps({n: dict.fromkeys(Camera._fields, len(n)) for n in ("depth", "rgb")}))
    with pytest.raises(DataError, match="gives fx twice"):
        camera_of(Path("a.png"), None)


def test_a_subject_may_be_a_number():
    assert HandposeSettings(test_subject=3).test_subject == "3"


def test_the_former_names_of_settings_are_refused(refused):
    assert "no setting 'zoom'. Did you mean 'zoom_share'?" in refused(*train("handpose", "zoom=0.1"))
    assert "no setting 'jitter'" in refused(*train("handpose", "jitter=3"))
