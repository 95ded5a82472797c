"""The image recipes on a frozen transformer: their defaults, fixed views, closed-form start and exact resume."""

import csv
import json
import signal
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import processes, tiny
from support.photos import COLOURS, class_folders
from support.recipes import WRITE_IMAGES, die_at_the_second_epoch

import treadle
from treadle._commands import precision
from treadle._commands.config import for_training
from treadle._commands.frozen_features import shared_feature_cache
from treadle._recipes.image.settings import fitted_to
from treadle._vision.transformer import _CachedPart
from treadle._vision.transformer_names import DEFAULT_TRANSFORMER
from treadle.errors import SettingError


@pytest.fixture(autouse=True)
def empty_feature_cache():
    shared_feature_cache.cache_clear()


def train(recipe, *settings, out="run"):
    """Write the data and a tiny transformer's weights, and return the command."""
    if not Path("data").exists():
        WRITE_IMAGES[recipe]()
        torch.manual_seed(0)
        save_file(timm.create_model("test_vit", num_classes=0).state_dict(), "vit.safetensors")
    given = ["model=test_vit", "init_from=vit.safetensors", "batch_size=8"]
    if not any(setting.startswith("image_size=") for setting in settings):
        given.append("image_size=32")
    return ["train", recipe, "data", "--out", out, *given, *settings]


def stored_settings(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())["info"]["settings"]


def defaults(recipe, **given):
    return for_training(recipe, "data", given).settings


@pytest.mark.parametrize("recipe", WRITE_IMAGES)
def test_the_default_is_a_transformer_unless_a_setting_needs_convolutions(recipe):
    assert (defaults(recipe).model, defaults(recipe).precision) == (DEFAULT_TRANSFORMER, "auto")
    assert defaults(recipe, pretrained=False).model == "resnet18"
    assert defaults(recipe, freeze=0).views is None
    assert defaults(recipe, patience=2).validate_every == 1
    lengths = [defaults(recipe, model="resnet18", effort=effort).epochs for effort in ("quick", "balanced", "best")]
    assert lengths[0] < lengths[1] < lengths[2]
    assert defaults("segment", decoder="unet").model == defaults("reid", last_stride=1).model == "resnet18"


def test_augmentation_that_is_asked_for_gets_views_to_show_in():
    assert fitted_to(defaults("classify"), 10_000).views == 1
    assert fitted_to(defaults("classify", rotate=30), 10_000).views == 4
    assert fitted_to(defaults("classify", rotate=30), 50).views == fitted_to(defaults("classify"), 50).views > 4
    with pytest.raises(SettingError, match="rotate needs more"):
        defaults("classify", rotate=30, views=1)


@pytest.mark.parametrize("recipe", WRITE_IMAGES)
def test_a_small_set_gets_more_epochs_and_views_than_a_large_one(recipe):
    small, large = (fitted_to(defaults(recipe), count) for count in (50, 50_000))
    assert small.epochs > large.epochs >= 1
    assert small.views > large.views >= 1
    assert fitted_to(defaults(recipe, epochs=7), 50).epochs == 7


def test_init_from_brings_its_model(run):
    save_file({"conv1.weight": torch.zeros(1)}, "resnet.safetensors")
    assert defaults("segment", init_from="resnet.safetensors").model == "resnet18"
    class_folders("data")
    run("train", "classify", "data", "--out", "run", "model=small", "image_size=16", "epochs=1")
    assert defaults("classify", init_from="run").model == "small"
    assert defaults("classify", init_from="run", model="resnet34").model == "resnet34"


@pytest.mark.slow
def test_the_head_starts_fitted_and_no_view_is_computed_twice(run, monkeypatch):
    computed = []
    compute = _CachedPart._compute
    monkeypatch.setattr(_CachedPart, "_compute", lambda part, image: computed.append(image) or compute(part, image))
    assert "That takes roughly" in run(*train("classify", "epochs=8", "views=2"))
    distinct = {image.numpy().tobytes() for image in computed}
    assert 30 < len(distinct) == len(computed) <= 2 * 27 + 3
    with Path("run/history.csv").open() as file:
        first = next(csv.DictReader(file))
    assert (first["step"], float(first["val/accuracy"])) == ("0", 1)
    assert json.loads(Path("run/scores.json").read_text())["untrained"]["accuracy"] == pytest.approx(1 / 3)
    trained = treadle.load("run").model.backbone.model.state_dict()
    assert all(torch.equal(trained[key], weight) for key, weight in load_file("vit.safetensors").items())


@pytest.mark.slow
def test_a_run_keeps_the_precision_and_the_length_that_it_began_with(run, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    assert precision.fastest_precision(torch.device("cpu")) == "fp32"
    run(*train("classify", "effort=quick", "image_size=48"))
    began_with = stored_settings()
    assert began_with["precision"] == "fp32"
    assert all(isinstance(began_with[key], int) for key in ("epochs", "views", "validate_every"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert precision.fastest_precision(torch.device("cpu")) == "bf16"
    run(*train("classify", "effort=quick", "image_size=48", f"epochs={began_with['epochs'] + 1}", "extend=stretch"))
    assert stored_settings() == began_with | {"epochs": began_with["epochs"] + 1}
    run(*train("classify", "epochs=1", out="narrow"))
    assert stored_settings("narrow")["precision"] == "fp32"


@pytest.mark.slow
def test_each_fold_settles_its_own_length(run):
    command = train("classify", "effort=quick", "folds=2", "val_share=0.2")
    run(*command)
    assert isinstance(stored_settings("run/fold-2")["epochs"], int)
    assert json.loads(Path("run/scores.json").read_text())["scores"]["samples"] == 30
    assert "Fold 2 of 2 was done before" in run(*command)


@pytest.mark.slow
def test_a_head_for_other_classes_is_fitted_anew(run):
    run(*train("classify", "epochs=1", "views=1", out="base"))
    class_folders("other", colours=dict(zip("cab", COLOURS.values(), strict=True)), first=100)
    run("train", "classify", "other", "--out", "run", "init_from=base", "image_size=32", "epochs=1", "init=kaiming")
    assert json.loads(Path("run/scores.json").read_text())["scores"]["accuracy"] == 1


def test_a_val_split_of_one_class_chooses_by_the_loss(run):
    class_folders("data/train", 9, {"common": COLOURS["red"]})
    class_folders("data/train", 3, {"rare": COLOURS["blue"]})
    class_folders("data/val", 2, {"common": COLOURS["red"]}, first=50)
    assert "by val/loss" in run("train", "classify", "data", "--out", "run", "model=small", "image_size=16", "epochs=1")


@pytest.mark.slow
def test_a_sweep_whose_trials_have_different_defaults_goes_on(run):
    _, *arguments = train("classify", "epochs=1")
    for _ in range(2):
        output = run("sweep", *arguments, "--over", "freeze=0,1")
    assert output.count("done before") == 2


@pytest.mark.slow
def test_overfitting_starts_from_an_unfitted_head_and_raises_no_false_alarm(run):
    output = run(*train("classify"), "--overfit")
    assert "loss 1.0986 -> " in output
    assert "not halved" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "freeze"), [("classify", 0.5), ("segment", 1), ("keypoints", 0.5), ("reid", 1), ("detect", 1)]
)
def test_a_killed_run_ends_on_the_same_bytes_with_the_cache_or_without(run, recipe, freeze):
    settings = ("epochs=3", "views=2", "checkpoint_every=2", "precision=bf16", f"freeze={freeze}")
    run(*train(recipe, *settings, out="whole"))
    on_disk = train(recipe, *settings, "feature_cache_mb=0", "cache_dir=.cache")
    assert processes.call(die_at_the_second_epoch, *on_disk) == -signal.SIGKILL
    assert any(Path(".cache").rglob("*.pixels"))
    assert "Resuming run" in run(*on_disk, "cache_disk_mb=0")
    assert tiny.result("run") == tiny.result("whole")
    assert Path("run/scores.json").read_text() == Path("whole/scores.json").read_text()
