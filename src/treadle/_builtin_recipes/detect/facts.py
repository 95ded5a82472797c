"""What a `detect` run learns from its data, and stores."""

from treadle.vision import BandFacts


class DetectFacts(BandFacts, total=False):
    """The facts of a `detect` run."""

    classes: list[str]
    """The user's names. A class's index in this list is its index in every tensor."""
    class_ids: list[int]
    """The user's number for each class, as in the COCO or YOLO files. Formats without numbers count from 0."""
    format: str
    """The labels' format, in which predictions are written too."""
    max_detections: int
    """The most detections in one image that AP counts. It is at least COCO's 100, and fits the most crowded image."""
    input_size: int
    """The longer side, in pixels, to which a whole image is resized. It is 0 if images keep the scale `scale`."""
    scale: float
    """The model's pixels per pixel of an image that is not resized as a whole."""
    typical_side: int
    """The median of the training images' longer sides, in their files' pixels."""
    usual_sides: list[int]
    """The least and the greatest longer side at which it matters little whether an image is a photo or a survey."""
    photo_aspects: list[float]
    """The longer sides over the shorter ones by which a new image looks like a whole photo."""
    tile: list[int]
    """The width and the height of a training crop."""
    largest_object: float
    """The longer side of a large training object, in the model's pixels. Tiles overlap by it."""
