"""What a recipe gives `treadle predict`: the files that its answers become."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from treadle._recipes.core.destinations import Destination
from treadle._recipes.core.mixins import Forward, Predicting
from treadle._recipes.core.recipe import Recipe
from treadle._vision.files import files_under

R = TypeVar("R", bound=Recipe)


class PredictionWriter(ABC, Generic[R]):
    """Samples are predicted in parts, in order. A resume starts at any part, so a writer keeps nothing between them."""

    MOST_BATCHES: ClassVar[int] = 128
    """In one part, which is the most work that a kill loses."""

    destination: Destination
    files: Sequence[str]
    """The names that it needs in the destination's folder."""
    dataset: Any
    forward: Forward

    def __init__(self, recipe: R, out: Path) -> None:
        self.recipe = recipe

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        """List the samples. `staged` is the folder in which the files lie until all of them are whole."""
        self.dataset = self.recipe.unlabelled([Path(name) for name in inputs])
        predicting = self.recipe if isinstance(self.recipe, Predicting) else Predicting()
        self.forward = predicting.prediction_forward(self.dataset)

    def sources(self) -> Iterator[Any]:
        """What must be the same to resume. A path stands for its file's size and times, and the rest for its `repr`."""
        for sample in self.dataset.samples:
            yield sample
            yield sample.image

    @abstractmethod
    def rows(self, part: range, answers: Any) -> dict[str, bytes]:
        """What these samples add to the end of each file. The first part brings the headers."""

    def pictured(self) -> list[int]:
        """The places of the few samples whose answers `finish` needs."""
        return []

    def finish(self, staged: Path, answers: Any) -> None:
        """Write the files that need all rows, or the `pictured` samples' answers."""

    @abstractmethod
    def summary(self) -> str:
        """Where the results are."""


def sheet_name(table: str) -> str:
    return f"{Path(table).stem}-sheet.jpg"


def files_of(inputs: Sequence[str]) -> Iterator[Path]:
    for path in map(Path, inputs):
        yield from files_under(path) if path.is_dir() else [path]
