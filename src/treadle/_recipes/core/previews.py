"""Pictures of a few validation samples, after each validation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

from treadle.callbacks import Callback, Loop


class Pictures(Callback):
    """`draw` makes pictures, by name, of what `forward(model, batch)` gives for the loader's samples."""

    def __init__(
        self, loader: DataLoader, forward: Callable[[Any, Any], Any], draw: Callable[[Any], Mapping[str, Image.Image]]
    ) -> None:
        self._loader, self._forward, self._draw = loader, forward, draw

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if "val/loss" in scores:
            for name, picture in self._draw(trainer.predict(self._loader, self._forward)).items():
                trainer.add_picture(name, picture)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` places among `count`, evenly apart."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
