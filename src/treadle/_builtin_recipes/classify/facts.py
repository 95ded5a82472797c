"""What a `classify` run learns from its training data, and stores as JSON."""

from treadle.vision import BandFacts


class ClassifyFacts(BandFacts, total=False):
    """The facts of `classify`. Beside them, `ImageRecipe` stores its record of the files and their splits."""

    size: list[int]
    """The width and the height of the model's input. Absent with `framing=centre`, where both are `image_size`."""
    classes: list[str]
    """The names of the classes, in the order of the model's outputs."""
    shares: list[float]
    """Each class's share of the training images. Runs of release 0.1.0 lack it."""
    multilabel: bool
    """Whether an image may have several labels, or none. Absent if each has one."""
    commonest: str
    """The class with the most training images, which the trivial baseline always predicts."""
