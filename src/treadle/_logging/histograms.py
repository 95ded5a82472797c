"""Histograms for TensorBoard and the report."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np

_NUM_BINS = 40


class Histogram(NamedTuple):
    """Counts in equal bins. There is one edge more than there are counts."""

    edges: list[float]
    counts: list[int]

    @classmethod
    def from_values(cls, values: "np.ndarray") -> "Histogram":
        """Count the finite values. The bins always reach zero, which is where magnitudes are measured from."""
        import numpy as np

        finite = values[np.isfinite(values)]
        counts, edges = np.histogram(finite, _NUM_BINS, (finite.min(initial=0), finite.max(initial=0)))
        return cls(edges.tolist(), counts.tolist())
