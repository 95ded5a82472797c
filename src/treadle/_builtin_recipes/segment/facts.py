"""What `segment` learns from its training data and stores with a run, as JSON."""

from collections.abc import Sequence
from typing import Any, TypedDict

from treadle.vision.framing import FramingFacts


class PolygonSplits(TypedDict):
    """How the sparse shapes on a lone image were split."""

    digest: str
    bounds: dict[str, list[list[int]]]
    """By the split, the left, top, right and bottom of each of its shapes."""


class SegmentFacts(FramingFacts, total=False):
    """`learn_file_format` learns these before the data is split, except `shares`, which `learn_facts` adds after."""

    classes: list[str]
    """The classes' names, in the order of the model's outputs."""
    legend: dict[str, Any]
    """The fields of the `Legend`, which maps a mask's values or colours to classes."""
    mean_without: Sequence[str]
    """The classes that mean IoU and mean F1 leave out."""
    suffix: str
    """The training masks' file suffix. Predicted masks are TIFFs if it is `.tif`, and otherwise PNGs."""
    one_bit: bool
    """Whether the training masks have one bit a pixel."""
    shares: list[float]
    """Each class's share of the labelled pixels in the training masks."""

    # Only a run whose labels are shapes has the rest.
    labels: dict[str, int]
    """The class of each of the shapes' labels, which is 255 if it is ignored."""
    outside: int
    """The class of the pixels that no shape covers, or 255."""
    per_pixel: bool
    """Whether the model sees each pixel alone."""
    is_sparse: bool
    """Whether most pixels are unlabelled."""
    polygon_splits: PolygonSplits
    strips: dict[str, list[int]]
    """By the split, the left and right edges of its strip of a lone image."""
    trained_neighbours: list[str]
    """The training images that share ground or shapes with other images."""
