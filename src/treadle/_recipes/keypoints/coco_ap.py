"""COCO's average precision over object keypoint similarity, by pycocotools."""

import io
import math
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from treadle._recipes.keypoints.figure import Figure

_SURE = 0.2


def truth_entry(
    image: Any, points: np.ndarray, box: Sequence[float], area: float, is_crowd: bool = False
) -> dict[str, Any]:
    labelled = np.isfinite(points[:, :1])
    return {
        "image_id": image,
        "keypoints": np.where(labelled, np.column_stack([points, np.full(len(points), 2)]), 0).ravel().tolist(),
        "num_keypoints": int(labelled.sum()),
        "bbox": list(box),
        "area": area,
        "iscrowd": int(is_crowd),
    }


def bystander_entry(image: Any, figure: Figure) -> dict[str, Any]:
    box = figure.box or (0, 0, 0, 0)
    return truth_entry(image, figure.points, box, figure.area or box[2] * box[3], figure.is_crowd)


def result_entry(image: Any, found: np.ndarray, box_score: float = 1.0) -> dict[str, Any]:
    """From (joints, 3). Its score is the mean peak of the joints that the model is at all sure of."""
    sure = found[found[:, 2] > _SURE, 2]
    score = box_score * float(sure.mean() if sure.size else max(found[:, 2].mean(), 0))
    return {"image_id": image, "keypoints": found.ravel().tolist(), "score": score}


def average_precision(
    truths: Sequence[Mapping[str, Any]], results: Sequence[Mapping[str, Any]], sigmas: Sequence[float]
) -> float:
    if not any(own["num_keypoints"] and not own["iscrowd"] for own in truths):
        return math.nan
    if not results:
        return 0.0
    evaluation = evaluated(truths, results, sigmas)
    with redirect_stdout(io.StringIO()):
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def evaluated(
    truths: Sequence[Mapping[str, Any]], results: Sequence[Mapping[str, Any]], sigmas: Sequence[float]
) -> Any:
    """A `COCOeval` that has matched the results.

    Everything is numbered anew in its order, from 1: pycocotools takes a match with the id 0 for no match.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    images = {name: n for n, name in enumerate(dict.fromkeys(own["image_id"] for own in [*truths, *results]), 1)}

    def renumbered(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return [
            {**own, "id": n, "image_id": images[own["image_id"]], "category_id": 1} for n, own in enumerate(entries, 1)
        ]

    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": number} for number in images.values()],
            "categories": [{"id": 1}],
            "annotations": renumbered(truths),
        }
        truth.createIndex()
        keys = ("image_id", "keypoints", "score")  # given a `bbox`, it would take the results for boxes
        evaluation = COCOeval(
            truth, truth.loadRes(renumbered([{k: own[k] for k in keys} for own in results])), "keypoints"
        )
        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
        evaluation.evaluate()
    return evaluation
