"""`Export`, which every writer of a format is given."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..facts import DetectFacts
from ..scene import Bounds

Files = Iterator[tuple[str, Iterable[bytes]]]
"""What a writer yields: each file's name within the format's folder, and its content in pieces."""


class Detection(NamedTuple):
    label: str
    class_id: int
    confidence: float
    bounds: Bounds


class PredictedImage(NamedTuple):
    """An image with its detections.

    Args:
        path: Its file.
        name: Its path within the folder that holds all the images.
        stem: The name, without a suffix, for a file of its own labels.
        id: Its id in a COCO file.
        size: Its width and height.
        detections: The most confident first.
    """

    path: Path
    name: str
    stem: str
    id: int | str
    size: tuple[int, int]
    detections: list[Detection]


@dataclass(frozen=True)
class Export:
    """The predictions to write.

    Args:
        images: Yields them, one at a time so that memory stays flat. It may be called again.
        facts: The run's.
        folder: Where the files will be in the end.
    """

    images: Callable[[], Iterator[PredictedImage]]
    facts: DetectFacts
    folder: Path
