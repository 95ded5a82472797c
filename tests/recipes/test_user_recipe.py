"""A user's recipe under every command."""

import csv
import json
import os
import pickle
import shutil
import signal
import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support import processes, tiny
from support.paths import EXAMPLES
from support.photos import command_in_child

import treadle
from treadle._recipes.core.recipe import USER_RECIPES

EXAMPLE = EXAMPLES / "tones.py"
OWN = "--recipe", "my recipes/tones.py"
TRAIN = *OWN, "train", "tones", "sounds", "--out"


@pytest.fixture(autouse=True)
def sounds(in_empty_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for number, name in enumerate(["high", "low"] * 20):
        Path("sounds", name).mkdir(parents=True, exist_ok=True)
        with wave.open(f"sounds/{name}/{number}.wav", "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes((9000 * np.sin(np.arange(1024) * ((name == "high") + 0.2 + number / 4000))).astype("<i2"))
    Path("my recipes").mkdir()
    shutil.copy(EXAMPLE, OWN[1])
    yield
    forget()


def forget():
    USER_RECIPES.clear()
    sys.modules.pop("tones", None)
    os.environ.pop("TREADLE_RECIPE", None)


def edit(old, new):
    text = Path(OWN[1]).read_text()
    assert old in text
    Path(OWN[1]).write_text(text.replace(old, new))


@pytest.mark.slow
def test_it_is_checked_trained_scored_used_and_exported(run, refused):
    assert "width=32" in run(*OWN, "train", "--help")
    assert "Samples: 36 train, 4 val." in run(*OWN, "check", "tones", "sounds")
    run(*TRAIN, "run", "width=8")
    scores = json.loads(run(*OWN, "evaluate", "run", "--json"))
    assert (scores["accuracy"], scores["samples"]) == (1, 4)
    shutil.copytree("sounds/low", "others/low")
    scores = json.loads(run(*OWN, "evaluate", "run", "others", "--json", "copies=ignore"))
    assert (scores["accuracy"], scores["samples"]) == (1, 20)  # the class keeps its number
    shutil.copytree("sounds", "moved")
    assert json.loads(run(*OWN, "evaluate", "run", "moved", "--json"))["samples"] == 4
    shutil.copy("sounds/high/2.wav", "moved/high/0.wav")
    assert json.loads(run(*OWN, "evaluate", "run", "moved", "--json"))["samples"] == 4  # never those trained on
    assert "is not the data that the run" in refused(*OWN, "resume", "run", "data=moved")
    assert "epochs=0: Input should be greater" in refused(*TRAIN, "other", "epochs=0")
    settings = USER_RECIPES["tones"].Settings()
    assert pickle.loads(pickle.dumps(settings)) == settings
    run(*OWN, "predict", "run", "sounds/low/1.wav", "--out", "out.csv")
    _, (name, *written) = csv.reader(Path("out.csv").read_text().splitlines())
    model = treadle.load("run")
    spectrum = sys.modules["tones"].Sounds([Path(name)], None)[0][0][None]
    assert torch.equal(model(spectrum)[0], torch.tensor([float(cell) for cell in written]))
    assert model.predict(name)[0][0] == name
    run(*OWN, "export", "run")
    exported = onnxruntime.InferenceSession("run/model.onnx").run(None, {"input": spectrum.numpy()})[0]
    assert exported[0] == pytest.approx([float(cell) for cell in written], abs=1e-4)
    assert "The 16 samples of step 2" in run(*OWN, "replay", "run", "2")


@pytest.mark.slow
def test_a_killed_run_ends_on_the_same_bytes_and_refuses_another_width(run, refused):
    edit("file = self.files[index]", "file = self.files[index]\n        next(LIFE, 0) or os.kill(os.getpid(), 9)")
    edit("import wave", "import os, wave\nLIFE = iter(range(1, int(os.environ.get('LIFE', 9999))))")
    arguments = *TRAIN, "run", "checkpoint_every=2"
    assert processes.call(command_in_child, *arguments, environment={"LIFE": "280"}) == -signal.SIGKILL
    assert "started with width=32, not width=8" in refused(*OWN, "resume", "run", "width=8")
    assert "started with monitor=accuracy" in refused(*OWN, "resume", "run", "monitor=loss")
    assert "Resuming run at step" in run(*arguments, "workers=1")
    run(*TRAIN, "whole")
    assert tiny.result("run") == tiny.result("whole")
    run(*OWN, "resume", "run", "epochs=6", "extend=keep")


def test_held_out_samples_are_validated_without_augmentation(run, refused):
    edit("def __init__(self, files, classes):", "noise = 0\n\n    def __init__(self, files, classes):")
    edit("return spectrum,", "return spectrum + self.noise * torch.randn(513),")
    edit(
        'return {"train": Sounds(files, classes)}',
        'train = Sounds(files, classes)\n        train.noise = 9\n        return {"train": train}',
    )
    assert "without_augmentation(train)" in refused(*TRAIN, "run")
    forget()
    edit(
        "def model(",
        "def without_augmentation(self, train):\n        return Sounds(train.files, train.classes)\n\n    def model(",
    )
    run(*TRAIN, "run")
    names = tiny.record("run")["info"]["facts"]["held_out"]
    clean = sys.modules["tones"].Sounds(sorted(Path("sounds").glob("*/*.wav")), ["high", "low"])
    spectra, labels = torch.utils.data.default_collate([clean[int(name[6:-1])] for name in names])
    loss = torch.nn.functional.cross_entropy(treadle.load("run")(spectra), labels).item()
    assert json.loads(Path("run/scores.json").read_text())["scores"]["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_noise_scores_at_chance_though_every_sample_has_copies(run, refused):
    shutil.rmtree("sounds")
    rng = np.random.default_rng(0)
    for number in range(80):
        folder = Path("sounds", "ab"[number % 2])
        sound = rng.normal(0, 5000, 1024)
        folder.mkdir(parents=True, exist_ok=True)
        for copy, hiss in enumerate([0, 0, 50]):
            with wave.open(f"{folder}/{number}-{copy}.wav", "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes((sound + rng.normal(0, hiss, 1024)).astype("<i2"))
    for copies, (low, high) in {"near": (0.25, 0.75), "ignore": (0.85, 1)}.items():
        run(*TRAIN, copies, "val_share=0.3", "epochs=30", "validate_every=30", "lr=0.003", f"copies={copies}")
        assert low <= json.loads(Path(copies, "scores.json").read_text())["scores"]["accuracy"] <= high
    for path in Path("sounds").glob("*/*.wav"):
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert "is not the data that the run" in refused(*OWN, "resume", "near", "epochs=31", "extend=keep")


TABLE_RECIPE = """
import numpy as np, torch
from treadle import recipes

class Rows(torch.utils.data.TensorDataset):
    def sample_group(self, index):
        return self.groups[index]

class Tones(recipes.Recipe):
    def read(self, data):
        table = torch.from_numpy(np.loadtxt(data, np.float32, delimiter=","))
        rows = Rows(table[:, 1:-1], table[:, -1:])
        rows.groups = table[:, 0].int().tolist()
        return {"train": rows}

    def model(self):
        return torch.nn.Linear(5, 1)

    def scoring(self):
        return {"loss": torch.nn.MSELoss()}
"""


@pytest.fixture
def table(run):
    """The rows of `t.csv`, on which `run` was trained: a group, five inputs and a target."""
    Path(OWN[1]).write_text(TABLE_RECIPE)
    rows = np.column_stack([np.arange(200) // 10, np.random.default_rng(0).normal(size=(200, 6))])
    write_table("t.csv", rows)
    run(*OWN, "train", "tones", "t.csv", "--out", "run", "epochs=1")
    return rows


def write_table(path, rows, decimals=9):
    np.savetxt(path, rows, f"%.{decimals}f", ",")


def held_out(folder):
    return [int(name[6:-1]) for name in tiny.record(folder)["info"]["facts"]["held_out"]]


def test_evaluate_finds_the_held_out_rows_of_a_table_that_was_sorted_and_rounded(run, refused, table):
    before = json.loads(run(*OWN, "evaluate", "run", "--json"))
    write_table("t.csv", table[np.argsort(table[:, 1])], decimals=3)
    after = json.loads(run(*OWN, "evaluate", "run", "--json"))
    assert (after["samples"], after["loss"]) == (20, pytest.approx(before["loss"], rel=0.01))
    assert "20 of the samples chose the weights" in run(*OWN, "evaluate", "run")
    write_table("t.csv", table * [1, 9, 1, 9, 1, 9, 1])
    assert "may be training samples in another form" in refused(*OWN, "evaluate", "run")


@pytest.mark.slow
def test_a_resume_refuses_one_replaced_row_of_any_split(run, refused, table):
    more = *OWN, "resume", "run", "epochs=2", "extend=keep"
    for index in (held_out("run")[1], max(set(range(200)) - set(held_out("run")))):
        changed = table.copy()
        changed[index, -1] += 1
        write_table("t.csv", changed)
        assert "is not the data that the run" in refused(*more)
    write_table("t.csv", table)
    run(*more)


def test_evaluate_names_trained_groups_and_no_finding_of_the_runs_own_data(run, table):
    assert "The val split has only 2 of the groups" in run(*OWN, "evaluate", "run")
    write_table("new.csv", np.column_stack([table[:, 0], np.random.default_rng(1).normal(size=(200, 6))]))
    out = run(*OWN, "evaluate", "run", "new.csv")
    assert "all, 200 samples" in out
    assert "The run was trained on 18 of these groups" in out
    assert "The val split" not in out


@pytest.mark.slow
def test_init_from_keeps_the_earlier_split_and_passes_on_what_was_trained_on(run, table):
    write_table("rounded.csv", table, decimals=4)
    run(*OWN, "train", "tones", "rounded.csv", "--out", "second", "epochs=1", "init_from=run", "seed=5")
    assert held_out("second") == held_out("run")
    write_table("new.csv", np.column_stack([table[:, 0] + 20, np.random.default_rng(1).normal(size=(200, 6))]))
    run(*OWN, "train", "tones", "new.csv", "--out", "third", "epochs=1", "init_from=second")
    assert json.loads(run(*OWN, "evaluate", "third", "t.csv", "--json"))["samples"] == 20


def test_neither_a_run_nor_a_config_can_have_a_file_run(run, refused):
    run(*TRAIN, "run", "epochs=1")
    forget()
    Path("config.yaml").write_text(f"recipe: {OWN[1]}")
    for arguments in (["evaluate", "run"], ["train", "tones", "sounds"], ["train", "config.yaml", "sounds"]):
        assert "treadle --recipe FILE.py" in refused(*arguments)
    assert "tones" not in sys.modules
    assert "run" in run("report", "run")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def model(", "def network(", "lacks the method(s) model"),
        ('{"train": Sounds(files, classes)}', "Sounds(files, classes)", "must give a dict of data sets"),
        ("*/*.wav", "*.wav", "train split of sounds must"),
        ("files = sorted(", "self.facts['where'] = data\n        files = sorted(", "stored as JSON"),
        ("files = sorted(", "self.facts['names'] = {0: 'a'}\n        files = sorted(", "keys are text"),
        ('{"loss": nn', '{"criterion": nn', "scoring gave 'criterion'"),
        ("Settings(recipes.Settings)", "Settings", "subclass of treadle.recipes.Settings"),
        ('"fixed"', '"never"', "on_resume='never' is unknown"),
    ],
)
def test_mistakes_are_named(refused, old, new, message):
    edit(old, new)
    assert message in refused(*TRAIN, "run")


@pytest.mark.slow
@pytest.mark.parametrize(("recipe_path", "has_init"), [("my_tones/", False), ("my_tones/recipe.py", True)])
def test_a_recipe_may_be_a_package_with_relative_imports(recipe_path, has_init):
    Path("my_tones").mkdir()
    Path("my_tones/helper.py").write_text("VALUE = 1\n")
    Path("my_tones/recipe.py").write_text(f"from .helper import VALUE\n{EXAMPLE.read_text()}")
    if has_init:
        Path("my_tones/__init__.py").touch()
    command = "--recipe", recipe_path, "train", "tones", "sounds", "--out", "run", "epochs=1"
    assert processes.call(command_in_child, *command) == 0


def test_a_folder_without_a_recipe_or_with_a_taken_name_is_refused(refused):
    assert "folder with a recipe.py" in refused("--recipe", "sounds", "runs")
    Path("json").mkdir()
    Path("json/recipe.py").touch()
    assert "Another module is called json" in refused("--recipe", "json", "runs")
