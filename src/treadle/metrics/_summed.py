"""`Summed`, the base class of metrics that are computed from running sums."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle.metrics._metric import Metric
from treadle.metrics._tensors import as_tensor, to_64_bit


class Summed(Metric):
    """A metric that needs only sums. Define `sums` for one batch, and `score` for their totals."""

    _totals: Mapping[str, Tensor] = {}

    @abstractmethod
    def sums(self, output: Any, target: Any) -> Mapping[str, Tensor | float]:
        """Return one batch's sums by name. They are added up over the batches in int64 or float64.

        Args:
            output: The model's output for the batch.
            target: The batch's target.
        """

    @abstractmethod
    def score(self, totals: Mapping[str, Tensor]) -> Any:
        """Return the score, which `compute` passes on.

        Args:
            totals: Each of the `sums`, added up over the batches, on the CPU.
        """

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor | None:
        """Return a score for each class, which `per_class` passes on. Defining it is optional.

        Args:
            totals: Each of the `sums`, added up over the batches, on the CPU.
        """
        return None

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor] | None:
        """Return the numerators and denominators of the classes' scores, each of shape (groups, classes).

        Define it if the score is a mean over classes of fractions within 0 to 1, so that its confidence interval
        allows for rare classes.

        Args:
            sums: Each of the sums, with a first dimension for the groups of samples.
            totals: Each of the sums, added up over the whole pass.
        """
        return None

    def update(self, output: Any, target: Any) -> None:
        self.merge(self.sums(as_tensor(output), as_tensor(target)))

    def compute(self) -> Any:
        if not self._totals:
            return math.nan
        score = self.score(self._totals_on_cpu())
        return score.item() if isinstance(score, Tensor) and not score.ndim else score

    def per_class(self) -> list[float]:
        if not self._totals:
            return []
        scores = self.class_scores(self._totals_on_cpu())
        return [] if scores is None else scores.tolist()

    def reset(self) -> None:
        self._totals = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._totals)

    def merge(self, state: Mapping[str, Any]) -> None:
        totals = dict(self._totals)
        for name, value in state.items():
            value = to_64_bit(value)
            if name in totals:
                if totals[name].device != value.device:  # a restored total is on the CPU
                    totals[name] = totals[name].to(value.device)
                value = totals[name] + value
            totals[name] = value
        self._totals = totals

    def _totals_on_cpu(self) -> dict[str, Tensor]:
        return {name: total.cpu() for name, total in self._totals.items()}
