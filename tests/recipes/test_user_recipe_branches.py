"""A user's recipe: its branches, its own validation, and its findings on other data."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tiny
from torch.utils.data import TensorDataset

from treadle import recipes
from treadle._recipes.core.recipe import USER_RECIPES

pytestmark = pytest.mark.slow

ROWS = np.random.default_rng(0).normal(size=(120, 9)).astype(np.float32)


def write(name, rows):
    np.save(name, rows)
    return name


def load(data):
    rows = torch.from_numpy(np.load(data))
    return TensorDataset(rows[:, :-1], rows[:, -1:])


def closeness(model, batch):
    return {"closeness": (-(model(batch[0]) - batch[1]).abs()).exp().mean()}


@pytest.fixture(autouse=True)
def own_recipes():
    class Rows(recipes.Recipe):
        class Settings(recipes.Settings):
            epochs: int = 2

        def read(self, data):
            dataset = load(data)
            self.facts["columns"] = dataset.tensors[0].shape[1]
            return {"train": dataset}

        def model(self):
            return torch.nn.Linear(self.facts["columns"], 1)

        def scoring(self):
            return {"loss": torch.nn.MSELoss()}

    class Judged(Rows):
        def scoring(self):
            return {"loss": torch.nn.MSELoss(), "val_objective": closeness, "higher_is_better": {"closeness": True}}

    class Halves(Rows, recipes.CustomSplits):
        def read(self, data):
            inputs, targets = super().read(data)["train"].tensors
            self.add_finding("The halves are not shuffled.")
            return {
                "train": TensorDataset(inputs[::2], targets[::2]),
                "val": TensorDataset(inputs[1::2], targets[1::2]),
            }

        def read_to_score(self, data, split):
            return recipes.DataToScore("all", load(data), is_run_data=data.name == "first.npy")

        def check(self, data, out):
            self.read(data)

    write("first.npy", ROWS[:60])
    yield
    USER_RECIPES.clear()


def held_out_rows(folder):
    return {int(name[6:-1]) for name in tiny.record(folder)["info"]["facts"]["held_out"]}


def test_a_branch_knows_its_parents_samples_in_another_order(run, refused):
    run("train", "rows", "first.npy", "pin_every=4", "--out", "a")
    run("train", "rows", "from_checkpoint=a/checkpoints/step-0000000004", "--out", "same")
    assert tiny.result("same")["model.safetensors"] == tiny.result("a")["model.safetensors"]
    assert "from_checkpoint=" in refused("resume", "a", f"data={write('more.npy', ROWS[::-1])}")
    branch = "train", "rows", "from_checkpoint=a", "epochs=3", "--out"
    run(*branch, "b", "more.npy", "seed=5")
    held = {119 - row for row in held_out_rows("b")}
    assert {row for row in held if row < 60} == held_out_rows("a")
    assert "NOTHING TO TRAIN" in run("resume", "b")
    assert "changes the fact 'columns'" in refused(*branch, "c", write("narrow.npy", ROWS[:, 1:]))


def test_other_data_is_refused_where_a_leak_could_not_be_seen(run, refused):
    run("train", "rows", "first.npy", "copies=ignore", "--out", "a")
    assert "no record" in refused("train", "rows", write("more.npy", ROWS), "from_checkpoint=a", "epochs=3")
    run("train", "halves", "first.npy", "--out", "h")
    run("train", "halves", "from_checkpoint=h", "epochs=3", "batch_size=7", "seed=3", "--out", "longer")
    for other in ("more.npy", write("turned.npy", ROWS[:60][::-1])):
        assert "read_for_branch" in refused("train", "halves", other, "from_checkpoint=h", "epochs=3")


def test_stored_findings_are_shown_for_the_runs_own_data_alone(run):
    run("train", "halves", "first.npy", "--out", "a")
    assert "not shuffled" in run("evaluate", "a")
    assert "not shuffled" not in run("evaluate", "a", write("other.npy", ROWS[60:]))


def test_its_own_validation_picks_the_best_weights_and_gives_the_final_scores(run):
    assert "closeness" in run("check", "judged", "first.npy")
    run("train", "judged", "first.npy", "monitor=closeness", "patience=5", "--out", "a")
    final = json.loads(Path("a/scores.json").read_text())
    assert final["headline"] == ["closeness"]
    assert tiny.record("a")["higher_is_better"] == {"val/closeness": True}
    assert final["scores"]["closeness"] == tiny.record("a")["best"]["val/closeness"]["value"]
