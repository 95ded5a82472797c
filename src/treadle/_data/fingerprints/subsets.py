"""How a data set's description records a `Subset`. A checkpoint knows its data sets by their descriptions alone."""

import numpy as np
from torch.utils.data import Subset

from treadle import _codec

_PREFIX = "Subset indices "


def describe_subset(subset: Subset) -> str:
    return _PREFIX + _codec.digest(np.asarray(subset.indices))


def are_different_subsets(old_description: str, new_description: str) -> bool:
    """Return whether two results of `describe_dataset` differ, and both are of a part of a larger data set."""
    return old_description != new_description and _has_subset(old_description) and _has_subset(new_description)


def _has_subset(description: str) -> bool:
    return any(detail.startswith(_PREFIX) for detail in description.split(", "))
