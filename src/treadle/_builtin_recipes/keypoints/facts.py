"""What `keypoints` learns from its training data and stores with a run, as JSON."""

from collections.abc import Sequence

from treadle.vision import BandFacts


class KeypointsFacts(BandFacts, total=False):
    """`list_samples` learns the first five, `learn_facts` the last, and `learn_file_format` the others."""

    joints: list[str]
    """The joints' names, in the order of the model's heatmaps."""
    limbs: Sequence[tuple[int, int]]
    """The pairs of joints, by index, between which a skeleton is drawn."""
    format: str
    """The format of the training labels. For `deeplabcut`, predictions are a CSV file by default."""
    mirror_pairs: Sequence[tuple[str, str]]
    """The joints that the labels say swap in a mirror, such as SLEAP's symmetries."""
    has_animal_boxes: bool
    """Whether figures are cropped by the boxes that `detect` learns from the same project."""
    size: list[int]
    """The width and height of the model's input."""
    mirror: list[int] | None
    """For each joint, the index of the one that it swaps with in a flip. `None` if that is unknown."""
    has_heads: bool
    """Whether the labels give the sizes of heads, which PCKh needs."""
    category: int | str
    """The first figure's COCO category id."""
    categories: list[int | str]
    """The category ids of all figures."""
    several_in_an_image: bool
    """Whether any image has more than one figure."""
    mean_pose: list[list[float]]
    """Each joint's mean x and y in the training figures, as shares of the box. The baseline predicts it."""
