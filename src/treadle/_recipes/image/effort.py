"""What the setting `effort` stands for, and how it fits a run's length to the data. It needs no torch."""

import math
from collections.abc import Mapping
from typing import NamedTuple

_VALIDATIONS_IN_A_RUN = 4


class Effort(NamedTuple):
    """A recipe's defaults with a vision transformer, at one level of the setting `effort`."""

    settings: Mapping[str, object]
    """The defaults that do not depend on the data."""
    total_views: int
    """The views to aim for, over all training samples. Each takes one pass through the frozen backbone."""
    views: tuple[int, int]
    """The fewest and the most views of a sample."""
    total_samples: int
    """The samples to aim for, over all epochs."""
    epochs: tuple[int, int]
    """The fewest and the most epochs."""


def views_for(effort: Effort, num_samples: int) -> int:
    """Return the views of each of so many training samples."""
    return _clipped(round(effort.total_views / num_samples), effort.views)


def epochs_for(effort: Effort, num_samples: int) -> int:
    """Return the length of a run with so many samples in an epoch."""
    return _clipped(round(effort.total_samples / num_samples), effort.epochs)


def epochs_between_validations(epochs: int) -> int:
    """Return an interval that validates a few times. Of many epochs each is short, and would cost less than that."""
    return math.ceil(epochs / _VALIDATIONS_IN_A_RUN)


def _clipped(value: int, limits: tuple[int, int]) -> int:
    return min(max(value, limits[0]), limits[1])
