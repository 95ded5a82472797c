"""The keypoints recipe: its heatmaps, its scores and its command."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import average_precision_score, roc_auc_score
from support.paths import SHARED_DATA
from support.scenes import JOINTS, coco, figure, needs_shared, save, train
from torch import nn
from torch.utils.data import default_collate

import treadle
from treadle._builtin_recipes.keypoints import coco_ap, heatmaps, joints
from treadle._builtin_recipes.keypoints.dataset import Crops, Truth
from treadle._builtin_recipes.keypoints.figure import Figure
from treadle._builtin_recipes.keypoints.listing import list_figures
from treadle._builtin_recipes.keypoints.network import PoseNetwork
from treadle._builtin_recipes.keypoints.objective import Objective
from treadle._builtin_recipes.keypoints.scores import keypoint_metrics
from treadle._builtin_recipes.keypoints.settings import KeypointsSettings
from treadle._vision import warp
from treadle._vision.cache import ImageCache

FACTS = {"joints": JOINTS, "mirror": [0, 2, 1, 3], "size": [64, 64], "bands": 3, "ranges": None, "has_heads": True}
SIGMAS = "oks_sigmas=0.1,0.2,0.2,0.1"


class Fixed(nn.Module):
    def __init__(self, maps):
        super().__init__()
        self.maps = maps

    def forward(self, images):
        return self.maps


def crops_of(points, *, augment, zoom=1, **settings):
    image = Image.fromarray(figure(0)[0]).resize((60 * zoom, 44 * zoom), Image.Resampling.BILINEAR)
    sample = Figure("a", save("a.png", image), (points + 0.5) * zoom - 0.5)
    return Crops([sample], ImageCache(9), FACTS, KeypointsSettings(**settings), augment=augment)


def truth_of(points, box=(0, 0, 100, 40), head=math.nan):
    count = len(points)
    rest = torch.tensor([box] * count), torch.ones(count), torch.full((count,), head), torch.arange(count)
    return Truth(torch.as_tensor(points), *rest)


@given(
    position=st.tuples(st.floats(-0.5, 191.5), st.floats(-0.5, 255.5)),
    degrees=st.floats(-180, 180),
    zoom=st.floats(0.2, 5),
    flip=st.booleans(),
    sigma=st.floats(0.5, 3),
)
def test_a_point_comes_back_from_its_heatmap_through_any_warp(position, degrees, zoom, flip, sigma):
    view = warp.view((300, 200), (192 * zoom, 256 * zoom), (192, 256), degrees, flip)
    point = view @ (*position, 1)
    maps = heatmaps.encode(torch.tensor(warp.warp_points(point, view)).float()[None, None], (64, 48), sigma)
    predicted = heatmaps.decode(maps)[0].flatten()
    mirrored = heatmaps.decode(maps.flip(3))[0].flatten()
    assert np.linalg.norm(view @ (*predicted.tolist(), 1) - point) / (4 * zoom) < 0.001
    assert mirrored.tolist() == pytest.approx([191 - position[0], position[1]], abs=0.004)


def test_flat_or_negative_heatmaps_give_finite_points():
    points, _ = heatmaps.decode(torch.stack([torch.zeros(8, 8), -torch.rand(8, 8), torch.eye(8)])[None])
    assert ((points >= -2) & (points <= 33)).all()


@pytest.mark.parametrize("zoom", [1, 9])
@pytest.mark.parametrize("loss", ["softmax", "mse"])
def test_points_stay_on_their_marks_and_perfect_heatmaps_lead_back_to_them(zoom, loss):
    crops = crops_of(figure(0)[1], augment=True, zoom=zoom, colour=0, shift=0)
    treadle.seed(0)
    batch = default_collate([crops[0] for _ in range(30)])
    for image, points in zip(batch.image.numpy(), batch.points.numpy(), strict=True):
        red = (image[..., 0].astype(float) - image[..., 1]).clip(0)
        assert np.abs([np.average(axis, weights=red) for axis in np.indices(red.shape)[::-1]] - points[0]).max() < 0.4
    maps = heatmaps.encode(batch.points, (16, 16), 2.0)
    result = Objective(FACTS, KeypointsSettings(loss=loss))(Fixed(maps.log() if loss == "softmax" else maps), batch)
    is_inside = ((batch.points > 0) & (batch.points < 63)).all(2)
    assert result.loss < 1e-5
    assert (result.output[..., :2] - batch.truth.points)[is_inside].abs().max() < 0.01 * zoom


def test_a_flip_swaps_left_and_right_with_their_visibility_and_twice_is_the_original():
    points = figure(0)[1]
    points[1] = np.nan
    plain = crops_of(points, augment=False)[0]
    crops = crops_of(points, augment=True, colour=0, rotate=0, shift=0)
    crops._settings = crops._settings.model_copy(update={"zoom": 1})
    treadle.seed(0)
    flipped = next(crop for crop in (crops[0] for _ in range(30)) if crop.view[0, 0] < 0)
    assert flipped.points[:, 0].isnan().tolist() == [False, False, True, False]
    assert (flipped.image.flip(1).int() - plain.image).abs().max() <= 1
    again = flipped.points[FACTS["mirror"]] * torch.tensor([-1, 1]) + torch.tensor([63, 0])
    assert torch.allclose(again, plain.points, atol=1e-4, equal_nan=True)


def test_the_flip_test_changes_nothing_for_a_model_that_is_symmetric():
    class Symmetric(nn.Module):
        def forward(self, images):
            red, green, blue = nn.functional.avg_pool2d(images.permute(0, 3, 1, 2) / 25.0, 4).unbind(1)
            return torch.stack([red, green * (torch.arange(16) > 7), green * (torch.arange(16) < 8), blue], 1)

    batch = default_collate([crops_of(figure(0)[1], augment=False)[0]])
    model = Symmetric().eval()
    plain, both = (
        Objective(FACTS, KeypointsSettings(flip_test=flip)).predict(model, batch)[0] for flip in (False, True)
    )
    assert torch.allclose(plain, both, atol=1e-4)


def test_the_loss_is_a_weighted_mean_over_the_labelled_joints_in_the_crop():
    batch = default_collate([crops_of(figure(0)[1], augment=False)[0]])
    batch.points[0, 1] = math.nan
    batch.points[0, 3] = 99
    maps = torch.rand(1, 4, 16, 16)
    settings = KeypointsSettings(loss="mse", joint_weights={"HAND": 1.5})
    result = Objective(FACTS, settings)(Fixed(maps), batch)
    cells = np.indices((16, 16))[::-1] * 4 + 1.5
    targets = [np.exp(-((cells - point[:, None, None]) ** 2).sum(0) / (2 * 8**2)) for point in batch.points[0].numpy()]
    errors = [((maps[0, joint].numpy() - targets[joint]) ** 2).mean() for joint in (0, 2)]
    assert (result.loss.item(), result.weight) == (pytest.approx((errors[0] + 1.5 * errors[1]) / 2.5), 2.5)


def test_pck_pckh_and_the_error():
    names = ["a", "b", "c", "pelvis"]
    truth = truth_of([[(0.0, 0), (0, 50), (5, 5), (9, 9)], [(0, 0), (math.nan,) * 2, (5, 5), (9, 9)]], head=20.0)
    predicted = torch.zeros(2, 4, 3)
    predicted[..., :2] = (
        truth.points.nan_to_num() + torch.tensor([[0, 5, 10, 11], [6, 99, 7, 0]])[..., None] * torch.eye(2)[0]
    )
    scores = keypoint_metrics(FACTS | {"joints": names}, KeypointsSettings(), {})
    assert [scores[name](predicted, truth) for name in ("pck", "error_px", "pckh")] == pytest.approx(
        [3 / 7, 39 / 7, 3 / 5]
    )
    assert scores["pck"].per_class() == [0.5, 1, 0, 0.5]
    by_joints = keypoint_metrics(FACTS | {"joints": names}, KeypointsSettings(pck_joints=("a", "b")), {})
    assert by_joints["pck"](predicted, truth) == 3 / 4  # the second figure has no such length


def test_the_peak_as_a_sign_of_presence_is_scored_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    is_present = rng.random((30, 4)) < 0.7
    predicted = torch.tensor(rng.random((30, 4, 3)).round(1))
    truth = truth_of(np.where(is_present[..., None], np.zeros(2), np.nan))
    peaks = predicted[..., 2].numpy()
    scores = keypoint_metrics(FACTS, KeypointsSettings(), {})
    for name, oracle in (("auroc", roc_auc_score), ("auprc", average_precision_score)):
        assert scores[name](predicted, truth) == pytest.approx(oracle(is_present.ravel(), peaks.ravel()))
        assert scores[name].per_class() == pytest.approx(oracle(is_present, peaks, average=None))


def test_ap_is_one_for_perfect_results_whatever_the_ids_and_zero_for_none():
    points = figure(0)[1]
    blank = np.full((4, 2), np.nan)
    sigmas = [0.05] * 4
    truths = [coco_ap.truth_entry(image, points, (0, 0, 60, 44), 900) for image in (0, "x", 90)]
    truths += [coco_ap.truth_entry(0, blank, (200, 0, 60, 44), 900, crowd) for crowd in (False, True)]
    results = [coco_ap.result_entry(image, np.column_stack([points, [0.5] * 4])) for image in (0, "x", 90)]
    on_the_crowd = coco_ap.result_entry(0, np.column_stack([points + np.array([200, 0]), [0.9] * 4]))
    assert coco_ap.average_precision(truths, [*results, on_the_crowd], sigmas) == 1
    assert coco_ap.average_precision(truths[:3], [*results, on_the_crowd], sigmas) == pytest.approx(0.75)
    assert coco_ap.average_precision(truths, [], sigmas) == 0


@pytest.mark.slow
@needs_shared
def test_ap_on_the_oracle():
    labels = list_figures(SHARED_DATA / "formats/oks-oracle", None, lambda *_: None)
    truths = [coco_ap.truth_entry(sample.image_id, sample.points, sample.box, sample.area) for sample in labels.figures]
    others = {sample.image_id: sample.bystanders for sample in labels.figures}
    truths += [coco_ap.bystander_entry(image, bystander) for image in others for bystander in others[image]]
    results = json.loads((SHARED_DATA / "formats/oks-oracle/example_coco_preds.json").read_text())
    assert round(coco_ap.average_precision(truths, results, joints.oks_sigmas(labels.joints, None)), 6) == 0.860890


def test_a_half_body_crop_frames_one_half():
    points = np.column_stack([np.full(17, 30.0), [4 + n / 2 if n < 11 else 25 + n for n in range(17)]])
    crops = crops_of(points, augment=True, half_body=1, rotate=0, shift=0, flip=False)
    crops._facts = FACTS | {"joints": joints.COCO}
    treadle.seed(0)
    inside = {tuple(((crops[0].points[:, 1] - 32).abs() < 32).tolist()) for _ in range(30)}
    assert inside == {(True,) * 11 + (False,) * 6, (False,) * 11 + (True,) * 6}


@pytest.mark.parametrize("decoder", ["light", "deconv", "fastpose"])
@pytest.mark.parametrize("model", ["seresnet18", "mobilenetv3_small_050"])
def test_every_decoder_gives_heatmaps_at_stride_four(decoder, model):
    network = PoseNetwork(KeypointsSettings(model=model, decoder=decoder), 5, 3, pretrained=False).eval()
    assert network(torch.zeros(1, 64, 96, 3, dtype=torch.uint8)).shape == (1, 5, 16, 24)


@pytest.mark.slow
def test_it_learns_and_its_scores_are_those_of_its_predicted_files(run):
    coco(40, "data/train.json")
    content = coco(9, "data/test.json", first=50)
    out = run(*train("keypoints", "epochs=14", "lr=0.01", "image_size=64", "width=16", "flip_test=true", SIGMAS))
    scores = json.loads(run("evaluate", "run", "--json", "oks_sigmas=0.02,0.02,0.02,0.02"))
    run("predict", "run", "data/test.json", "--out", "new")
    results = json.loads(Path("new/predictions.json").read_text())
    predicted, truth = (
        np.array([o["keypoints"] for o in entries]).reshape(9, 4, 3) for entries in (results, content["annotations"])
    )
    errors = np.linalg.norm((predicted - truth)[..., :2], axis=2)
    assert (scores["samples"], scores["pck"] > 0.9) == (9, True)
    assert (scores["error_px"], scores["pck"]) == (pytest.approx(errors.mean(), abs=1e-3), (errors <= 3).mean())
    assert scores["error_px/tail"] == pytest.approx(errors[:, 3].mean(), abs=1e-3)
    oracle = COCO()
    annotations = [annotation | {"iscrowd": 0, "num_keypoints": 4} for annotation in content["annotations"]]
    oracle.dataset = content | {"info": {}, "annotations": annotations}
    oracle.createIndex()
    evaluation = COCOeval(oracle, oracle.loadRes(results), "keypoints")
    evaluation.params.kpt_oks_sigmas = np.full(4, 0.02)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0 < scores["ap"] == pytest.approx(evaluation.stats[0])
    assert "the mean pose" in out

    exif = Image.Exif()
    exif[0x0112] = 6
    save("turned/=a.jpg", np.rot90(figure(50)[0]), exif=exif, quality=98)
    run("predict", "run", "turned", "--out", "new.csv")
    rows = list(csv.reader(Path("new.csv").read_text().splitlines()))
    assert [row[:4] for row in rows[1:3]] == [["bodyparts", *["head"] * 3], ["coords", "x", "y", "likelihood"]]
    assert np.abs(np.array(rows[3][1:], float).reshape(4, 3) - predicted[0])[:, :2].max() < 1
    assert Image.open("new-sheet.jpg").width > 200

    save("data/other/50.png", figure(0)[0])
    box = {"image_id": 50, "file_name": "images/50.png", "category_id": 1, "bbox": [0, 0, 60, 44], "score": 0.5}
    Path("data/boxes.json").write_text(json.dumps([box]))
    run("predict", "run", "data/boxes.json", "--out", "boxed.json")
    (boxed,) = json.loads(Path("boxed.json").read_text())
    assert (boxed["image_id"], boxed["score"]) == (50, pytest.approx(results[0]["score"] / 2, abs=1e-3))


def test_bad_settings_and_outputs_are_named(run, refused):
    coco()
    assert "Did you mean 'tail'" in refused(*train("keypoints", "pck_joints=head,tale"))
    assert "in no joint's name" in refused(*train("keypoints", "joint_weights={knee: 2}"))
    assert "2 numbers for 4 joints" in refused(*train("keypoints", "oks_sigmas=1,2"))
    run(*train("keypoints"))
    assert "would overwrite" in refused("predict", "run", "data/images", "--out", "data/labels.json")
