"""What a `detect` run learns from its data, and stores."""

from treadle.vision.framing import FramingFacts


class DetectFacts(FramingFacts, total=False):
    """The facts of a `detect` run."""

    classes: list[str]
    """The user's names. A class's index in this list is its index in every tensor."""
    class_ids: list[int]
    """The user's number for each class, as in the COCO or YOLO files. Formats without numbers count from 0."""
    format: str
    """The labels' format, in which predictions are written too."""
    max_detections: int
    """The most detections in one image that AP counts. It is at least COCO's 100, and fits the most crowded image."""
    tile: list[int]
    """The width and the height of a training crop."""
    largest_object: float
    """The longer side of a large training object, in the model's pixels. Tiles overlap by it."""
