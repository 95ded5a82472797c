"""Regression metrics: the mean squared error and the mean absolute error."""

import math
from collections.abc import Mapping

from torch import Tensor

from treadle.errors import DataError
from treadle.metrics._inputs import Classes, class_names, require_tensors, shape_mismatch_error
from treadle.metrics._summed import Summed
from treadle.metrics._tensors import to_64_bit


class _MeanError(Summed):
    """The mean of an elementwise error, over every value whose target is not NaN."""

    higher_is_better = False

    def __init__(self, columns: Classes = None) -> None:
        self.names = class_names(columns)

    def _error(self, difference: Tensor) -> Tensor:
        """Return the error of each value, from output minus target."""
        raise NotImplementedError

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        require_tensors(self, output, target)
        if output.squeeze().shape != target.squeeze().shape:  # broadcasting would compare every pair of samples
            raise shape_mismatch_error(self, output, target)
        output = to_64_bit(output if output.is_floating_point() else output.float())
        target = to_64_bit(target).reshape(output.shape).to(output.device)  # on MPS only floats have moved to the CPU
        is_known = ~target.isnan()
        error = self._error(output - target).where(is_known, 0)
        if not self.names:
            return {"error": error.sum(), "count": is_known.sum()}

        if len(self.names) not in (math.prod(output.shape[1:2]), math.prod(output.shape[1:])):
            raise DataError(
                f"{type(self).__name__} was given {len(self.names)} columns, but the output's shape is "
                f"{tuple(output.shape)}. Columns belong in dimension 1."
            )
        shape = (len(output), len(self.names), -1)  # (samples, columns, values)
        return {"error": error.reshape(shape).sum((0, 2)), "count": is_known.reshape(shape).sum((0, 2))}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["error"].sum() / totals["count"].sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor | None:
        return totals["error"] / totals["count"] if self.names else None


class MSE(_MeanError):
    """The mean squared error, over every value. A NaN in the target marks a missing value.

    Args:
        columns: The number of columns in dimension 1, or their names. If given, a `Trainer` also records each
            column's error.
    """

    def _error(self, difference: Tensor) -> Tensor:
        return difference.square()


class MAE(_MeanError):
    """The mean absolute error, over every value. A NaN in the target marks a missing value.

    Args:
        columns: The number of columns in dimension 1, or their names. If given, a `Trainer` also records each
            column's error.
    """

    def _error(self, difference: Tensor) -> Tensor:
        return difference.abs()
