"""How often the 95% intervals hold the true score, and how wide they are, on simulated test sets.

Usage: python benchmarks/interval_coverage.py [SETS [WORD ...]]
SETS is the number of test sets for each row, by default 200. The words choose rows by their names.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import metrics
from treadle._builtin_recipes.reid.listing import BOTH
from treadle._builtin_recipes.reid.ranking import Retrieval


class Case(NamedTuple):
    metric: Any
    draw: Callable
    """From a generator and a number of groups to outputs, targets, and each sample's group or None."""
    groups: int
    truth: float | None = None
    """By default the score of a very large set."""
    key: str | None = None
    """Which score, of a metric that gives several."""


class Measured(NamedTuple):
    truth: float
    coverage: float
    width: float
    spread: float
    """The width of the range in which 95% of the sets' scores lie."""


def labelled(rng, count, *, right, shares=(0.5, 0.5)):
    """Predicted classes. `right` is the chance of a hit, for all classes or for each."""
    classes = len(shares)
    target = rng.choice(classes, count, p=shares)
    if count < 10_000:  # a score is over the classes that occur, so let all occur
        while len(set(target)) < classes <= count / 5:
            absent = np.setdiff1d(np.arange(classes), target)
            target[rng.choice(count, len(absent), replace=False)] = absent
    is_hit = rng.random(count) < np.broadcast_to(right, classes)[target]
    return np.where(is_hit, target, (target + rng.integers(1, classes, count)) % classes), target, None


def patients(rng, count, *, right, alike, size=10, unequal=False):
    """Each patient has a chance of a hit. `alike` is the correlation within a patient."""
    sizes = np.ceil(size * rng.lognormal(-0.5, 1, count)).astype(int) if unequal else np.full(count, size)
    groups = np.repeat(np.arange(count), sizes)
    if alike == 1:
        chances = rng.random(count) < right
    else:
        chances = rng.beta(right * (1 / alike - 1), (1 - right) * (1 / alike - 1), count)
    target = rng.integers(2, size=len(groups))
    return np.where(rng.random(len(groups)) < chances[groups], target, 1 - target), target, groups


def failing_sites(rng, count):
    """At one site in ten the model only guesses."""
    groups = np.repeat(np.arange(count), 20)
    chances = np.where(rng.random(count) < 0.1, 0.5, 0.97)
    return (rng.random(len(groups)) < chances[groups]).astype(int), np.ones(len(groups), int), groups


def ranked(rng, count, *, area, positive=0.5, size=1):
    """Normal scores. The samples of a group share their label and most of their noise."""
    target = (np.arange(count) < round(positive * count)).astype(int).repeat(size)
    noise = 0.8 * rng.normal(size=count).repeat(size) + 0.6 * rng.normal(size=count * size)
    return target * 2**0.5 * stats.norm.ppf(area) + noise, target, np.arange(count).repeat(size)


def masks(rng, count, *, right):
    """Images of 200 pixels that differ in difficulty. A third class is in one image of five, the first among them."""
    target = (rng.random((count, 200)) < rng.beta(2, 4, (count, 1))).astype(int)
    target[::5, :20] = 2
    is_hit = rng.random(target.shape) < rng.beta(right * 10, (1 - right) * 10, (count, 1))
    return np.where(is_hit, target, (target + 1) % 2), target, None


def errors(rng, count, *, distribution):
    values = {
        "normal": lambda: rng.normal(size=count),
        "heavy": lambda: rng.standard_t(5, count),
        "lognormal": lambda: rng.lognormal(0, 1, count),
    }
    return values[distribution](), np.zeros(count), None


def joints(rng, count, *, right):
    """The errors of 14 joints, in figures that differ in difficulty. An error under 1 is a hit."""
    chances = rng.beta(right * 4, (1 - right) * 4, (count, 1))
    return 2.0 * (rng.random((count, 14)) > chances), np.zeros((count, 14)), None


def sightings(rng, count):
    """Four images of each identity, each on a camera of its own. Identities differ in how alike their images are."""
    identities = np.arange(count).repeat(4)
    noise = rng.uniform(0.3, 1.3, (count, 1))[identities] * rng.normal(size=(len(identities), 16))
    tags = np.column_stack([identities, np.arange(len(identities)), np.full(len(identities), BOTH)])
    return rng.normal(size=(count, 16))[identities] + noise, tags, identities


class Within(metrics.Summed):
    """As PCK and the success rates are."""

    higher_is_better = True

    def sums(self, output, target):
        return {"hits": ((output - target).abs() < 1).sum(), "count": target.numel()}

    def score(self, totals):
        return totals["hits"] / totals["count"]


def cases():
    all_cases = {}

    def add(name, metric, draw, groups, truth=None, **options):
        all_cases[name] = Case(metric, partial(draw, **options), groups, truth)

    for count, right in ((18, 0.9), (50, 0.99)):
        add(f"accuracy, {count} samples", metrics.Accuracy(), labelled, count, right, right=right)
    accuracy = partial(add, metric=metrics.Accuracy(), draw=patients)
    accuracy("accuracy, 3 patients", groups=3, truth=0.7, right=0.7, alike=0.3)
    accuracy("accuracy, 30 patients", groups=30, truth=0.7, right=0.7, alike=0.3, size=5)
    accuracy("accuracy, 20 unequal patients", groups=20, truth=0.9, right=0.9, alike=0.5, size=5, unequal=True)
    add("accuracy, 15 sites of which some fail", metrics.Accuracy(), failing_sites, 15, 0.923)
    rare = {"shares": (0.6, 0.36, 0.04), "right": (0.97, 0.95, 0.6)}
    add("F1, 100 samples, a rare class", metrics.F1(3), labelled, 100, **rare)
    add("F1, 100 samples of 20 classes", metrics.F1(20), labelled, 100, right=0.7, shares=[0.05] * 20)
    for name, metric_class in (("AUROC", metrics.AUROC), ("average precision", metrics.AveragePrecision)):
        add(f"{name}, 100 samples, 5 positive", metric_class(), ranked, 100, area=0.9, positive=0.05)
        add(f"{name}, 20 patients", metric_class(), ranked, 20, area=0.8, size=4)
    for count, right in ((10, 0.95), (100, 0.85)):
        add(f"mIoU, {count} images", metrics.IoU(3), masks, count, right=right)
    for count, right in ((10, 0.99), (100, 0.8)):
        add(f"PCK, {count} figures", Within(), joints, count, right, right=right)
    add("MSE, 10 normal errors", metrics.MSE(), errors, 10, 1.0, distribution="normal")
    add("MSE, 50 errors with heavy tails", metrics.MSE(), errors, 50, 5 / 3, distribution="heavy")
    add("MAE, 20 log-normal errors", metrics.MAE(), errors, 20, np.exp(0.5), distribution="lognormal")
    all_cases["reid's mAP, 15 identities"] = Case(Retrieval(rerank=False), partial(sightings), 15, key="map")
    return all_cases


class Grouped(TensorDataset):
    def __init__(self, output, target, groups):
        super().__init__(torch.as_tensor(output), torch.as_tensor(target))
        self.groups = groups

    def sample_group(self, index):
        return None if self.groups is None else self.groups[index]


def measure(case, sets):
    rng = np.random.default_rng(0)
    truth = case.truth
    name = f"score/{case.key}" if case.key else "score"
    if case.draw.func is sightings:  # a larger gallery is harder, so the truth is the mean over sets of this size
        drawn = (case.draw(rng, case.groups)[:2] for _ in range(500))
        truth = np.mean([case.metric(*map(torch.as_tensor, pair))[case.key] for pair in drawn])
    elif truth is None:
        output, target, _ = case.draw(rng, 20_000 if case.draw.func is masks else 200_000)
        truth = float(case.metric(torch.as_tensor(output), torch.as_tensor(target)))
    trainer = treadle.Trainer(
        torch.nn.Identity(),
        objective=lambda model, batch: treadle.Result(torch.zeros(()), *batch),
        metrics={"score": case.metric},
        device="cpu",
    )
    rows = []
    for _ in range(sets):
        evaluated = trainer.evaluate(DataLoader(Grouped(*case.draw(rng, case.groups)), 512), intervals=[name])
        rows.append([evaluated[name], evaluated[f"{name}_low"], evaluated[f"{name}_high"]])
    scores, lows, highs = np.array(rows).T
    coverage = np.mean((lows <= truth) & (truth <= highs))
    return Measured(truth, coverage, np.median(highs - lows), np.ptp(np.quantile(scores, [0.025, 0.975])))


if __name__ == "__main__":
    torch.set_num_threads(1)
    sets = int(sys.argv[1]) if sys.argv[1:] else 200
    print("| score and test set | true score | coverage | median width | spread |\n|---|---|---|---|---|")
    for name, case in cases().items():
        if not sys.argv[2:] or any(word in name for word in sys.argv[2:]):
            print("| {} | {:.2f} | {:.1%} | {:.2f} | {:.2f} |".format(name, *measure(case, sets)), flush=True)
