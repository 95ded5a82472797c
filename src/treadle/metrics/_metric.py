"""The interface of every metric. Its state merges exactly, across batches, processes and resumes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any


class Metric(ABC):
    """A score over every batch since `reset`. To write one, subclass `Summed` or pass a function to `Collected`.

    Attributes:
        higher_is_better: Whether a higher score is the better one, or None if that is not known.
        names: What to call the values of `per_class`. If it is set, a `Trainer` records those values too.
    """

    higher_is_better: bool | None = None
    names: Sequence[str] | None = None

    @abstractmethod
    def update(self, output: Any, target: Any) -> None:
        """Add one batch.

        Args:
            output: The model's output for the batch.
            target: The batch's target.
        """

    @abstractmethod
    def compute(self) -> Any:
        """Return the score: a number, NaN where it is undefined; or a dict of numbers, or a matrix."""

    def per_class(self) -> list[float]:
        """Return a value for each class or column, or an empty list if the metric has none."""
        return []

    @abstractmethod
    def reset(self) -> None:
        """Forget every batch."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return what the metric has accumulated, for a checkpoint or for another process to `merge`."""

    @abstractmethod
    def merge(self, state: Mapping[str, Any]) -> None:
        """Add another instance's batches, as if they had come after this one's.

        Args:
            state: The other instance's `state_dict()`.
        """

    def __call__(self, output: Any, target: Any) -> Any:
        """Return the score of one whole set, forgetting every earlier batch.

        Args:
            output: The model's output for the whole set.
            target: The whole set's target.
        """
        self.reset()
        self.update(output, target)
        return self.compute()
