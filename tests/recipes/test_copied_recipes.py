"""A built-in recipe can be copied out of the package, changed, and run as a user's own."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import photos, scenes, tiny
from support.recipes import WRITE_DATA

import treadle
from treadle._recipes import BUILT_IN
from treadle._recipes.core.recipe import USER_RECIPES

pytestmark = pytest.mark.slow

BUILT_IN_FOLDER = Path(treadle.__file__).parent / "_builtin_recipes"
QUICK = scenes.QUICK | {"classify": photos.QUICK}
WRITE_ANY_DATA = WRITE_DATA | {"classify": lambda: photos.class_folders("data")}


@pytest.fixture(autouse=True)
def forget_the_copy(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    USER_RECIPES.clear()
    os.environ.pop("TREADLE_RECIPE", None)
    for name in [name for name in sys.modules if name.partition(".")[0] == "my_recipe"]:
        del sys.modules[name]


def edit(path, old, new):
    text = Path(path).read_text("utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), "utf-8")


def copy_out(recipe):
    """Copy the recipe's folder, and rename its class, as the manual says."""
    shutil.copytree(BUILT_IN_FOLDER / recipe, "my_recipe", ignore=shutil.ignore_patterns("__pycache__"))
    edit("my_recipe/recipe.py", f"class {recipe.capitalize()}(", "class Mine(")


@pytest.mark.parametrize("recipe", BUILT_IN)
def test_a_copy_trains_and_predicts_as_the_original(run, recipe):
    WRITE_ANY_DATA[recipe]()
    inputs = "data/images" if Path("data/images").exists() else "data"
    settings = [setting.replace("epochs=2", "epochs=1") for setting in QUICK[recipe]]
    run("train", recipe, "data", "--out", "original", *settings)
    copy_out(recipe)
    run("--recipe", "my_recipe", "train", "mine", "data", "--out", "copy", *settings)
    for name in ("model.safetensors", "history.csv"):
        assert tiny.result("copy")[name] == tiny.result("original")[name]
    assert run("evaluate", "copy", "--json") == run("evaluate", "original", "--json")
    for (_, copied), (_, original) in zip(
        treadle.load("copy").predict(inputs), treadle.load("original").predict(inputs), strict=True
    ):
        assert (copied == original).all()


def test_a_changed_copy_trains_with_its_change_and_resumes_exactly(run):
    photos.class_folders("data")
    copy_out("classify")
    edit("my_recipe/recipe.py", "metrics.Accuracy(),", 'metrics.Accuracy(), "top2": metrics.TopK(2),')
    edit(
        "my_recipe/recipe.py",
        "nn.CrossEntropyLoss(label_smoothing=self.settings.label_smoothing)",
        "nn.MultiMarginLoss()",
    )
    train = ("--recipe", "my_recipe", "train", "mine", "data", *photos.QUICK[:2], "schedule=constant", "warmup=0")
    run(*train, "--out", "whole", "epochs=3")
    run(*train, "--out", "run", "epochs=1")
    assert "Resuming run" in run(*train, "--out", "run", "epochs=3")
    assert tiny.result("run")["model.safetensors"] == tiny.result("whole")["model.safetensors"]
    assert "top2" in json.loads(Path("run/scores.json").read_text())["scores"]
    assert "MultiMarginLoss" in json.dumps(tiny.record()["settings"])
