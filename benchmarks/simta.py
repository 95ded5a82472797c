"""SimTA on its published synthetic test, through the command; and its cost as a series grows.

python benchmarks/simta.py accuracy [--seeds 0 1 2 3 4] [key=value ...]
python benchmarks/simta.py length
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LinearRegression

from treadle._builtin_recipes.timeseries.simta import SimTA

SERIES = 10_000
POINTS = 10
TRAINING = 8_000
SETTINGS = {"model": "simta", "label": "y1,y2,y3", "normalise": "standard", "layers": 6, "width": 64, "members": 1}
SETTINGS |= {"dropout": 0, "batch_size": 128, "schedule": "one_cycle", "lr": 0.01, "epochs": 50, "validate_every": 10}
SETTINGS |= {"val_share": 0.05, "weight_decay": 0.01}  # chosen on the draw of seed 5


def draw(seed):
    """Times, noisy values, and the targets: noisy ones to train on, and clean ones to score."""
    rng = np.random.default_rng(seed)
    w, b = rng.integers(-10, 10, 10), rng.uniform(-10, 10, 10)
    alpha, beta = rng.uniform(-2, 2, 10), rng.uniform(-5, 5, 10)
    times = np.column_stack([np.zeros(SERIES), rng.uniform(0, 2, (SERIES, POINTS - 1)).cumsum(1)])
    moments = np.column_stack([times, times[:, -1:] + (1, 2, 3)])
    clean = (alpha * np.sin(np.pi * w * moments[..., None] + b) + beta).sum(2)
    noisy = clean + rng.normal(0, 0.5, clean.shape)
    return times, noisy[:, :POINTS], np.vstack([noisy[:TRAINING, POINTS:], clean[TRAINING:, POINTS:]])


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def score(seed, folder, overrides):
    times, values, targets = draw(seed)
    points = ((n, *point) for n in range(SERIES) for point in zip(times[n], values[n], strict=True))
    write(folder / "data/series.csv", [("id", "time", "x"), *points])
    labels = ((n, "train" if n < TRAINING else "test", *target) for n, target in enumerate(targets))
    write(folder / "data/labels.csv", [("id", "split", "y1", "y2", "y3"), *labels])
    settings = [
        f"{key}={value}" for key, value in (SETTINGS | dict(override.split("=") for override in overrides)).items()
    ]
    command = [sys.executable, "-m", "treadle", "train", "timeseries", folder / "data", "--out", folder / "run"]
    subprocess.run([*command, *settings], check=True, stdout=sys.stderr)
    inputs = np.column_stack([times, values])
    line = LinearRegression().fit(inputs[:TRAINING], targets[:TRAINING]).predict(inputs[TRAINING:])
    others = [((guess - targets[TRAINING:]) ** 2).mean() for guess in (line, targets[:TRAINING].mean(0))]
    return [json.loads((folder / "run/scores.json").read_text())["scores"]["mse"], *others]


def accuracy(seeds, overrides):
    rows = {}
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            rows[f"seed {seed}"] = score(seed, Path(folder), overrides)
    for name, errors in (rows | {"mean": np.mean(list(rows.values()), 0)}).items():
        print("{}: SimTA {:.2f}, linear regression {:.2f}, the mean {:.2f}".format(name, *errors))


def length():
    """One series through six layers of 256, forward and backward. Memory is what is kept for the backward pass."""
    model = SimTA([[0]], 256, 6)
    for steps in (1_250, 2_500, 5_000, 10_000):
        ages = torch.rand(1, steps).mul(2).cumsum(1).flip(1)
        values = torch.randn(1, steps, 1)
        kept = {}
        seconds = []

        def keep(tensor, kept=kept):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(ages, values)
        for _ in range(3):
            start = time.process_time()
            model(ages, values).sum().backward()
            seconds.append(time.process_time() - start)
        print(f"{steps:6,} steps: {min(seconds):.2f} CPU s, {sum(kept.values()) / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("measure", choices=["accuracy", "length"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments, overrides = parser.parse_known_args()
    if arguments.measure == "accuracy":
        accuracy(arguments.seeds, overrides)
    else:
        length()
