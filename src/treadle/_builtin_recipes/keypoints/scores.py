"""The metrics of `keypoints`: PCK, PCKh, the error in pixels, COCO's AP, and how well peaks tell a joint's presence.

An output is (N, joints, 3): each point in its image's pixels, and its peak. A target is a `Truth`.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle import metrics

from . import coco_ap, joints, weighted_ap
from .dataset import Truth
from .facts import KeypointsFacts
from .figure import Figure
from .settings import KeypointsSettings


def keypoint_metrics(
    facts: KeypointsFacts, settings: KeypointsSettings, bystanders: Mapping[int, Sequence[Figure]]
) -> dict[str, metrics.Metric]:
    """Return the metrics that the labels allow.

    Args:
        facts: Give the joints, and whether the sizes of heads are known.
        settings: Give PCK's threshold and the sigmas for AP.
        bystanders: The crowds and unlabelled people, by the number of their image. It may be filled in later.
    """
    names = facts["joints"]
    alpha = pck_alpha(settings)
    reference_joints = [joints.joint_index(name, names, "pck_joints") for name in settings.pck_joints or ()]

    def pck_threshold(truth: Truth) -> Tensor:
        if reference_joints:
            first, second = reference_joints
            return alpha * (truth.points[:, first] - truth.points[:, second]).norm(dim=1)
        return alpha * truth.box[:, 2:].amax(1)

    by_name: dict[str, metrics.Metric] = {
        "pck": _MeanOverJoints(names, pck_threshold),
        "error_px": _MeanOverJoints(names),
    }
    if facts["has_heads"]:
        by_name["pckh"] = _MeanOverJoints(names, _pckh_threshold, joints.NOT_IN_PCKH)
    if sigmas := joints.oks_sigmas(names, settings.oks_sigmas):
        by_name["ap"] = _AveragePrecision(sigmas, bystanders)
    by_name["auroc"] = _Presence(metrics.AUROC, names)
    by_name["auprc"] = _Presence(metrics.AveragePrecision, names)
    return by_name


def pck_alpha(settings: KeypointsSettings) -> float:
    """Return PCK's threshold, as a share of the distance between `pck_joints` or of the box's longer side."""
    return settings.pck_alpha or (0.2 if settings.pck_joints else 0.05)


def _pckh_threshold(truth: Truth) -> Tensor:
    """Return half of the head's size, which MPII takes to be 0.6 of its box's diagonal."""
    return 0.5 * 0.6 * truth.head


class _MeanOverJoints(metrics.Summed):
    """The mean error of all labelled joints or, with a threshold, the share of them that are within it.

    Args:
        names: The joints' names.
        threshold: Gives each figure's largest correct distance. A figure for which that is 0 or NaN is left out.
        mean_without: The joints that have a score of their own but no part in the mean.
    """

    def __init__(
        self, names: Sequence[str], threshold: Callable[[Truth], Tensor] | None = None, mean_without: Sequence[str] = ()
    ) -> None:
        self.names = names
        self.higher_is_better = threshold is not None
        self._threshold = threshold
        self._is_in_mean = torch.tensor([name not in mean_without for name in names])

    def sums(self, output: Tensor, target: Truth) -> dict[str, Tensor]:
        values = (output[..., :2] - target.points).norm(dim=2)
        is_scored = target.points[..., 0].isfinite()
        if self._threshold:
            threshold = self._threshold(target)[:, None]
            values = (values <= threshold).long()
            is_scored = is_scored & (threshold > 0)
        values = values.where(is_scored, 0)
        if not values.is_mps:  # which has no float64
            values = values.double()
        return {"total": values.sum(0), "count": is_scored.sum(0)}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["total"][self._is_in_mean].sum() / totals["count"][self._is_in_mean].sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["total"] / totals["count"]


class _Presence(metrics.Collected):
    """How well the peaks tell labelled joints from the others, by a metric for binary classifiers."""

    def __init__(self, make_metric: Callable[[], metrics.Metric], names: Sequence[str]) -> None:
        super().__init__(
            lambda peaks, is_present: make_metric()(peaks.flatten(), is_present.flatten()), higher_is_better=True
        )
        self.names = names
        self._make_metric = make_metric

    def update(self, output: Tensor, target: Truth) -> None:
        super().update(output[..., 2], target.points[..., 0].isfinite().long())

    def per_class(self) -> list[float]:
        peaks, is_present = self.rows()
        return [self._make_metric()(*of_joint) for of_joint in zip(peaks.T, is_present.T, strict=True)]


class _AveragePrecision(metrics.Collected):
    """COCO's average precision over object keypoint similarity (OKS)."""

    def __init__(self, sigmas: Sequence[float], bystanders: Mapping[int, Sequence[Figure]]) -> None:
        def to_coco(output: Tensor, truth: dict[str, Tensor]) -> tuple[list[coco_ap.Entry], list[coco_ap.Entry]]:
            """Return COCO's annotations and results."""
            images = truth["image"].tolist()
            boxes = truth["box"].tolist()
            areas = truth["area"].tolist()
            annotations = list(map(coco_ap.truth_entry, images, truth["points"].numpy(), boxes, areas))
            for image in dict.fromkeys(images):
                annotations += [coco_ap.bystander_entry(image, figure) for figure in bystanders.get(image, ())]
            return annotations, list(map(coco_ap.result_entry, images, output.numpy()))

        super().__init__(lambda *rows: coco_ap.average_precision(*to_coco(*rows), sigmas), higher_is_better=True)
        self._to_coco = to_coco  # a closure, so that the trainer's copy of the metric shares `bystanders`
        self._sigmas = sigmas

    def update(self, output: Tensor, target: Truth) -> None:
        super().update(output, target._asdict())  # a checkpoint holds no class of ours

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Weight the images for the bootstrap. A figure that was copied instead would be matched against itself."""
        annotations, results = self._to_coco(*self.rows())
        return weighted_ap.weighting(coco_ap.match_results(annotations, results, self._sigmas))
