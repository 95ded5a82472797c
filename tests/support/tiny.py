"""Tiny runs. `noisy_run` has every source of randomness and state that a resume must reproduce."""

import json
import os
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

import treadle
from treadle import callbacks, metrics, schedules


def points(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long() + (inputs[:, 1] > 0).long())


def loader(count=12, batch_size=4, **options):
    return DataLoader(points(count), batch_size, **options)


def linear():
    treadle.seed(0)
    return nn.Linear(4, 3)


def network():
    treadle.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def trainer(model=None, optimizer=sgd, **options):
    loss = {} if options.keys() & {"objective", "update"} else {"loss": cross_entropy}
    defaults = {"run_dir": "run", "quiet": True, "device": "cpu", **loss}
    return treadle.Trainer(linear() if model is None else model, optimizer, **{**defaults, **options})


class Noisy(Dataset):
    def __init__(self, count, seed=0):
        self.points = points(count, seed)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        x, y = self.points[index]
        return x + 0.1 * (torch.randn(4) + np.random.randn() + random.random() + treadle.rng().random()), y


def fingerprinted(count, seed=0):
    """A `Noisy` set that says what it holds, which spares each fit the fork that samples its content."""
    dataset = Noisy(count, seed)
    dataset.fingerprint = f"{count} noisy points of seed {seed}"
    return dataset


class Crashed(Exception):
    pass


class At(callbacks.Callback):
    """At one step and hook: call `action`, send it to this process if it is a signal, or else raise `Crashed`."""

    def __init__(self, step=None, action=None, hook="on_step", rank=None):
        self._step = step
        self._action = action
        self._hook = hook
        self._rank = rank

    def _fire(self, hook, trainer):
        if (hook, trainer.step) == (self._hook, self._step) and self._rank in (None, int(os.environ.get("RANK", 0))):
            if self._action is None:
                raise Crashed
            if callable(self._action):
                self._action(trainer)
            else:
                os.kill(os.getpid(), self._action)

    def on_gradients(self, trainer):
        self._fire("on_gradients", trainer)

    def on_step(self, trainer):
        self._fire("on_step", trainer)

    def on_eval(self, trainer, scores):
        self._fire("on_eval", trainer)

    def on_end(self, trainer):
        self._fire("on_end", trainer)


class Jitter(callbacks.Callback):
    """A user's callback whose state and random draws both reach the weights."""

    def __init__(self):
        self.calls = 0

    def on_batch(self, trainer):
        self.calls += 1
        with torch.no_grad():
            trainer.model[-1].bias += 1e-3 * random.random() / self.calls


def noisy_run(
    folder, *, at=None, workers=0, epochs=3, samples=22, batch_size=6, context=None, dataset=fingerprinted, **options
):
    defaults = {
        "optimizer": lambda model: torch.optim.AdamW(model.parameters(), 0.05),
        "metrics": {"accuracy": metrics.Accuracy(), "f1": metrics.F1(3), "auroc": metrics.AUROC()},
        "callbacks": [callbacks.EarlyStop(patience=1000), callbacks.Freeze("0", "1", steps=2), Jitter(), at or At()],
        "schedule": [schedules.warmup(steps=3), schedules.cosine(), schedules.plateau("train/f1", 1, factor=0.9)],
        "ema": 0.9,
        "clip": 1.0,
        "checkpoint_every": 1,
    }
    run = trainer(network(), run_dir=folder, **{**defaults, **options})
    loading = {"num_workers": workers, "multiprocessing_context": context}
    train = DataLoader(dataset(samples), batch_size, shuffle=True, **loading)
    return run, run.fit(train, DataLoader(dataset(10, seed=1), 4, **loading), epochs=epochs)


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoints/step-*"))


def result(folder):
    """The bytes of all that a run must reproduce: its last checkpoint, the weights that it names, and its logs."""
    last = checkpoints(folder)[-1]
    kept = json.loads((last / "manifest.json").read_text())["weights"]
    files = [*last.iterdir(), *(Path(folder, "weights", name) for name in kept)]
    return {file.name: file.read_bytes() for file in [*files, Path(folder, "steps.jsonl"), Path(folder, "history.csv")]}


def logged(folder="run", key=None):
    rows = [json.loads(line) for line in Path(folder, "steps.jsonl").read_text().splitlines()]
    return rows if key is None else [row.get(key) for row in rows]


def record(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def same(one, other):
    one, other = (item.state_dict() if isinstance(item, nn.Module) else item for item in (one, other))
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def scripted(values, **options):
    """A trainer whose `val/score`, where higher is better, follows a script, one value per epoch."""
    trainers = []
    score = metrics.Collected(lambda output, target: values[trainers[0].epoch - 1], higher_is_better=True)
    trainers.append(trainer(metrics={"score": score}, **options))
    return trainers[0]
