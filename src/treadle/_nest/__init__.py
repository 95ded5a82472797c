"""Batches and outputs as nests (pytrees): tensors inside tuples, lists, mappings and dataclasses.

`tree` walks a nest, `samples` counts and slices the samples of one batch, and `joining` concatenates several.
"""

from treadle._nest.joining import Probe, concatenate
from treadle._nest.samples import guessed_size, has_rows, is_empty, is_opaque, num_samples, size_of, take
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
    "PerSample",
    "Probe",
    "children_of",
    "concatenate",
    "guessed_size",
    "has_rows",
    "is_empty",
    "is_opaque",
    "leaves",
    "map_leaves",
    "map_per_sample",
    "map_tensors",
    "num_samples",
    "rebuild",
    "size_of",
    "take",
    "to_device",
]
