"""Small charts in a row, as one picture."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from treadle._run.text import for_matplotlib


class Charts:
    """Matplotlib's axes, without a window or any global state."""

    def __init__(self, count: int, across: int = 4) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        rows, columns = math.ceil(count / across), min(count, across)
        self._canvas = FigureCanvasAgg(Figure((3.6 * columns, 3.3 * rows), dpi=100))
        figure = self._canvas.figure
        figure.subplots_adjust(0.19 / columns, 0.16 / rows, 1 - 0.04 / columns, 1 - 0.1 / rows, 0.32, 0.45)
        self._axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)][::-1]

    @contextmanager
    def next(self, title: str, across: str, up: str) -> Iterator[Any]:
        axes = self._axes.pop()
        axes.set(title=for_matplotlib(title), xlabel=for_matplotlib(across), ylabel=for_matplotlib(up))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        yield axes
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend(fontsize=8)

    def picture(self) -> Image.Image:
        with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
            self._canvas.draw()
        return Image.fromarray(np.array(self._canvas.buffer_rgba())).convert("RGB")
