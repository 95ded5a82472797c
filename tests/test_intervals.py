"""The bootstrap's shortcuts give what drawing the samples one by one gives."""

import pytest
import torch
from support import tiny
from torch import nn
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import metrics


def intervals(scored, output, target, size=8, pair=lambda batch: batch):
    objective = lambda model, batch: treadle.Result(torch.zeros(()), *pair(batch))  # noqa: E731
    run = tiny.trainer(nn.Identity(), None, objective=objective, metrics=scored)
    return run.evaluate(DataLoader(TensorDataset(output, target), size), intervals=True)


def classified(classes, *shape):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(4, (24, classes, *shape), generator=generator).float()
    return scores, torch.randint(classes, (24, *shape), generator=generator)


@pytest.mark.parametrize("kind", [metrics.AUROC, metrics.AveragePrecision])
@pytest.mark.parametrize("task", ["binary", "classes", "pixels", "labels"])
def test_a_rankings_interval_is_that_of_scoring_each_draw(kind, task):
    output, target = classified(2 if task == "binary" else 4, *[3] * (task == "pixels"))
    target = one_hot(target) if task == "labels" else target
    target.view(-1)[5] = -100
    found = intervals({"fast": kind(), "plain": lambda output, target: kind()(output, target)}, output, target)
    assert found["fast_low"] < found["fast_high"]
    assert (found["fast_low"], found["fast_high"]) == pytest.approx((found["plain_low"], found["plain_high"]))


def test_classes_that_never_occur_change_no_interval():
    output, target = classified(4)
    padded = torch.cat([output, torch.full((24, 2000), -1.0)], 1)
    few, many = (intervals({"f1": metrics.F1(), "accuracy": metrics.Accuracy()}, x, target) for x in (output, padded))
    assert few["f1_low"] < few["f1_high"]
    assert many == pytest.approx(few)


def test_an_output_with_as_many_rows_as_samples_by_chance_is_not_cut():
    class Diagonal(metrics.Summed):
        def sums(self, output, target):
            return {"counts": output}

        def score(self, totals):
            return totals["counts"].trace() / totals["counts"].sum()

    labels = torch.arange(24) % 4
    found = intervals({"share": Diagonal()}, labels, labels, 4, lambda batch: (torch.diag(batch[1] + 1), None))
    assert found["share_low"] == found["share_high"] == 1


def test_lists_with_an_item_per_sample_are_drawn_by_sample():
    counts = torch.arange(24) % 5
    boxes = lambda batch: ([torch.ones(count, 4) for count in batch[0]], batch[1])  # noqa: E731
    scored = {
        "boxes": lambda output, target: sum(map(len, output)) / len(output),
        "counts": lambda output, target: target.double().mean(),
    }
    found = intervals(scored, counts, counts, 4, boxes)
    assert found["boxes_low"] == found["counts_low"] < found["counts_high"] == found["boxes_high"]
