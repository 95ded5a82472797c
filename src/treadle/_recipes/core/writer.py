"""`PredictionWriter`, which turns a recipe's predictions into the files of `treadle predict`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from treadle._recipes.core.destinations import Destination
from treadle._recipes.core.mixins import Forward, Predicting, mixin_or_default
from treadle._recipes.core.recipe import Recipe
from treadle._vision.files import files_under

R = TypeVar("R", bound=Recipe)


class PredictionWriter(ABC, Generic[R]):
    """Writes the files of `treadle predict`. A recipe returns one from `Predicting.prediction_writer`.

    Samples are predicted in order, in parts of several batches. The command calls `read`, then `rows` for each part,
    then `finish`. After a kill it resumes at any part, so a writer must keep nothing from one part to the next.
    A subclass sets `destination` and `files` in its `__init__`.

    Args:
        recipe: the run's recipe, with its settings and facts.
        out: the command's `--out`, or the default folder.
    """

    MAX_BATCHES_PER_PART: ClassVar[int] = 128
    """The most batches in one part, which is the most work that a kill loses."""

    destination: Destination
    files: Sequence[str]
    """The names that it needs in the destination's folder."""
    dataset: Any
    """The samples to predict, which `read` sets."""
    forward: Forward
    """The function that predicts a batch, which `read` sets."""

    def __init__(self, recipe: R, out: Path) -> None:
        self.recipe = recipe

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        """List the samples, and set `dataset` and `forward`.

        Args:
            inputs: the files and folders that the user named.
            staged: the hidden folder in which the files lie until all of them are complete.
        """
        self.dataset = self.recipe.unlabelled([Path(name) for name in inputs])
        self.forward = mixin_or_default(self.recipe, Predicting).prediction_forward(self.dataset)

    def sources(self) -> Iterator[object]:
        """Yield what must be unchanged for a killed prediction to resume.

        A path stands for its file's size and times, and anything else for its `repr`.
        """
        for sample in self.dataset.samples:
            yield sample
            yield sample.image

    @abstractmethod
    def rows(self, part: range, answers: Any) -> dict[str, bytes]:
        """Return the bytes to append to each file, by its name. The part that starts at 0 brings the headers.

        Args:
            part: the samples' indices in `dataset`.
            answers: what `forward` gave for them, joined over the batches.
        """

    def samples_to_draw(self) -> list[int]:
        """Return the indices of the few samples whose predictions `finish` needs, as for a contact sheet."""
        return []

    def finish(self, staged: Path, answers: Any) -> None:
        """Write the files that cannot be written part by part.

        Args:
            staged: the folder to write to. It holds the rows of all parts.
            answers: the predictions for `samples_to_draw`, or None if there are none.
        """

    @abstractmethod
    def summary(self) -> str:
        """Return the line that tells the user where the results are."""


def sheet_name(table: str) -> str:
    """Return the file name of the contact sheet that goes with a table of predictions."""
    return f"{Path(table).stem}-sheet.jpg"


def files_of(inputs: Sequence[str]) -> Iterator[Path]:
    """Yield the files among the inputs, and all files under the folders among them."""
    for path in map(Path, inputs):
        if path.is_dir():
            yield from files_under(path)
        else:
            yield path
