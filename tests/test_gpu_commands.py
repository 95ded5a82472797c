"""The recipes and the commands on a CUDA device. `make test-gpu` runs these; without one they skip."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import processes, tiny
from support.recipes import EXTRA_SETTINGS, WRITE_DATA, WRITE_IMAGES, die_at_the_second_epoch
from support.scenes import train
from support.tiny import result

from treadle._vision.transformer_names import DEFAULT_TRANSFORMER

pytestmark = pytest.mark.gpu


def inputs():
    return "data/images" if Path("data/images").exists() else "data"


def scores(folder):
    return json.loads(Path(folder, "scores.json").read_text())["scores"]


def test_the_command_finds_the_gpu():
    subprocess.run([sys.executable, "-m", "treadle", "train", "classify", "digits", "--out", "run"], check=True)
    assert (tiny.record()["attempts"][0]["device"], tiny.record()["status"]) == ("cuda", "finished")
    assert scores("run")["accuracy"] > 0.97


@pytest.mark.parametrize("recipe", WRITE_DATA)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_recipes_repeat_to_the_bit_with_deterministic_kernels_alone(run, recipe, precision):
    WRITE_DATA[recipe]()
    for folder in ("run", "again"):
        run(*train(recipe, "device=cuda", f"precision={precision}", *EXTRA_SETTINGS[recipe], out=folder))
    assert result("run") == result("again")
    assert "deterministic implementation" not in Path("run/log.txt").read_text()
    if recipe != "timeseries":
        assert "FLOPs a sample" in run("slim", "run", "--flops", "0.6", "device=cuda")
    assert " in run" in run("predict", "run", inputs())


def on_a_transformer(recipe, *settings, out="run"):
    """Return the command for the default model's architecture, with random weights."""
    given = [f"model={DEFAULT_TRANSFORMER}", "pretrained=false", "image_size=64", "batch_size=8", "epochs=3"]
    return ["train", recipe, "data", "--out", out, *given, "views=2", "checkpoint_every=2", *settings]


@pytest.mark.parametrize("recipe", WRITE_IMAGES)
@pytest.mark.parametrize("freeze", ["freeze=1", "freeze=0.5"])
def test_a_killed_run_on_a_transformer_resumes_on_the_same_bytes(run, recipe, freeze):
    WRITE_IMAGES[recipe]()
    run(*on_a_transformer(recipe, freeze, out="whole"))
    assert processes.call(die_at_the_second_epoch, *on_a_transformer(recipe, freeze)) == -signal.SIGKILL
    assert "Resuming run" in run(*on_a_transformer(recipe, freeze))
    assert result("run") == result("whole")
    assert scores("run") == scores("whole")
    is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    assert tiny.record()["info"]["settings"]["precision"] == ("bf16" if is_native else "fp32")


@pytest.mark.parametrize("recipe", WRITE_IMAGES)
def test_a_transformer_that_trained_on_a_gpu_is_scored_shipped_and_slimmed(run, recipe):
    WRITE_IMAGES[recipe]()
    run(*on_a_transformer(recipe, "freeze=1"))
    for device in ("cuda", "cpu"):
        run("evaluate", "run", f"device={device}")
        assert " in " in run("predict", "run", inputs(), "--out", f"on-{device}", f"device={device}")
    run("export", "run", "--out", "model.onnx")
    assert "FLOPs a sample" in run("slim", "run", "--flops", "0.6", "epochs=1")


@pytest.mark.parametrize("recipe", WRITE_IMAGES)
def test_the_folds_of_a_cross_validation_predict_together(run, recipe):
    WRITE_IMAGES[recipe]()
    run(*on_a_transformer(recipe, "freeze=1", "folds=2"))
    assert tiny.record("run/fold-2")["attempts"][0]["device"] == "cuda"
    assert scores("run")["samples"] > 0
