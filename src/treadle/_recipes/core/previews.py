"""Pictures of a few validation samples, after each validation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

from treadle._recipes.core.mixins import Forward
from treadle.callbacks import Callback, Loop


class Pictures(Callback):
    """A callback that draws some predictions after each validation, for the report and TensorBoard.

    Args:
        loader: gives the few samples to draw.
        forward: takes the model and a batch, and returns the predictions.
        draw: takes the predictions of all batches, joined, and returns the pictures by name.
    """

    def __init__(self, loader: DataLoader, forward: Forward, draw: Callable[[Any], Mapping[str, Image.Image]]) -> None:
        self._loader = loader
        self._forward = forward
        self._draw = draw

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if "val/samples" in scores:
            predictions = trainer.predict(self._loader, self._forward)
            for name, picture in self._draw(predictions).items():
                trainer.add_picture(name, picture)


def evenly_spaced_indices(count: int, most: int) -> list[int]:
    """Return evenly spaced indices, as of the samples to draw.

    Args:
        count: The indices are below this.
        most: The most to return.
    """
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
