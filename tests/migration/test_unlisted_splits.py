"""Runs of format 1 that do not list their held-out samples. The expected samples are those of release 0.1.0."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.paths import STORED
from torch.utils.data import TensorDataset

from treadle import recipes
from treadle._builtin_recipes.classify.listing import LabelledImage
from treadle._migration.splits import migrate_image_splits
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import USER_RECIPES

IMAGES = [
    LabelledImage(f"{index}.png", None, label=label, group=f"g{min(index // 2, 4)}")
    for index, label in enumerate("aabbaabb" + "ab" * 6)
]


def held_out(images, seed, **facts):
    migrate_image_splits(facts, images, 0.1, seed)
    return facts["held_out"]


@pytest.mark.parametrize(("seed", "indices"), [(0, range(8, 20)), (1, range(4, 8)), (2, range(4))])
def test_an_image_run_gets_the_groups_that_its_release_held_out(seed, indices):
    assert held_out(IMAGES, seed) == {f"{index}.png": "val" for index in indices}


def test_nothing_is_held_out_anew_if_the_data_or_the_run_has_a_val_split():
    assert held_out([replace(IMAGES[0], split="val"), *IMAGES[1:]], 0) == {}
    assert held_out(IMAGES, 0, held_out={"3.png": "val"}) == {"3.png": "val"}


def test_a_run_whose_splits_cannot_be_made_again_is_refused(refused):
    shutil.copytree(STORED / "format-1/segment", ".", dirs_exist_ok=True)
    metadata = json.loads(Path("run/run.json").read_text())
    del metadata["info"]["facts"]["held_out"]
    Path("run/run.json").write_text(json.dumps(metadata))
    assert "does not list the held-out samples" in refused("evaluate", "run", "device=cpu")


def test_a_run_of_a_users_recipe_validates_on_the_samples_that_its_release_held_out(monkeypatch):
    monkeypatch.setitem(USER_RECIPES, "rows", None)  # so that the recipe is forgotten afterwards

    class Rows(recipes.Recipe):
        def read(self, data):
            return {"train": TensorDataset(torch.arange(20.0))}

        def model(self):
            return torch.nn.Identity()

        def scoring(self):
            return {"loss": torch.nn.MSELoss()}

    Path("data").touch()
    settings = Rows.Settings(val_share=0.1, seed=0)
    new_run = Job(Rows, settings, None, print)
    new_run.read("data")
    facts = {key: new_run.facts[key] for key in ("input", "own", "place", "files", "data")}

    datasets = Job(Rows, settings, facts, print).read("data")
    _, scored = Job(Rows, settings, facts, print).read_to_score("data", None)
    assert [float(value) for (value,) in datasets["val"]] == [float(value) for (value,) in scored] == [15, 17]
    assert len(datasets["train"]) == 18
