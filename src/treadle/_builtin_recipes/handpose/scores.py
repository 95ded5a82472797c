"""The metrics of `handpose`: the mean joint error and the success rate.

Outputs and targets are the joints' x, y and z in mm, (N, J, 3), with NaN for a joint that is not labelled.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle.metrics import Summed

THRESHOLDS_MM = range(0, 81, 5)


class JointError(Summed):
    """The mean distance between predicted and labelled joints, overall and for each of the names `joints`."""

    higher_is_better = False

    def __init__(self, joints: Sequence[str]) -> None:
        self.names = joints

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        errors = (output - target).norm(dim=2)
        is_labelled = ~target[..., 0].isnan()
        if not errors.is_mps:  # which has no float64
            errors = errors.double()
        return {"total": errors.where(is_labelled, 0).sum(0), "count": is_labelled.sum(0)}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["total"].sum() / totals["count"].sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["total"] / totals["count"]


class Success(Summed):
    """For each threshold, the share of the frames whose worst joint is within it."""

    higher_is_better = True

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor | float]:
        worst_errors = (output - target).norm(dim=2).where(~target[..., 0].isnan(), 0).amax(1)
        thresholds = torch.arange(
            THRESHOLDS_MM.start, THRESHOLDS_MM.stop, THRESHOLDS_MM.step, device=worst_errors.device
        )
        return {"within": (worst_errors[:, None] <= thresholds).sum(0), "frames": len(worst_errors)}

    def score(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        rates = (totals["within"].double() / totals["frames"]).tolist()
        return {f"{threshold}mm": success_rate for threshold, success_rate in zip(THRESHOLDS_MM, rates, strict=True)}
