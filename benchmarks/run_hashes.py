"""Print the hashes of tiny runs. A refactor must leave every line as it was.

Usage: python benchmarks/run_hashes.py [NAME ...] > before.txt
The names choose among the runs: library, library-3, a recipe's name, tones and slim.
The hashes depend on the CPU and on torch, so compare only those of one machine.
"""

import hashlib
import os
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
os.environ["OPENCV_FOR_THREADS_NUM"] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
from scipy.io import wavfile  # noqa: E402
from support import photos, processes, recipes, scenes, tiny  # noqa: E402

from treadle._cli.main import app  # noqa: E402


def command(*arguments):
    app([str(argument) for argument in arguments], standalone_mode=False)


def library():
    tiny.noisy_run("run", micro_batch=4, dataset=tiny.Noisy)


def library_on_three_processes():
    processes.results_on(3, tiny.noisy_run, "run", samples=34, batch_size=9, quiet=True, dataset=tiny.Noisy)


def classify():
    photos.class_folders("data")
    command("train", "classify", "data", "--out", "run", *photos.QUICK)
    command("predict", "run", "data", "--out", "predicted")


def recipe(name):
    recipes.WRITE_DATA[name]()
    command(*scenes.train(name, *recipes.EXTRA_SETTINGS[name]))
    command("predict", "run", "data/images" if Path("data/images").exists() else "data", "--out", "predicted")


def users_recipe():
    for number, name in enumerate(["high", "low"] * 20):
        frequency = (name == "high") + 0.2 + number / 4000
        Path("data", name).mkdir(parents=True, exist_ok=True)
        wavfile.write(f"data/{name}/{number}.wav", 8000, (9000 * np.sin(np.arange(1024) * frequency)).astype("<i2"))
    command("--recipe", ROOT / "examples/tones.py", "train", "tones", "data", "--out", "run", "epochs=2")
    command("predict", "run", *sorted(Path("data/low").iterdir()), "--out", "predicted")


def slim():
    photos.class_folders("data")
    command("train", "classify", "data", "--out", "wide", *photos.QUICK)
    command("slim", "wide", "--flops", "0.5", "--out", "run")


RUNS = {
    "library": library,
    "library-3": library_on_three_processes,
    "classify": classify,
    **{name: partial(recipe, name) for name in recipes.WRITE_DATA},
    "tones": users_recipe,
    "slim": slim,
}


def results():
    """The last checkpoint, the history, the scores, the pictures and the predictions."""
    files = [*tiny.checkpoints("run")[-1].glob("*.safetensors"), Path("run/history.csv"), Path("run/steps.jsonl")]
    files += [*Path("run").glob("scores.json"), *Path("run").glob("pictures/*/*"), *Path("predicted").rglob("[!.]*.*")]
    return sorted(files)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or RUNS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ["XDG_CACHE_HOME"] = str(Path(folder, "cache"))
            with redirect_stdout(sys.stderr):
                RUNS[name]()
            for file in results():
                content = file.read_bytes().replace(os.fsencode(folder), b"")
                print(name, file.as_posix(), hashlib.sha256(content).hexdigest()[:16], flush=True)
