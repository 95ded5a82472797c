"""Small Matplotlib charts in a grid, as one picture."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from treadle._run.text import for_matplotlib

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Charts:
    """A grid of Matplotlib's axes, without a window or any global state.

    Args:
        count: How many charts there are.
        max_columns: How many go in a row.
    """

    def __init__(self, count: int, max_columns: int = 4) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        rows = math.ceil(count / max_columns)
        columns = min(count, max_columns)
        figure = Figure((3.6 * columns, 3.3 * rows), dpi=100)
        self._canvas = FigureCanvasAgg(figure)
        figure.subplots_adjust(
            left=0.19 / columns,
            bottom=0.16 / rows,
            right=1 - 0.04 / columns,
            top=1 - 0.1 / rows,
            wspace=0.32,
            hspace=0.45,
        )
        self._unused_axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]

    @contextmanager
    def next(self, title: str, x_label: str, y_label: str) -> Iterator["Axes"]:
        """Yield the next chart's axes to draw on. It gets a legend if several things in it have labels.

        Args:
            title: The text above it.
            x_label: The text below it.
            y_label: The text to its left.
        """
        axes = self._unused_axes.pop(0)
        axes.set(title=for_matplotlib(title), xlabel=for_matplotlib(x_label), ylabel=for_matplotlib(y_label))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        yield axes
        handles, _ = axes.get_legend_handles_labels()
        if len(handles) > 1:
            axes.legend(fontsize=8)

    @staticmethod
    def label(text: str) -> str:
        """Return a name from the data as the `label` of a line, so that Matplotlib shows it as it is written.

        Args:
            text: It may hold dollars, or begin with an underscore.
        """
        return for_matplotlib(text)

    def picture(self) -> Image.Image:
        """Return all the charts as one RGB picture."""
        with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
            self._canvas.draw()
        return Image.fromarray(np.array(self._canvas.buffer_rgba())).convert("RGB")
