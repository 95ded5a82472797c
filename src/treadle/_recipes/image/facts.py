"""The facts that all image recipes store of their training images. Each recipe's own facts extend these."""

from typing import Any, TypedDict


class BandFacts(TypedDict, total=False):
    """How the values of a file become the model's 0 to 255. `learn_bands` gives them."""

    bands: int
    """The model's input channels."""
    value_type: str
    """The NumPy type of the files' values."""
    is_grey: bool
    ranges: list[list[float]] | None
    """For each band, the values that become evenly spaced levels from 0 to 255. `None` for 8-bit images."""
    accepted: Any
    """What an image's values must be like to count as the training data's kind."""
    shrinking: str
    """With `reader=pillow`: `"linear"`, or `"filtered"` to use Pillow's filter at every size."""
