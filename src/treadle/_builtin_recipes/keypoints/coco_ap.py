"""COCO's average precision (AP) over object keypoint similarity (OKS), computed by pycocotools."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import numpy as np

from .figure import Figure

if TYPE_CHECKING:
    from pycocotools.cocoeval import COCOeval

Entry = dict[str, Any]
"""An annotation or a result, as in COCO's JSON files."""

_VISIBLE = 2
_MIN_CONFIDENT_PEAK = 0.2


def truth_entry(
    image_id: int | str, points: np.ndarray, box: Sequence[float], area: float, is_crowd: bool = False
) -> Entry:
    """Return the annotation for points of shape (joints, 2), in which NaN marks a joint that is not labelled."""
    is_labelled = np.isfinite(points[:, :1])
    flagged_points = np.column_stack([points, np.full(len(points), _VISIBLE)])
    return {
        "image_id": image_id,
        "keypoints": np.where(is_labelled, flagged_points, 0).ravel().tolist(),
        "num_keypoints": int(is_labelled.sum()),
        "bbox": list(box),
        "area": area,
        "iscrowd": int(is_crowd),
    }


def bystander_entry(image_id: int | str, figure: Figure) -> Entry:
    """Return the annotation for a crowd or an unlabelled person, on whom a prediction does not count as false."""
    box = figure.box or (0, 0, 0, 0)
    return truth_entry(image_id, figure.points, box, figure.area or box[2] * box[3], figure.is_crowd)


def result_entry(image_id: int | str, predicted: np.ndarray, box_score: float = 1.0) -> Entry:
    """Return the result for points with their peaks, (joints, 3). It is scored by the confident joints' mean peak."""
    peaks = predicted[:, 2]
    confident_peaks = peaks[peaks > _MIN_CONFIDENT_PEAK]
    mean_peak = confident_peaks.mean() if confident_peaks.size else max(peaks.mean(), 0)
    return {"image_id": image_id, "keypoints": predicted.ravel().tolist(), "score": box_score * float(mean_peak)}


def average_precision(annotations: Sequence[Entry], results: Sequence[Entry], sigmas: Sequence[float]) -> float:
    """Return the AP over the OKS thresholds from 0.5 to 0.95, or NaN if no figure has a labelled joint."""
    if not any(annotation["num_keypoints"] and not annotation["iscrowd"] for annotation in annotations):
        return math.nan
    if not results:
        return 0.0
    evaluation = match_results(annotations, results, sigmas)
    with redirect_stdout(io.StringIO()):
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def match_results(annotations: Sequence[Entry], results: Sequence[Entry], sigmas: Sequence[float]) -> "COCOeval":
    """Return a `COCOeval` that has matched the results with the annotations.

    Everything is numbered anew in its order, from 1: pycocotools takes a match with the id 0 for no match.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    image_ids = dict.fromkeys(entry["image_id"] for entry in [*annotations, *results])
    image_numbers = {image_id: number for number, image_id in enumerate(image_ids, 1)}

    def renumbered(entries: Sequence[Entry]) -> list[Entry]:
        return [
            {**entry, "id": number, "image_id": image_numbers[entry["image_id"]], "category_id": 1}
            for number, entry in enumerate(entries, 1)
        ]

    # Given a `bbox`, pycocotools would take the results for boxes.
    bare_results = [{key: result[key] for key in ("image_id", "keypoints", "score")} for result in results]
    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": number} for number in image_numbers.values()],
            "categories": [{"id": 1}],
            "annotations": renumbered(annotations),
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(renumbered(bare_results)), "keypoints")
        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
        evaluation.evaluate()
    return evaluation
