"""`VideoPredictor`, through which an image recipe predicts the frames of a video."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic

import numpy as np

from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.writer import R
from treadle._vision.video.frame_paths import Bounds, crop_path
from treadle._vision.video.reading import Frame


class VideoPredictor(ABC, Generic[R]):
    """What `treadle predict` does with a video. An `ImageRecipe` names its subclass in the attribute `VideoPredictor`.

    The command decodes a few frames at a time, and predicts their `dataset` with the recipe's `prediction_forward`.
    That must give a tensor or a `PerSample`, whose item for a frame is called its prediction.
    After a kill the command resumes at any frame, so a predictor must keep nothing from one frame to the next.

    Args:
        recipe: the run's recipe, with its settings and facts.
    """

    FILE: ClassVar[str | None] = None
    """How the name ends of a file that each video gets besides the table, such as `masks.tar`."""
    FILE_END: ClassVar[bytes] = b""
    """That file's last bytes."""

    def __init__(self, recipe: R) -> None:
        self.recipe = recipe

    # Predicting

    @abstractmethod
    def dataset(self, frames: Sequence[Path]) -> SizedDataset:
        """Return a data set with one item for each frame, without augmentation.

        Args:
            frames: paths that `ImageDecoder`, `ImageCache` and `upright_size` take like those of image files.
        """

    def box_dataset(self, frames: Sequence[Path], boxes: Sequence[Bounds]) -> SizedDataset:
        """Return a data set with one item for each box. By default a box is cut out, and taken for a whole image.

        Args:
            frames: each box's frame.
            boxes: left, top, right and bottom, in the frame's pixels.
        """
        return self.dataset([crop_path(frame, box) for frame, box in zip(frames, boxes, strict=True)])

    def prepare(self, predict: Callable[[SizedDataset], Any]) -> None:
        """Read what the rows need besides the frames, such as a gallery. It is called once, before any other hook.

        Args:
            predict: returns the run's predictions for a data set.
        """

    def sources(self) -> Iterator[object]:
        """Yield what else than the run and the videos must be unchanged for a killed prediction to resume."""
        return iter(())

    # The table

    @abstractmethod
    def columns(self) -> Sequence[str]:
        """Return the table's headings, which follow `video`, `frame` and `seconds`."""

    @abstractmethod
    def rows(self, prediction: Any) -> Iterable[Sequence[object]]:
        """Return any number of rows for a frame, with a cell for each of the `columns`.

        Args:
            prediction: the frame's.
        """

    # Each video's `FILE`

    def file_start(self, num_frames: int, num_bytes: int) -> bytes:
        """Return the file's first bytes. They are written again at the end, so their number must not change.

        Args:
            num_frames: how many frames were predicted. At first it is 0.
            num_bytes: the length of all their entries.
        """
        return b""

    def file_entry(self, frame: Frame, prediction: Any) -> bytes:
        """Return the bytes that a frame adds to the file.

        Args:
            frame: the frame.
            prediction: the frame's.
        """
        return b""

    # The video of the results

    def draw(self, picture: np.ndarray, scale: float, prediction: Any) -> np.ndarray:
        """Return a frame with its prediction drawn on it.

        Args:
            picture: the frame as RGB, resized. It may be drawn on in place.
            scale: the picture's pixels for each of the frame's.
            prediction: the frame's.
        """
        return picture

    def caption(self, prediction: Any) -> str:
        """Return a few words to show after the frame's number and time.

        Args:
            prediction: the frame's.
        """
        return ""
