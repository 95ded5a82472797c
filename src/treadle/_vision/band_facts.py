"""What a run stores of its images' bands."""

from typing import TypedDict

from treadle._vision.range_check import StoredRangeCheck


class BandFacts(TypedDict, total=False):
    """How the values of a file become the model's 0 to 255. `learn_bands` gives them."""

    bands: int
    """The model's input channels."""
    value_type: str
    """The NumPy type of the files' values."""
    is_grey: bool
    ranges: list[list[float]] | None
    """For each band, the values that become evenly spaced levels from 0 to 255. `None` for 8-bit images."""
    accepted: StoredRangeCheck | None
    """What an image's values must be like to count as the training data's kind. `None` accepts any."""
    shrinking: str
    """With `reader=pillow`: `"linear"`, or `"filtered"` to use Pillow's filter at every size."""
