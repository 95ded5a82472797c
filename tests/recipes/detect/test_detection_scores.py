"""The scores of `detect`, against pycocotools and against counts made by hand."""

import math

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from treadle import PerSample
from treadle._builtin_recipes.detect.scores import detection_metrics
from treadle._builtin_recipes.detect.tensors import CROWD, DIFFICULT, OBJECT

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
    outputs, targets = random_images(3, num_images=2, max_objects=20, max_detections=700)
    assert max(detections[:, 4].long().bincount(minlength=1).max() for detections in outputs) > 120
    assert_equals_pycocotools(outputs, targets, limit=120)
