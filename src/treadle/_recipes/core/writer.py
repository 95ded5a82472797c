"""`PredictionWriter`, which turns a recipe's predictions into the files of `treadle predict`."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import IO, Any, ClassVar, Generic, TypeVar

from PIL.Image import Image

from treadle._recipes.core.destinations import Destination, file_or_folder, folder_only
from treadle._recipes.core.mixins import Forward, Predicting, mixin_or_default
from treadle._recipes.core.recipe import Recipe
from treadle._run.files import atomic_write, make_folder, write_atomically
from treadle._run.outputs import PREDICTIONS_MARKER, unedited_outputs
from treadle._vision.files import files_under
from treadle._vision.picture_files import encode_picture
from treadle.errors import SettingError

R = TypeVar("R", bound=Recipe)


class PredictionWriter(ABC, Generic[R]):
    """Writes the files of `treadle predict`. A recipe returns one from `Predicting.prediction_writer`.

    Samples are predicted in order, in parts of several batches. The command calls `read`, then `rows` for each part,
    then `finish`. After a kill it resumes at any part, so a writer must keep nothing from one part to the next.
    A subclass's `__init__` adds to `files` the names of those that it writes.

    Args:
        recipe: the run's recipe, with its settings and facts.
        out: the command's `--out`, or the default folder.
        suffixes: if there is one main file, the suffixes that it may have, the default first. `out` may then name
            that file. Without any, `out` must be a folder.
    """

    MAX_BATCHES_PER_PART: ClassVar[int] = 128
    """The most batches in one part, which is the most work that a kill loses."""

    destination: Destination
    """Its `folder` is where the files will be."""
    main_file: str
    """With `suffixes`, the main file's name."""
    files: list[str]
    """The names that it needs in the destination's folder. At first that is `main_file`, or none."""
    inputs: Sequence[str]
    """The files and folders that the user named, which `read` sets."""
    dataset: Any
    """The samples to predict, which `read` sets."""
    forward: Forward
    """The function that predicts a batch, which `read` sets."""

    def __init__(self, recipe: R, out: Path, suffixes: Sequence[str] = ()) -> None:
        self.recipe = recipe
        self.files = []
        self._markers: list[str] = []
        if suffixes:
            self.destination, self.main_file = file_or_folder(out, suffixes)
            self.files.append(self.main_file)
        else:
            self.destination = folder_only(out)

    # Hooks

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        """List the samples, and set `inputs`, `dataset` and `forward`.

        Args:
            inputs: the files and folders that the user named.
            staged: the hidden folder in which the files lie until all of them are complete.
        """
        self.inputs = inputs
        self.dataset = self.recipe.unlabelled([Path(name) for name in inputs])
        self.forward = mixin_or_default(self.recipe, Predicting).prediction_forward(self.dataset)

    def sources(self) -> Iterator[object]:
        """Yield what must be unchanged for a killed prediction to resume: by default, every file of the inputs.

        A path stands for its file's size and times, and anything else for its `repr`.
        """
        for path in map(Path, self.inputs):
            if path.is_dir():
                yield from files_under(path)
            else:
                yield path

    @abstractmethod
    def rows(self, part: range, predictions: Any) -> dict[str, bytes]:
        """Return the bytes to append to each file, by its name. The part that starts at 0 brings the headers.

        Args:
            part: the samples' indices in `dataset`.
            predictions: what `forward` gave for them, joined over the batches.
        """

    def samples_to_draw(self) -> list[int]:
        """Return the indices of the few samples whose predictions `finish` needs, as for a contact sheet."""
        return []

    def finish(self, staged: Path, predictions: Any) -> None:
        """Write the files that cannot be written part by part. After `claim_folder`, an override must call this one.

        Args:
            staged: the folder to write to. It holds the rows of all parts.
            predictions: the predictions for `samples_to_draw`, or None if there are none.
        """
        for marker in self._markers:
            self.write(staged / marker, b"")

    @abstractmethod
    def summary(self) -> str:
        """Return the line that tells the user where the results are."""

    # For a subclass to call

    def claim_folder(self, name: str) -> None:
        """Mark a subfolder as one of predictions, so that no recipe takes it for data. Call this in `__init__`.

        Args:
            name: its name in the destination's folder. A `SettingError` is raised if it holds files of the user's.
        """
        marker = f"{name}/{PREDICTIONS_MARKER}"
        if not unedited_outputs(self.destination.folder, [marker]):
            folder = self.destination.folder / name
            if any(path.is_file() and not path.name.startswith(".") for path in folder.rglob("*")):
                raise SettingError(f"{folder} holds files that Treadle did not predict. Name another --out.")
        self._markers.append(marker)
        self.files.append(marker)

    def write(self, path: Path, content: bytes | Image, *, durable: bool = False) -> None:
        """Write a whole file, so that a kill leaves all of it or none.

        Args:
            path: a file under `staged`, whose name there is in `files`.
            content: its bytes, or a picture, which becomes a PNG if the file is named so and else a JPEG.
            durable: whether to sync it to the disk. A file that `forward` writes needs that, as it is written once.
        """
        if isinstance(content, Image):
            content = encode_picture(content, path.suffix)
        write_atomically(path, content, durable=durable)

    def open(self, path: Path) -> AbstractContextManager[IO[bytes]]:
        """Open a file that is too large for `write`. It appears when the `with` block ends.

        Args:
            path: a file under `staged`, whose name there is in `files`.
        """
        make_folder(path.parent)
        return atomic_write(path)


def staged_rows(path: Path) -> Iterator[list[str]]:
    """Yield the rows of a table that a writer has made, without its header."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        lines = (line.replace("\r", " ") for line in file)  # in a file's name, Python 3.11 does not quote one
        yield from islice(csv.reader(lines), 1, None)
