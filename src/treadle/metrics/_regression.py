"""Mean errors."""

from collections.abc import Mapping

from torch import Tensor

from treadle.errors import DataError
from treadle.metrics._kinds import Classes, Summed, class_names, widened


class _MeanError(Summed):
    """The mean over every value. A NaN in the target marks a missing one. `columns` names those of dimension 1."""

    higher_is_better = False

    def __init__(self, columns: Classes = None) -> None:
        self.names = class_names(columns)

    def error(self, difference: Tensor) -> Tensor:
        raise NotImplementedError

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        if output.squeeze().shape != target.squeeze().shape:  # broadcasting would compare every pair of samples
            shapes = f"{tuple(output.shape)} with a target of shape {tuple(target.shape)}"
            raise DataError(f"{type(self).__name__} cannot compare an output of shape {shapes}.")
        target = widened(target).reshape(output.shape)
        known = ~target.isnan()
        error = self.error(widened(output.float() if not output.is_floating_point() else output) - target).where(
            known, 0
        )
        if not self.names:
            return {"error": error.sum(), "count": known.sum()}
        by_column = (len(output), len(self.names), -1)
        return {"error": error.reshape(by_column).sum((0, 2)), "count": known.reshape(by_column).sum((0, 2))}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["error"].sum() / totals["count"].sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor | None:
        return totals["error"] / totals["count"] if self.names else None


class MSE(_MeanError):
    """The mean squared error."""

    def error(self, difference: Tensor) -> Tensor:
        return difference.square()


class MAE(_MeanError):
    """The mean absolute error."""

    def error(self, difference: Tensor) -> Tensor:
        return difference.abs()
