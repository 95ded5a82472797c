"""The metrics. Outputs and targets are joints in x, y and z, (N, J, 3), with NaN for one that is not annotated."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle.metrics import Summed

LIMITS = range(0, 81, 5)


class JointError(Summed):
    higher_is_better = False

    def __init__(self, joints: Sequence[str]) -> None:
        self.names = joints

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        errors, is_known = (output - target).norm(dim=2), ~target[..., 0].isnan()
        return {
            "total": (errors if errors.is_mps else errors.double()).where(is_known, 0).sum(0),
            "count": is_known.sum(0),
        }

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["total"].sum() / totals["count"].sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["total"] / totals["count"]


class Success(Summed):
    """For each limit, the share of the frames whose worst joint is within it."""

    higher_is_better = True

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor | float]:
        worst = (output - target).norm(dim=2).where(~target[..., 0].isnan(), 0).amax(1)
        limits = torch.arange(LIMITS.start, LIMITS.stop, LIMITS.step, device=worst.device)
        return {"within": (worst[:, None] <= limits).sum(0), "frames": len(worst)}

    def score(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        return dict(
            zip(
                (f"{limit}mm" for limit in LIMITS), (totals["within"].double() / totals["frames"]).tolist(), strict=True
            )
        )
