"""What a `classify` run learns from its training data, and stores as JSON."""

from treadle.vision import BandFacts


class ClassifyFacts(BandFacts, total=False):
    """The facts of `classify`. Beside them, `ImageRecipe` stores its record of the files and their splits."""

    size: list[int]
    """The width and the height of the model's input. Absent with `framing=centre`, where both are `image_size`."""
    classes: list[str]
    """The names of the classes, in the order of the model's outputs."""
    commonest: str
    """The class with the most training images, which the trivial baseline always predicts."""
