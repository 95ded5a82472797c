"""COCO's average precision with a weight for each image, for its interval. The figures are matched only once."""

from collections.abc import Callable
from typing import Any

import numpy as np


def weighting(evaluation: Any) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """`Collected.weighting`, from a `COCOeval` after `evaluate`. It has a result for each sample, numbered from 1.

    An image takes the weight of its first sample.
    """
    every_size = evaluation.params.areaRng[0]
    images = [image for image in evaluation.evalImgs if image and image["aRng"] == every_size and image["dtIds"]]
    first_samples = [min(image["dtIds"]) - 1 for image in images]
    figures = np.zeros(len(evaluation.cocoDt.anns))
    figures[first_samples] = [np.count_nonzero(image["gtIgnore"] == 0) for image in images]

    order = np.argsort(-np.concatenate([image["dtScores"] for image in images]), kind="stable")
    samples = np.repeat(first_samples, [len(image["dtIds"]) for image in images])[order]
    is_matched = np.concatenate([image["dtMatches"] for image in images], 1)[:, order] > 0  # (thresholds, results)
    is_counted = np.concatenate([image["dtIgnore"] for image in images], 1)[:, order] == 0
    is_hit = is_matched & is_counted

    def average_precision(weights: np.ndarray) -> float:
        hits = np.cumsum(weights[samples] * is_hit, 1)
        guesses = np.cumsum(weights[samples] * is_counted, 1)
        best_from_here = np.maximum.accumulate((hits / np.maximum(guesses, 1))[:, ::-1], 1)[:, ::-1]
        precisions = np.pad(best_from_here, ((0, 0), (0, 1)))  # a recall that is never reached scores 0
        places = [np.searchsorted(recalls, evaluation.params.recThrs) for recalls in hits / (weights @ figures)]
        return float(np.take_along_axis(precisions, np.array(places), 1).mean())

    def weighted(weights: np.ndarray) -> np.ndarray:
        whole_numbers = np.ceil(weights * 2**20)  # their sums are exact, so that a full recall is exactly 1
        return np.array([[average_precision(draw)] for draw in whole_numbers])

    return figures[:, None], weighted
