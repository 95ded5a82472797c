"""The metrics. An output is (N, joints, 3): each point in its image's pixels, and its peak. A target is a `Truth`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import metrics
from treadle._recipes.keypoints import coco_ap, joints, weighted_ap
from treadle._recipes.keypoints.dataset import Truth
from treadle._recipes.keypoints.figure import Figure
from treadle._recipes.keypoints.settings import KeypointsSettings


class _OverJoints(metrics.Summed):
    """The mean error, or with a `limit` for each figure the share of hits: pooled over all that can be judged."""

    def __init__(
        self, names: Sequence[str], limit: Callable[[Truth], Tensor] | None = None, without: Sequence[str] = ()
    ) -> None:
        self.names, self._limit, self.higher_is_better = names, limit, limit is not None
        self._counted = torch.tensor([name not in without for name in names])

    def sums(self, output: Tensor, target: Any) -> dict[str, Tensor]:
        values, is_judged = (output[..., :2] - target.points).norm(dim=2), target.points[..., 0].isfinite()
        if self._limit:
            limit = self._limit(target)[:, None]
            values, is_judged = (values <= limit).long(), is_judged & (limit > 0)
        values = values.where(is_judged, 0)
        return {"total": (values if values.is_mps else values.double()).sum(0), "count": is_judged.sum(0)}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["total"][self._counted].sum() / totals["count"][self._counted].sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["total"] / totals["count"]


class _Presence(metrics.Collected):
    """How well the peaks tell labelled joints from the others."""

    def __init__(self, kind: Callable[[], metrics.Metric], names: Sequence[str]) -> None:
        super().__init__(lambda peaks, present: kind()(peaks.flatten(), present.flatten()), higher_is_better=True)
        self._kind, self.names = kind, names

    def update(self, output: Tensor, target: Any) -> None:
        super().update(output[..., 2], target.points[..., 0].isfinite().long())

    def per_class(self) -> list[float]:
        peaks, present = self.rows()
        return [self._kind()(*own) for own in zip(peaks.T, present.T, strict=True)]


class _AveragePrecision(metrics.Collected):
    def __init__(self, sigmas: Sequence[float], bystanders: Mapping[int, Sequence[Figure]]) -> None:
        def entries(found: Tensor, truth: dict[str, Tensor]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
            """COCO's truths and results."""
            images, boxes, areas = (truth[key].tolist() for key in ("image", "box", "area"))
            truths = list(map(coco_ap.truth_entry, images, truth["points"].numpy(), boxes, areas))
            for image in dict.fromkeys(images):
                truths += [coco_ap.bystander_entry(image, figure) for figure in bystanders.get(image, ())]
            return truths, list(map(coco_ap.result_entry, images, found.numpy()))

        super().__init__(lambda *rows: coco_ap.average_precision(*entries(*rows), sigmas), higher_is_better=True)
        self._entries = entries  # a function, so that the trainer's copy of the metric shares `bystanders`
        self._sigmas = sigmas

    def update(self, output: Tensor, target: Any) -> None:
        super().update(output, target._asdict())  # a checkpoint holds no class of ours

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Images are weighted, not copied: a figure drawn twice would be matched against itself."""
        return weighted_ap.weighting(coco_ap.evaluated(*self._entries(*self.rows()), self._sigmas))


def pck_alpha(settings: KeypointsSettings) -> float:
    return settings.pck_alpha or (0.2 if settings.pck_joints else 0.05)


def keypoint_metrics(
    facts: Mapping[str, Any], settings: KeypointsSettings, bystanders: Mapping[int, Sequence[Figure]]
) -> dict[str, metrics.Metric]:
    """`bystanders`, by the number of their image, may be filled in later."""
    names, alpha = facts["joints"], pck_alpha(settings)
    ends = [joints.place_of(name, names, "pck_joints") for name in settings.pck_joints or ()]

    def limit(truth: Truth) -> Tensor:
        if ends:
            return alpha * (truth.points[:, ends[0]] - truth.points[:, ends[1]]).norm(dim=1)
        return alpha * truth.box[:, 2:].amax(1)

    found: dict[str, metrics.Metric] = {"pck": _OverJoints(names, limit), "error_px": _OverJoints(names)}
    if facts["has_heads"]:
        found["pckh"] = _OverJoints(names, lambda truth: 0.5 * 0.6 * truth.head, joints.NOT_IN_PCKH)
    if sigmas := joints.oks_sigmas(names, settings.oks_sigmas):
        found["ap"] = _AveragePrecision(sigmas, bystanders)
    return found | {"auroc": _Presence(metrics.AUROC, names), "auprc": _Presence(metrics.AveragePrecision, names)}
