"""The segment recipe, through the `treadle` command."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.metrics import accuracy_score, f1_score, jaccard_score
from support.scenes import LEGEND, save, scene, scenes, train, with_palette
from torch import nn
from torch.nn.functional import cross_entropy

from treadle._builtin_recipes.segment import windows
from treadle._builtin_recipes.segment.network import Segmenter
from treadle._builtin_recipes.segment.objective import Objective
from treadle._builtin_recipes.segment.scores import segment_metrics
from treadle._builtin_recipes.segment.settings import SegmentSettings


class Local(nn.Module):
    """Sees `reach` pixels around each, and adds `drift` times the number of its calls to the first class."""

    def __init__(self, reach=0, drift=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(3, 4, 2 * reach + 1, padding=reach)
        self.drift = drift
        self.calls = []

    def forward(self, images):
        self.calls.append(images.shape[1:3])
        logits = self.convolution(images.permute(0, 3, 1, 2) / 64)
        return logits + torch.tensor([self.drift * len(self.calls), 0, 0, 0])[:, None, None]


def blended(model, image, **settings):
    with torch.no_grad():
        return torch.cat([logits.clone() for _, logits in windows.strips(model, image, SegmentSettings(**settings))], 1)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 0.75])
def test_it_learns_and_its_scores_are_scikit_learns_on_its_predicted_files(run, scale):
    scenes(20, "data/train/images/{}.png", "data/train/masks/{}.png")
    for number, size in enumerate([(48, 40), (150, 70), (33, 131)]):
        pixels, classes = scene(number + 50, size)
        classes[:3] = 255
        save(f"data/test/images/{number}.png", pixels)
        save(f"data/test/masks/{number}.png", classes)
    out = run(*train("segment", "epochs=12", "lr=0.02", "window=64", f"scale={scale}", "classes=floor,ball,box"))
    scores = json.loads(run("evaluate", "run", "--json"))
    run("predict", "run", "data/test", "--out", "new")
    truth, guess = (
        np.concatenate([np.ravel(Image.open(f"{folder}/{n}.png")) for n in range(3)])
        for folder in ("data/test/masks", "new/masks/images")
    )
    truth, guess = truth[truth != 255], guess[truth != 255]
    assert scores["miou"] == pytest.approx(jaccard_score(truth, guess, average="macro"), abs=1e-12)
    assert scores["f1/ball"] == pytest.approx(f1_score(truth, guess, average=None)[1], abs=1e-12)
    assert scores["accuracy"] == pytest.approx(accuracy_score(truth, guess), abs=1e-12)
    assert (scores["samples"], scores["miou"] > 0.7) == (3, True)
    assert not any(isinstance(value, list) for value in scores.values())
    trivial = json.loads(Path("run/scores.json").read_text())["trivial"]
    assert trivial["miou"] == pytest.approx(jaccard_score(truth, guess * 0, average="macro"))
    assert "always floor" in out
    assert Image.open("new/overlays/images/1.jpg").width > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encode", "mode", "values"),
    [
        (lambda classes: LEGEND[classes], "RGB", set(map(tuple, LEGEND.tolist()))),
        (lambda classes: with_palette(classes * 2, np.repeat(LEGEND, 2, 0)), "P", {0, 2, 4}),
        (lambda classes: classes.astype(np.uint16) * 300, "I;16", {0, 300, 600}),
        (lambda classes: np.sign(classes) * np.uint8(255), "L", {0, 255}),
    ],
)
def test_predicted_masks_come_in_the_inputs_encoding(run, encode, mode, values):
    scenes(encode=encode)
    run(*train("segment", "epochs=20", "lr=0.02"))
    run("predict", "run", "data/images/0.png")
    mask = Image.open("run/predictions/masks/0.png")
    true_mask = Image.open("data/masks/0.png")
    assert (mask.mode, mask.size) == (mode, (48, 40))
    assert (np.asarray(mask) == np.asarray(true_mask)).mean() > 0.7
    assert {tuple(v) if mode == "RGB" else v for row in np.asarray(mask).tolist() for v in row} <= values
    assert mode != "P" or mask.getpalette()[12:15] == LEGEND[2].tolist()


@pytest.mark.slow
def test_five_deep_bands_train_and_a_predicted_tiff_keeps_its_place_on_the_map(run):
    geo_tags = [(33550, "d", 3, (0.05, 0.05, 0.0)), (34735, "H", 4, (1, 1, 0, 0)), (34737, "s", 0, "WGS 84|")]
    for number in range(10):
        classes = scene(number)[1]
        bands = np.random.default_rng(number).integers(500, 900, (40, 48, 5), np.uint16)
        bands[..., 4] += classes * np.uint16(1000)
        save(f"data/masks/{number}.tif", classes)
        tifffile.imwrite(
            f"data/{number}.tif", bands, photometric="minisblack", planarconfig="contig", extratags=geo_tags
        )
    assert "in 5 bands" in run(*train("segment", "epochs=20", "lr=0.02"))
    assert json.loads(run("evaluate", "run", "--json"))["accuracy"] > 0.85
    run("predict", "run", "data/0.tif")
    with tifffile.TiffFile("run/predictions/masks/0.tif") as file:
        assert [file.pages.first.tags[code].value for code, *_ in geo_tags] == [value for *_, value in geo_tags]


@pytest.mark.slow
def test_a_prediction_never_overwrites_labels_or_another_prediction(run, refused):
    scenes()
    run(*train("segment"))
    before = Path("data/masks/0.png").read_bytes()
    assert "did not predict" in refused("predict", "run", "data/images", "--out", "data")
    assert Path("data/masks/0.png").read_bytes() == before
    files = [save(name, scene(0)[0]) for name in ("in/a/x.png", "in/b/x.png", "in/b/x.jpg")]
    for _ in range(2):
        run("predict", "run", *files, "--out", "in")
        run("predict", "run", "in", "--out", "in")
    assert len(list(Path("in/masks").rglob("*.png"))) == 3


@pytest.mark.parametrize("shape", [(1, 1), (64, 64), (65, 200), (333, 121), (130, 57)])
@pytest.mark.parametrize("flip_test", [False, True])
def test_windows_cover_every_pixel_with_a_weight_of_one(shape, flip_test):
    image = torch.randint(0, 255, (*shape, 3), dtype=torch.uint8)
    model = Local()
    assert torch.allclose(blended(model, image, window=64, flip_test=flip_test), Local()(image[None])[0], atol=1e-5)
    assert all(side in (32, 64) for call in model.calls for side in call)


def test_windows_leave_no_seam():
    image = torch.full((700, 900, 3), 200, dtype=torch.uint8)
    logits = blended(Local(drift=1), image, window=256)[0]  # neighbours differ by 1 across, and by 4 down
    assert logits.diff(dim=1).abs().max() < 0.07
    assert logits.diff(dim=0).abs().max() < 0.28
    edges = (blended(Local(reach=2), image, window=256) - Local(reach=2)(image[None])[0])[:, 2:-2, 2:-2]
    assert edges.abs().max() < 0.01  # a window's own padding is off by about 1


@pytest.mark.parametrize("training", [True, False])
def test_the_loss_is_weighted_cross_entropy_plus_dice(training):
    torch.manual_seed(1)
    images = torch.randint(0, 255, (1 + training, 160, 32, 3), dtype=torch.uint8)
    classes = torch.tensor([0, 1, 2, 255], dtype=torch.uint8)[torch.randint(0, 4, images.shape[:3])]
    model = Local().train(training)
    weights = [1.0, 2.0, 5.0, 3.0]
    result = Objective(weights, SegmentSettings(dice=0.5))(model, (images, classes))
    logits = model(images)
    dice = [
        1
        - (2 * shares[number][image_classes == number].sum() + 1)
        / (shares[number][image_classes != 255].sum() + (image_classes == number).sum() + 1)
        for shares, image_classes in zip(logits.softmax(1), classes, strict=True)
        for number in range(3)
    ]
    expected = cross_entropy(logits, classes.long(), torch.tensor(weights), ignore_index=255), sum(dice) / len(dice) / 2
    assert [term.item() for term in result.loss.values()] == pytest.approx([e.item() for e in expected], rel=1e-5)
    assert result.output.sum() == (classes != 255).sum()


def test_a_class_can_stay_out_of_the_means_and_in_the_accuracy():
    confusion = torch.tensor([[2, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 4]])
    scores = {name: metric(confusion, None) for name, metric in segment_metrics("abcd", ["d"]).items()}
    assert (scores["miou"], scores["accuracy"]) == (pytest.approx(7 / 12), 7 / 8)


@pytest.mark.slow
@pytest.mark.parametrize("decoder", SegmentSettings.model_fields["decoder"].annotation.__args__)
def test_every_decoder_gives_logits_of_the_inputs_size(decoder):
    model = Segmenter(SegmentSettings(model="resnet10t", decoder=decoder), 3, 4, pretrained=False).eval()
    assert model(torch.zeros(1, 64, 96, 4, dtype=torch.uint8)).shape == (1, 3, 64, 96)
    assert 0 < len(list(model.head().parameters())) < len(list(model.parameters()))


def test_bad_settings_are_named(refused):
    scenes()
    assert "Did you mean 'ball'" in refused(*train("segment", "classes=a,ball,c", "class_weights={bal: 2}"))
    assert "2 numbers for 3 classes" in refused(*train("segment", "class_weights=1,2"))
    assert "multiple of 32" in refused(*train("segment", "image_size=100"))
    assert "'#12' is no value" in refused(*train("segment", "ignore=#12"))
    assert "no feature pyramid" in refused(*train("segment", "model=swin_tiny_patch4_window7_224", "pretrained=false"))
    Path("a.yaml").write_text("recipe: segment\nignore:\n  - #ffffff\n")
    assert "a.yaml, line 2" in (error := refused("train", "a.yaml", "data"))
    assert "in quotes" in error
