"""Batches and outputs as nests (pytrees): tensors inside tuples, lists, mappings and dataclasses.

`tree` walks a nest, `samples` counts and slices the samples of one batch, and `joining` concatenates several.
"""

from treadle._nest.joining import OutputProber, concatenate
from treadle._nest.samples import (
    guess_batch_size,
    has_rows,
    is_empty,
    is_opaque,
    known_batch_size,
    num_samples,
    take_samples,
)
from treadle._nest.tree import (
    PerSample,
    children_of,
    leaves,
    map_leaves,
    map_per_sample,
    map_tensors,
    rebuild,
    to_device,
)

__all__ = [
    "OutputProber",
    "PerSample",
    "children_of",
    "concatenate",
    "guess_batch_size",
    "has_rows",
    "is_empty",
    "is_opaque",
    "known_batch_size",
    "leaves",
    "map_leaves",
    "map_per_sample",
    "map_tensors",
    "num_samples",
    "rebuild",
    "take_samples",
    "to_device",
]
