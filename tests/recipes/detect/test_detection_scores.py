"""The scores of `detect`, against pycocotools and against counts made by hand."""

import math

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import f1_score
from support import processes
from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle import PerSample
from treadle._builtin_recipes.detect import matching
from treadle._builtin_recipes.detect.scores import detection_metrics
from treadle._builtin_recipes.detect.settings import DetectSettings
from treadle._builtin_recipes.detect.tensors import CROWD, DIFFICULT, OBJECT
from treadle._builtin_recipes.detect.threshold import DEFAULT_CONFIDENCE, ThresholdTuning, best_threshold

CLASSES = ["ant", "bee", "cat", "dog"]


def found(*rows):
    return torch.tensor(rows, dtype=torch.float32).reshape(-1, 6)


def labelled(*rows):
    """From rows of bounds, class and kind."""
    boxes = torch.tensor(rows, dtype=torch.float64).reshape(-1, 6)
    return torch.column_stack([boxes, (boxes[:, 2:4] - boxes[:, :2]).prod(1)])


def perfect(truth):
    objects = truth[truth[:, 5] == OBJECT]
    return torch.column_stack([objects[:, :5], torch.ones(len(objects))]).float()


def scores_of(outputs, targets, threshold=None, limit=100):
    scores = {}
    for name, metric in detection_metrics({"classes": CLASSES, "max_detections": limit}, threshold).items():
        for start in range(0, len(targets), 3):
            metric.update(PerSample(outputs[start : start + 3]), PerSample(targets[start : start + 3]))
        scores[name] = metric.compute()
        scores |= {f"{name}/{label}": value for label, value in zip(CLASSES, metric.per_class(), strict=False)}
    return scores


def random_images(seed, num_images=8, max_objects=8, max_detections=25):
    """Boxes on a coarse grid, so that IoUs, areas and confidences tie. No image has a dog, but some detections do."""
    rng = np.random.default_rng(seed)

    def boxes(count):
        corners = rng.integers(0, 4, (count, 2)) * 8
        return np.hstack([corners, corners + rng.choice([16, 24, 32, 40, 96, 104], (count, 1)) + corners % 16])

    outputs, targets = [], []
    for _ in range(num_images):
        count = rng.integers(max_objects + 1) * (rng.random() < 0.8)
        kinds = rng.choice([OBJECT, CROWD, DIFFICULT], count, p=[0.8, 0.1, 0.1])
        truth = labelled(*np.column_stack([boxes(count), rng.integers(0, 3, count), kinds]).tolist())
        truth[:, 6] *= torch.from_numpy(rng.choice([1, 0.5], count))
        count = rng.integers(max_detections + 1) * (rng.random() < 0.9)
        rows = np.column_stack([boxes(count), rng.integers(0, 4, count), rng.integers(1, 10, count) / 10])
        if len(truth):
            rows[::2, :5] = truth.numpy()[rng.integers(len(truth), size=len(rows[::2])), :5]
            rows[::2, :4] += rng.integers(-2, 3, (len(rows[::2]), 4))
        outputs.append(found(*rows.tolist()))
        targets.append(truth)
    return outputs, targets


def pycocotools_scores(outputs, targets, limit=100):
    """A difficult object is given to pycocotools as one of no size, in a copy for each detection that may take it."""

    def entry(image, row):
        left, top, right, bottom, label = row[:5]
        return {"image_id": image, "category_id": int(label), "bbox": [left, top, right - left, bottom - top]}

    annotations, results = [], []
    for image, (detections, truth) in enumerate(zip(outputs, targets, strict=True)):
        results += [{**entry(image, row), "score": row[5]} for row in detections.tolist()]
        for row in truth.tolist():
            annotation = {**entry(image, row), "iscrowd": int(row[5] == CROWD), "area": row[6]}
            annotations += [{**annotation, "area": -1}] * len(detections) if row[5] == DIFFICULT else [annotation]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(targets))],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": [{**annotation, "id": number} for number, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.params.maxDets = [limit]
    evaluation.evaluate()
    evaluation.accumulate()
    precisions = evaluation.eval["precision"][..., 0]  # (thresholds, recalls, classes, sizes)
    parts = {"ap": precisions[..., 0], "ap50": precisions[0, ..., 0], "ap75": precisions[5, ..., 0]}
    parts |= {f"ap_{size}": precisions[..., index] for index, size in enumerate(["small", "medium", "large"], 1)}
    for name in ("ap", "ap50"):
        parts |= {f"{name}/{label}": parts[name][..., index] for index, label in enumerate(CLASSES)}
    return {name: part[part > -1].mean() if (part > -1).any() else math.nan for name, part in parts.items()}


def assert_equals_pycocotools(outputs, targets, limit):
    scores = scores_of(outputs, targets, limit=limit)
    expected = pycocotools_scores(outputs, targets, limit)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("seed", range(12))
def test_ap_equals_pycocotools(seed):
    assert_equals_pycocotools(*random_images(seed), limit=8 if seed % 2 else 100)


def test_ap_equals_pycocotools_with_a_limit_above_100():
    outputs, targets = random_images(3, num_images=2, max_objects=6, max_detections=700)
    assert max(detections[:, 4].long().bincount(minlength=1).max() for detections in outputs) > 120
    assert_equals_pycocotools(outputs, targets, limit=120)


def grid_of_objects(count):
    return labelled(*[(n % 30 * 10, n // 30 * 10, n % 30 * 10 + 8, n // 30 * 10 + 8, 0, OBJECT) for n in range(count)])


@pytest.mark.parametrize("seed", range(4))
def test_fault_2_truth_against_itself_scores_1(seed):
    _, targets = random_images(seed)
    scores = scores_of(list(map(perfect, targets)), targets, threshold=0.5)
    errors = {name for name in scores if name.startswith(("false_alarms", "count_error"))}
    assert {scores[name] for name in errors} == {0}
    assert {value for name, value in scores.items() if name not in errors and not math.isnan(value)} == {1}


def test_fault_3_an_image_with_more_objects_than_the_limit_loses_none():
    truth = grid_of_objects(600)
    scores = scores_of([perfect(truth)], [truth], threshold=0.5)
    assert (scores["ap"], scores["ap_small"], scores["recall"], scores["count_error"]) == (1, 1, 1, 0)


def test_the_limit_of_ap_hides_no_false_alarm():
    detections = perfect(grid_of_objects(150))
    assert scores_of([detections], [grid_of_objects(1)], threshold=0.5)["false_alarms"] == 149


def test_fault_4_false_alarms_in_images_without_objects_count():
    truth = labelled((0, 0, 10, 10, 0, OBJECT))
    outputs = [found((0, 0, 10, 10, 0, 0.6)), found((0, 0, 10, 10, 0, 0.9)), found()]
    scores = scores_of(outputs, [truth, labelled(), labelled()], threshold=0.5)
    assert (scores["ap"], scores["precision"], scores["recall"]) == (0.5, 0.5, 1)
    assert scores["false_alarms"] == scores["count_error"] == pytest.approx(1 / 3)


def test_a_set_without_objects_has_false_alarms_and_no_ap():
    scores = scores_of([found((0, 0, 10, 10, 0, 0.9))], [labelled()], threshold=0.5)
    assert (scores["false_alarms"], scores["precision"]) == (1, 0)
    assert all(math.isnan(scores[name]) for name in ("ap", "ap50/ant", "ap_small", "recall"))


def test_a_model_that_finds_nothing_or_has_diverged_scores_0():
    for detections in (found(), found((math.nan,) * 4 + (0, math.nan))):
        scores = scores_of([detections], [grid_of_objects(3)], threshold=0.5)
        assert (scores["ap"], scores["recall"], scores["f1"], scores["count_error"]) == (0, 0, 0, 3)


def test_the_scores_at_a_threshold_are_those_counted_by_hand():
    truth = labelled(
        (0, 0, 10, 10, 0, OBJECT),
        (20, 0, 30, 10, 0, OBJECT),
        (40, 0, 50, 10, 1, OBJECT),
        (60, 0, 70, 10, 0, DIFFICULT),
        (80, 0, 90, 10, 0, DIFFICULT),
        (0, 50, 90, 90, 0, CROWD),
    )
    detections = found(
        (0, 0, 10, 10, 0, 0.7),  # a hit exactly at the threshold, which float32 rounds down
        (0, 0, 10, 11, 0, 0.7),  # the same object again
        (20, 0, 30, 10, 0, 0.69),
        (40, 0, 50, 10, 0, 0.9),  # of the wrong class
        (50, 0, 60, 10, 0, 0.9),
        (60, 0, 70, 10, 0, 0.9),
        (60, 0, 70, 11, 0, 0.9),
        (5, 55, 15, 65, 0, 0.9),
    )
    scores = scores_of([detections], [truth], threshold=0.7)
    expected = {"precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7, "false_alarms": 3, "count_error": 1}
    expected |= {"recall/ant": 1 / 2, "recall/bee": 0, "count_error/ant": 2, "count_error/bee": 1}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_all_metrics_match_an_image_once():
    matching._match_bytes.cache_clear()
    outputs, targets = random_images(1)
    evaluate(outputs, targets)
    assert matching._match_bytes.cache_info().misses == len(targets)


# Intervals and processes


class Images:
    def __init__(self, outputs, targets, groups):
        self.pairs = list(zip(outputs, targets, strict=True))
        self.groups = groups

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return self.pairs[index]

    def sample_group(self, index):
        return self.groups and self.groups[index]


def collate(pairs):
    return tuple(map(PerSample, zip(*pairs, strict=True)))


def evaluate(outputs, targets, intervals=False, groups=None):
    metrics = detection_metrics({"classes": CLASSES, "max_detections": 100}, 0.5)
    trainer = treadle.Trainer(nn.Linear(1, 1), objective=lambda _, batch: treadle.Result(torch.zeros(()), *batch))
    loader = DataLoader(Images(outputs, targets, groups), 2, collate_fn=collate)
    return trainer.evaluate(loader, intervals=intervals, metrics=metrics)


def test_a_weight_counts_as_so_many_copies_of_an_image():
    outputs, targets = random_images(0)
    for image, detections in enumerate(outputs):  # tied detections would be ranked otherwise among copies
        detections[:, 5] += torch.arange(len(detections)) * 1e-3 + image * 1e-5
    copies = [3, 1, 2, 1, 4, 1, 1, 2]
    metric = detection_metrics({"classes": CLASSES, "max_detections": 100}, None)["ap"]
    metric.update(PerSample(outputs), PerSample(targets))
    _, score_draws = metric.weighting()
    drawn = np.repeat(range(len(copies)), copies)
    expected = pycocotools_scores([outputs[image] for image in drawn], [targets[image] for image in drawn])
    assert np.nanmean(score_draws(np.array([copies]))) == pytest.approx(expected["ap"], abs=1e-12)


@pytest.mark.slow
def test_copies_of_images_in_one_group_do_not_narrow_the_intervals():
    outputs, targets = random_images(0, num_images=10)
    names = ["ap50", "f1", "false_alarms", "count_error"]
    once = evaluate(outputs, targets, names)
    grouped = evaluate(outputs * 4, targets * 4, names, groups=list(range(10)) * 4)
    ungrouped = evaluate(outputs * 4, targets * 4, names)
    assert grouped["interval_groups"] == 10
    for name in names:
        assert once[f"{name}_low"] < once[name] < once[f"{name}_high"]
        widths = [scores[f"{name}_high"] - scores[f"{name}_low"] for scores in (once, grouped, ungrouped)]
        assert widths[1] == pytest.approx(widths[0], rel=0.1)
        assert widths[2] < 0.7 * widths[0]


def test_perfect_scores_of_a_few_images_have_a_wide_interval():
    targets = [grid_of_objects(3)] * 5
    scores = evaluate(list(map(perfect, targets)), targets, ["ap", "recall"])
    assert scores["ap_high"] == scores["recall_high"] == 1
    assert max(scores["ap_low"], scores["recall_low"]) < 0.7


def scores_with_intervals():
    return repr(evaluate(*random_images(2, num_images=11), ["ap50", "f1", "count_error"]))


@pytest.mark.slow
def test_three_ranks_give_the_scores_and_intervals_of_one():
    assert processes.results_on(3, scores_with_intervals) == [scores_with_intervals()] * 3


# The threshold


def with_confidences(truth, confidences):
    detections = perfect(truth)
    detections[:, 5] = torch.as_tensor(confidences)
    return detections


def test_the_threshold_of_a_tiny_set_lies_midway_between_its_hits_and_false_alarms():
    detections = with_confidences(grid_of_objects(4), [0.9, 0.8, 0.2, 0.2])
    assert best_threshold([detections], [grid_of_objects(2)]) == 0.5


def test_unlabelled_objects_do_not_raise_the_threshold_above_a_half():
    detections = with_confidences(grid_of_objects(40), np.repeat([0.9, 0.7], 20))
    assert best_threshold([detections], [grid_of_objects(20)]) == 0.5


def test_the_threshold_of_a_large_set_has_about_the_best_f1():
    rng = np.random.default_rng(0)
    confidences = np.concatenate([rng.beta(4, 3, 300), rng.beta(2, 6, 600)])
    threshold = best_threshold([with_confidences(grid_of_objects(900), confidences)], [grid_of_objects(300)])

    def f1(least):
        return f1_score(np.arange(900) < 300, confidences >= least)

    assert f1(threshold) > max(map(f1, np.arange(0.2, 0.7, 0.02))) - 0.01


def tuning(tuned, confidence=None):
    recipe = ThresholdTuning()
    recipe.settings = DetectSettings(confidence=confidence)
    recipe.tuned = tuned
    return recipe


def test_without_a_hit_the_threshold_is_the_default():
    assert best_threshold([found((0, 0, 10, 10, 0, 0.9))], [labelled()]) is None
    assert best_threshold([found()], [grid_of_objects(2)]) is None
    recipe = tuning({"confidence": None})
    assert recipe.threshold_to_score() == DEFAULT_CONFIDENCE
    assert "the val split has no objects" in recipe.describe_threshold()


def test_the_setting_comes_before_the_tuned_threshold_and_that_before_the_default():
    assert tuning({"confidence": 0.4}, confidence=0.6).confidence_threshold() == 0.6
    assert tuning({"confidence": 0.4}).confidence_threshold() == 0.4
    for unusable in (None, [], {"confidence": "high"}, {"confidence": 7}):
        assert tuning(unusable).confidence_threshold() == DEFAULT_CONFIDENCE
        assert tuning(unusable).threshold_to_score() is None


def test_an_ensembles_threshold_is_the_mean_of_those_that_were_chosen():
    tuned = tuning(None).tuned_for_ensemble([{"confidence": 0.2}, None, {"confidence": None}, {"confidence": 0.6}])
    assert tuning(tuned).confidence_threshold() == 0.4
