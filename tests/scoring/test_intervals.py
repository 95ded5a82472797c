"""Confidence intervals hold the true score as often as they claim, and resample groups where known."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score
from support import processes, tiny
from support.paths import BENCHMARKS
from support.recipes import EXTRA_SETTINGS, WRITE_DATA, WRITE_LARGER_DATA
from support.scenes import train
from torch import nn
from torch.nn.functional import one_hot
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import treadle
from treadle import metrics
from treadle._builtin_recipes.keypoints import coco_ap, weighted_ap
from treadle._builtin_recipes.reid import ranking
from treadle.errors import DataError

SIMULATION = runpy.run_path(str(BENCHMARKS / "interval_coverage.py"))
Grouped = SIMULATION["Grouped"]


def intervals(scored, output, target, size=8, pair=lambda batch: batch):
    return intervals_of(scored, TensorDataset(output, target), size, pair)


def intervals_of(scored, dataset, size=8, pair=lambda batch: batch):
    objective = lambda model, batch: treadle.Result(torch.zeros(()), *pair(batch))  # noqa: E731
    run = tiny.trainer(nn.Identity(), None, objective=objective, metrics=scored)
    return run.evaluate(DataLoader(dataset, size), intervals=True)


def limits(scores, name):
    return scores[f"{name}_low"], scores[f"{name}_high"]


def clopper_pearson(hits, count):
    return tuple(stats.binomtest(hits, count).proportion_ci())


def classified(classes, *shape):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(4, (24, classes, *shape), generator=generator).float()
    return scores, torch.randint(classes, (24, *shape), generator=generator)


@pytest.mark.parametrize(("hits", "count"), [(18, 18), (17, 18), (9, 18), (0, 18), (3, 3), (297, 300)])
def test_a_share_of_independent_samples_gets_clopper_and_pearsons_interval(hits, count):
    output = (torch.arange(count) < hits).long()
    scores = intervals({"accuracy": metrics.Accuracy()}, output, torch.ones_like(output), 64)
    low, high = clopper_pearson(hits, count)
    assert limits(scores, "accuracy") == pytest.approx((low, high), abs=0.05 * (high - low))
    assert scores["interval_groups"] == count


def test_a_perfect_score_on_few_samples_is_not_certain():
    labels = torch.arange(18) % 2
    kinds = (metrics.F1, metrics.Precision, metrics.Recall, metrics.IoU, metrics.AUROC, metrics.AveragePrecision)
    scored = {metric_class.__name__: metric_class() for metric_class in kinds}
    scored["function"] = lambda output, target: (output.argmax(1) == target).double().mean()
    scores = intervals(scored, one_hot(labels).float(), labels)
    for name in scored:
        assert 0.6 < scores[f"{name}_low"] < 0.85, name
        assert scores[name] == scores[f"{name}_high"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "accuracy, 20 unequal patients",
        "F1, 100 samples, a rare class",
        "AUROC, 20 patients",
        "mIoU, 10 images",
        "MAE, 20 log-normal errors",
    ],
)
def test_the_interval_holds_the_true_score_in_simulated_sets(name):
    measured = SIMULATION["measure"](SIMULATION["cases"]()[name], 50)
    assert measured.coverage >= 0.9


def copied_samples(copies=5):
    """14 of 20 samples are right."""
    groups = np.tile(np.arange(20), copies)
    return Grouped((groups < 14).astype(int), np.ones_like(groups), torch.from_numpy(groups))


@pytest.mark.parametrize("wrap", [lambda whole: whole, lambda whole: ConcatDataset([Subset(whole, range(7, 60))] * 2)])
def test_copies_in_one_group_count_once(wrap):
    scores = intervals_of({"accuracy": metrics.Accuracy()}, wrap(copied_samples()))
    assert scores["interval_groups"] == 20
    assert limits(scores, "accuracy") == pytest.approx(clopper_pearson(14, 20), abs=0.05)


def test_more_groups_than_are_drawn_one_by_one():
    groups = np.arange(600).repeat(2)
    scores = intervals_of({"accuracy": metrics.Accuracy()}, Grouped(groups % 2, groups * 0, groups), 256)
    assert scores["interval_groups"] == 600
    assert limits(scores, "accuracy") == pytest.approx(clopper_pearson(300, 600), abs=0.007)


def test_two_groups_give_no_limits_and_none_is_a_group_of_its_own():
    scored = {"accuracy": metrics.Accuracy(), "auroc": metrics.AUROC(), "mae": metrics.MAE()}
    output = torch.linspace(0, 1, 8)
    target = torch.arange(8) % 2
    scores = intervals_of(scored, Grouped(output, target, "aaaabbbb"))
    assert scores.keys() == {*scored, "loss", "samples", "interval_groups"}
    assert scores["interval_groups"] == 2
    assert intervals_of(scored, Grouped(output, target, [*"aaaaa", None, None, np.nan]))["interval_groups"] == 4
    with pytest.raises(DataError, match=r"sample_group\(0\) gave \{\}"):
        intervals_of(scored, Grouped(output, target, [{}] * 8))


def _of_copied_samples(size=7):
    return intervals_of({"accuracy": metrics.Accuracy(), "mae": metrics.MAE()}, copied_samples(), size)


@pytest.mark.slow
def test_neither_the_batch_size_nor_the_processes_change_an_interval():
    expected = pytest.approx(_of_copied_samples(100), rel=1e-5)
    assert _of_copied_samples() == expected
    assert processes.results_on(2, _of_copied_samples) == [expected] * 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", WRITE_DATA)
def test_each_score_of_a_recipe_lies_within_an_interval_that_has_a_width(run, recipe):
    WRITE_LARGER_DATA[recipe]()
    length = ["epochs=20", "validate_every=20"] if recipe == "detect" else ["epochs=1"]  # it has to find something
    run(*train(recipe, *length, "val_share=0.6", *EXTRA_SETTINGS[recipe]))
    final = json.loads(Path("run/scores.json").read_text())
    scores = final["scores"]
    assert 3 <= scores["interval_groups"] <= scores["samples"]
    assert recipe != "reid" or scores["interval_groups"] < scores["samples"]
    for name in final["headline"]:
        low, high = limits(scores, name)
        assert low - 1e-5 <= scores[name] <= high + 1e-5, name
        assert low < high, name


@pytest.mark.parametrize("metric_class", [metrics.AUROC, metrics.AveragePrecision])
@pytest.mark.parametrize("task", ["binary", "classes", "pixels", "labels"])
def test_a_ranking_with_whole_weights_is_that_of_repeated_samples(metric_class, task):
    pixel_shape = [3] if task == "pixels" else []
    output, target = classified(2 if task == "binary" else 4, *pixel_shape)
    target = one_hot(target) if task == "labels" else target
    target.view(-1)[5] = -100
    metric = metric_class()
    metric.update(output, target)
    weights = np.random.default_rng(0).integers(1, 4, (5, 24))
    repeated = [torch.from_numpy(np.arange(24).repeat(draw)) for draw in weights]
    expected = [float(metric_class()(output[rows], target[rows])) for rows in repeated]
    assert metric.weighting()[1](weights.astype(float)).mean(1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric_class", "oracle"), [(metrics.AUROC, roc_auc_score), (metrics.AveragePrecision, average_precision_score)]
)
def test_a_weighted_ranking_is_scikit_learns(metric_class, oracle):
    rng = np.random.default_rng(0)
    output = rng.integers(5, size=30) / 4
    target = rng.integers(2, size=30)
    weights = rng.exponential(size=30)
    metric = metric_class()
    metric.update(torch.from_numpy(output), torch.from_numpy(target))
    assert metric.weighting()[1](weights[None]).item() == pytest.approx(oracle(target, output, sample_weight=weights))


def test_cocos_weighted_ap_is_that_of_repeated_images():
    rng = np.random.default_rng(0)
    images = np.arange(8).repeat(2)
    points = rng.uniform(0, 100, (16, 4, 2))
    predicted = np.dstack([points + rng.normal(0, rng.uniform(1, 15, (16, 1, 1)), points.shape), rng.random((16, 4))])

    def entries(counts):
        figures = [(n, (image, copy)) for n, image in enumerate(images) for copy in range(counts[image])]
        truths = [coco_ap.truth_entry(image, points[n], (0, 0, 100, 100), 5000) for n, image in figures]
        return truths, [coco_ap.result_entry(image, predicted[n]) for n, image in figures], [0.1] * 4

    support, weighted = weighted_ap.weighting(coco_ap.match_results(*entries([1] * 8)))
    counts = rng.integers(1, 4, (3, 8))
    assert support.sum() == 16
    expected = [coco_ap.average_precision(*entries(draw)) for draw in counts]
    assert weighted(counts[:, images].astype(float))[:, 0] == pytest.approx(expected)


def test_only_identities_with_a_query_to_answer_bear_on_retrieval():
    identities = np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 5])
    tags = np.column_stack([identities, np.arange(10), np.full(10, 3)])
    dataset = Grouped(np.eye(6)[identities], tags, identities)
    scores = intervals_of({"": ranking.Retrieval(rerank=False)}, dataset)
    assert scores["interval_groups"] == 4
    assert limits(scores, "rank1") == pytest.approx(clopper_pearson(4, 4), abs=0.02)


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
    scores = intervals({"share": Diagonal()}, labels, labels, 4, lambda batch: (torch.diag(batch[1] + 1), None))
    assert scores["interval_groups"] == 6
    assert limits(scores, "share") == pytest.approx(clopper_pearson(6, 6), abs=0.01)


def test_lists_with_an_item_per_sample_are_drawn_by_sample():
    counts = torch.arange(24) % 5
    boxes = lambda batch: ([torch.ones(count, 4) for count in batch[0]], batch[1])  # noqa: E731
    scored = {
        "boxes": lambda output, target: sum(map(len, output)) / len(output),
        "counts": lambda output, target: target.double().mean(),
    }
    scores = intervals(scored, counts, counts, 4, boxes)
    assert scores["boxes_low"] == scores["counts_low"] < scores["counts_high"] == scores["boxes_high"]


def test_independent_samples_are_all_counted_though_a_metric_rests_on_the_positive_ones():
    scored = {"accuracy": metrics.Accuracy(), "auprc": metrics.AveragePrecision()}
    dataset = Grouped(torch.linspace(0, 1, 30), (torch.arange(30) % 3 == 0).long(), None)
    assert intervals_of(scored, dataset)["interval_groups"] == 30
