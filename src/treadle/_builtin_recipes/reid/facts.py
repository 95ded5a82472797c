"""What a `reid` run learns from its training data, and stores as JSON."""

from treadle.vision import BandFacts


class ReidFacts(BandFacts, total=False):
    """The facts of `reid`. Beside them, `ImageRecipe` stores its record of the files and their splits."""

    size: list[int]
    """The width and the height of the model's input."""
    identities: list[str]
    """The training identities, in the order of the classifier's outputs."""
