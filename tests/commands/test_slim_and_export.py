"""`treadle slim`, `treadle export` and `treadle.load`."""

import csv
import importlib.util
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import processes, tiny
from support.paths import EXAMPLES
from support.photos import QUICK, class_folders, command_in_child
from support.recipes import WRITE_DATA
from support.scenes import train

import treadle
from treadle._export.onnx_export import OnnxSession, to_onnx
from treadle._recipes.core.export_spec import ExportedModel, ExportSpec
from treadle.errors import RunError, SettingError

EXAMPLE = EXAMPLES / "onnx_classify.py"
SLIM = ("slim", "run", "--flops", "0.6")


@pytest.fixture
def classifier(run):
    files = class_folders("data")
    run("train", "classify", "data", "--out", "run", *QUICK[:2], "epochs=4", "batch_size=8")
    return files


def exported(run, folder):
    out = run("export", folder, "--out", "out/model.onnx")
    assert "Largest difference from PyTorch" in out
    assert {path.name for path in Path("out").iterdir()} == {"model.onnx", ".model.onnx.treadle"}
    assert str(Path(treadle.__file__).parent).encode() not in Path("out/model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("out/model.onnx")
    return session, {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}


def table(path):
    return list(csv.reader(Path(path).read_text().splitlines()))[1:]


@pytest.mark.slow
def test_a_slimmed_run_is_an_ordinary_one_and_its_export_labels_photos_without_torch(run, classifier):
    assert "FLOPs a sample" in run(*SLIM)
    shutil.rmtree("run")
    shutil.move("run-slim", "run")
    scores = json.loads(Path("run/slim.json").read_text())
    assert json.loads(run("evaluate", "run", "--json"))["accuracy"] == scores["after"]["accuracy"] == 1
    assert "Resuming run" in run("resume", "run", "epochs=3", "extend=stretch")
    run(*SLIM, "--out", "twice")
    again = json.loads(Path("twice/slim.json").read_text())
    assert again["after"]["flops"] <= 0.6 * again["before"]["flops"] == 0.6 * scores["after"]["flops"]
    assert exported(run, "twice")[1]["classes"] == ["blue", "green", "red"]
    run("predict", "twice", *classifier)
    script = f"import runpy, sys; runpy.run_path({str(EXAMPLE)!r}); assert not {{'torch', 'cv2'}} & set(sys.modules)"
    lines = subprocess.check_output([sys.executable, "-c", script, "out/model.onnx", *classifier], text=True)
    loaded = treadle.load("twice").predict(*classifier)
    for line, row, probabilities in zip(
        lines.splitlines(), table("twice/predictions/predictions.csv"), loaded, strict=True
    ):
        assert line.split("\t")[:2] == row[:2]
        assert float(line.split("\t")[2]) == pytest.approx(max(map(float, row[2:])), abs=0.01)
        assert (probabilities[0], probabilities[1]) == (row[0], pytest.approx(np.array(row[2:], float), abs=1e-6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("segment", ["flip_test=true"]),
        ("keypoints", ["flip_test=true"]),
        ("reid", []),
        ("handpose", []),
        ("timeseries", []),
        ("timeseries", ["model=simta"]),
    ],
    ids=str,
)
def test_each_recipe_is_slimmed_exported_and_loaded(run, refused, recipe, settings):
    WRITE_DATA[recipe]()
    run(*train(recipe, "epochs=1", *settings))
    if recipe == "timeseries":
        assert "it has no convolutions" in refused(*SLIM)
    else:
        run(*SLIM, "--sparse-epochs", str(int(recipe != "handpose")))
    folder = "run" if recipe == "timeseries" else "run-slim"
    inputs = "data/images" if "flip" in str(settings) else "data"
    session, about = exported(run, folder)
    model = treadle.load(folder)
    assert about == json.loads(json.dumps(model.about))
    names, answers = zip(*model.predict(inputs), strict=True)
    run("predict", folder, inputs, "--out", "found")
    dataset = model._job.unlabelled([inputs])[0]
    if recipe == "segment":
        assert np.array_equal(answers[0], Image.open(f"found/masks/{names[0]}.png"))
        image = Image.open("data/images/0.png").resize((96, 64))
        image.save("fits.png")
        logits = session.run(None, {"images": np.asarray(image)[None]})[0]
        assert (logits[0].argmax(0) == model.predict("fits.png")[0][1]).mean() > 0.999
    elif recipe == "keypoints":
        wanted = json.loads(Path("found/predictions.json").read_text())[0]["keypoints"]
        crop = dataset[0]
        points = session.run(None, {"images": crop.image[None].numpy()})[0][0, :, :2]
        in_image = points @ crop.view[:, :2].numpy().T + crop.view[:, 2].numpy()
        assert in_image == pytest.approx(np.reshape(wanted, (-1, 3))[:, :2], abs=0.02)
        assert (in_image, about["joints"][0]) == (pytest.approx(answers[0][:, :2], abs=0.02), "head")
    elif recipe == "reid":
        onnx_output = session.run(None, {"images": np.stack([dataset[n][0] for n in range(7)])})[0]
        assert onnx_output == pytest.approx(np.load("found/embeddings.npy")[:7], abs=1e-4)
        assert onnx_output == pytest.approx(np.stack(answers[:7]), abs=1e-4)
    elif recipe == "handpose":
        points = session.run(None, {"crops": dataset[0].depth[None].numpy()})[0][0]
        back = dataset[0].back.numpy()
        wanted = np.loadtxt("found/predicted.txt")[0].reshape(-1, 3)
        assert points @ back[:, :3].T + back[:, 3] == pytest.approx(wanted, abs=0.01)
        assert answers[0][:, :3] == pytest.approx(wanted, abs=0.01)
    else:
        for index in range(4):
            sample_inputs = {name: getattr(dataset[index], name)[None].numpy() for name in about["inputs"]}
            wanted = np.array(table("found/predictions.csv")[index][2:], float)
            assert session.run(None, sample_inputs)[0][0] == pytest.approx(wanted, abs=1e-4)
            assert answers[index] == pytest.approx(wanted, abs=1e-6)


@pytest.mark.slow
def test_slimming_killed_in_each_phase_ends_on_the_same_bytes(run, classifier):
    options = ("--sparse-epochs", "12", "epochs=12", "checkpoint_every=3")
    run(*SLIM, *options, "--out", "whole")
    moments = [
        (lambda: any(Path("killed/slimming/sparse/checkpoints").glob("step-*9")), (*SLIM, *options, "--out", "killed")),
        (lambda: '"finished"' in Path("killed/slimming/sparse/run.json").read_text(), ("resume", "killed")),
        (lambda: any(Path("killed/checkpoints").glob("step-*9")), (*SLIM, *options, "--out", "killed")),
    ]
    for number, (has_come, arguments) in enumerate(moments):
        process = processes.start(command_in_child, *arguments)
        processes.wait_until(has_come)
        os.killpg(process.pid, signal.SIGKILL)
        assert processes.finish(process) == -signal.SIGKILL
        assert Path("killed/slimming/cut.safetensors").exists() == (number == 2)
    assert "Resuming killed" in run("resume", "killed")
    assert tiny.result("killed") == tiny.result("whole")
    assert Path("killed/scores.json").read_text() == Path("whole/scores.json").read_text()


@pytest.mark.slow
def test_settings_can_be_changed_between_the_phases(run, classifier, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("treadle._slim.refitting.refit", lambda *_: sys.exit(143))
        for arguments in (SLIM, ("resume", "run-slim", "lr=0.002", "epochs=3")):
            with pytest.raises(AssertionError):
                run(*arguments)
    run("resume", "run-slim")
    assert (tiny.record("run-slim")["step"], tiny.record("run-slim")["settings"]["lr"]) == (12, 0.002)


@pytest.mark.slow
def test_three_ranks_slim(run, classifier):
    processes.results_on(3, quietly, *SLIM, "batch_size=9")
    assert json.loads(run("evaluate", "run-slim", "--json"))["accuracy"] == 1


def quietly(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        command_in_child(*arguments)


@pytest.mark.slow
def test_onnx_runtime_is_imported_only_once_its_telemetry_is_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    runpy.run_path(importlib.util.find_spec("treadle._export.onnx_export").origin)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.slow
def test_what_slim_and_export_refuse(run, refused, classifier):
    for arguments, text in [
        (("slim", "run"), "Give one budget"),
        ((*SLIM, "--channels", "0.5"), "Give one budget"),
        (("slim", "run", "--flops", "50"), "must be the share to keep"),
        (("slim", "run", "--flops", "0.001"), "cannot be slimmed to less than"),
        ((*SLIM, "--out", "run"), "run is another run"),
        ((*SLIM, "image_size=32"), "image_size belongs to the model or the data"),
        (("export", "run", "--out", "data/red/0.jpg"), "must be a .onnx or .safetensors file"),
        (("export", "data"), "it has no run.json"),
    ]:
        assert text in refused(*arguments)
    assert not Path("run-slim").exists()
    assert "no value called 'val/nonsense'" in refused(*SLIM, "monitor=nonsense")
    run(*SLIM)
    weights = next(Path("run-slim/weights").iterdir())
    assert "is slimmed" in refused("train", "classify", "data", *QUICK, f"init_from={weights}")
    assert "started with flops=0.6, not flops=0.7" in refused("slim", "run", "--flops", "0.7")
    assert "is a slimmed run" in refused("train", "classify", "data", "--out", "run-slim")
    assert "is slimmed" in refused("train", "classify", "data", *QUICK, "init_from=run-slim")
    classifier[0].unlink()
    assert "1 of the run's images are no longer there" in refused(*SLIM, "--out", "other")


def test_a_file_that_differs_from_pytorch_is_refused():
    model = torch.nn.Linear(3, 2).eval()
    inputs = {"x": torch.ones(2, 3)}
    session = OnnxSession(
        to_onnx(
            ExportedModel(model, ExportSpec(torch.nn.Module.__call__, *[{}] * 4)), inputs, [("batch", 3)], ["y"], {}
        )
    )
    assert session.differences(model, inputs)["y"] < 1e-6
    model.bias.data += 0.1
    with pytest.raises(RunError, match=r"y differ from PyTorch's by 0\.1"):
        session.differences(model, inputs)


class Ending(torch.nn.Module):
    def __init__(self, last):
        super().__init__()
        self.last = last

    def forward(self, *inputs):
        return self.last(inputs[0])


@pytest.mark.slow
@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo().min, None])
def test_masked_and_boolean_outputs_are_checked_too(mask):
    def ending(shift):
        return Ending(lambda x: x > shift if mask is None else (x + shift).masked_fill(x < 0, mask)).eval()

    inputs = {"x": torch.linspace(-1, 1, 8).view(2, 4)}
    session = OnnxSession(to_onnx(ending(0), inputs, [["batch", 4]], ["y"], {}))
    assert session.differences(ending(0), inputs) == {"y": 0}
    with pytest.raises(RunError, match="differ from PyTorch's"):
        session.differences(ending(0.5), inputs)


def test_load_says_what_it_needs():
    with pytest.raises(RunError, match="it does not exist"):
        treadle.load("nowhere")
    model = torch.nn.Linear(2, 1)
    trainer = treadle.Trainer(model, torch.optim.SGD(model.parameters()), loss=torch.nn.MSELoss(), run_dir="run")
    trainer.fit([(torch.ones(2, 2), torch.ones(2, 1))], epochs=1)
    with pytest.raises(SettingError, match="pass its model too"):
        treadle.load("run")
    with pytest.raises(SettingError, match="do not fit the model"):
        treadle.load("run", torch.nn.Linear(3, 1))
