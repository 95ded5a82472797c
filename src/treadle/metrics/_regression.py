"""Mean errors."""

import math
from collections.abc import Mapping

from torch import Tensor

from treadle.errors import DataError
from treadle.metrics._inputs import Classes, class_names, require_tensors, unlike_shapes
from treadle.metrics._kinds import Summed, widened


class _MeanError(Summed):
    """The mean over every value. A NaN in the target marks a missing one. `columns` names those of dimension 1."""

    higher_is_better = False

    def __init__(self, columns: Classes = None) -> None:
        self.names = class_names(columns)

    def _error(self, difference: Tensor) -> Tensor:
        raise NotImplementedError

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        require_tensors(self, output, target)
        if output.squeeze().shape != target.squeeze().shape:  # broadcasting would compare every pair of samples
            raise unlike_shapes(self, output, target)
        output = widened(output if output.is_floating_point() else output.float())
        target = widened(target).reshape(output.shape).to(output.device)  # on MPS only floats have moved to the CPU
        known = ~target.isnan()
        error = self._error(output - target).where(known, 0)
        if not self.names:
            return {"error": error.sum(), "count": known.sum()}
        if len(self.names) not in (math.prod(output.shape[1:2]), math.prod(output.shape[1:])):
            raise DataError(
                f"{type(self).__name__} was given {len(self.names)} columns, but the output's shape is "
                f"{tuple(output.shape)}. Columns belong in dimension 1."
            )
        by_column = (len(output), len(self.names), -1)
        return {"error": error.reshape(by_column).sum((0, 2)), "count": known.reshape(by_column).sum((0, 2))}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["error"].sum() / totals["count"].sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor | None:
        return totals["error"] / totals["count"] if self.names else None


class MSE(_MeanError):
    """The mean squared error."""

    def _error(self, difference: Tensor) -> Tensor:
        return difference.square()


class MAE(_MeanError):
    """The mean absolute error."""

    def _error(self, difference: Tensor) -> Tensor:
        return difference.abs()
