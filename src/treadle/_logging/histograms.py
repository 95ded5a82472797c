"""Many numbers as counts in equal bins."""

from typing import Any, NamedTuple

_BINS = 40


class Histogram(NamedTuple):
    edges: list[float]
    counts: list[int]

    @classmethod
    def of(cls, numbers: Any) -> "Histogram":
        """The bins reach zero, which is where sizes are measured from. What is not finite is left out."""
        import numpy as np

        finite = numbers[np.isfinite(numbers)]
        counts, edges = np.histogram(finite, _BINS, (finite.min(initial=0), finite.max(initial=0)))
        return cls(edges.tolist(), counts.tolist())
