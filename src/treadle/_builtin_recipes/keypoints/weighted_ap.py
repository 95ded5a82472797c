"""COCO's average precision with a weight for each image, for its bootstrap interval. Figures are matched only once."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pycocotools.cocoeval import COCOeval


def weighting(evaluation: "COCOeval") -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Return what `Collected.weighting` does. An image takes the weight of its first sample.

    Args:
        evaluation: From `coco_ap.match_results`, with one result for each sample, numbered from 1.
    """
    all_areas = evaluation.params.areaRng[0]
    images = [image for image in evaluation.evalImgs if image and image["aRng"] == all_areas and image["dtIds"]]
    first_samples = [min(image["dtIds"]) - 1 for image in images]
    num_figures = np.zeros(len(evaluation.cocoDt.anns))  # each image's labelled figures, at its first sample
    num_figures[first_samples] = [np.count_nonzero(image["gtIgnore"] == 0) for image in images]

    order = np.argsort(-np.concatenate([image["dtScores"] for image in images]), kind="stable")
    sample_of_result = np.repeat(first_samples, [len(image["dtIds"]) for image in images])[order]
    is_matched = np.concatenate([image["dtMatches"] for image in images], 1)[:, order] > 0  # (thresholds, results)
    is_counted = np.concatenate([image["dtIgnore"] for image in images], 1)[:, order] == 0
    is_true_positive = is_matched & is_counted

    def average_precision(weights: np.ndarray) -> float:
        result_weights = weights[sample_of_result]
        true_positives = np.cumsum(result_weights * is_true_positive, 1)
        positives = np.cumsum(result_weights * is_counted, 1)
        precisions = true_positives / np.maximum(positives, 1)
        recalls = true_positives / (weights @ num_figures)
        interpolated = np.maximum.accumulate(precisions[:, ::-1], 1)[:, ::-1]  # the best at this recall or a higher
        interpolated = np.pad(interpolated, ((0, 0), (0, 1)))  # a recall that is never reached scores 0
        indices = [np.searchsorted(row, evaluation.params.recThrs) for row in recalls]
        return float(np.take_along_axis(interpolated, np.array(indices), 1).mean())

    def score_draws(weights: np.ndarray) -> np.ndarray:
        whole_numbers = np.ceil(weights * 2**20)  # their sums are exact, so that a full recall is exactly 1
        return np.array([[average_precision(draw)] for draw in whole_numbers])

    return num_figures[:, None], score_draws
