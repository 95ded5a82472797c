"""An image with its mask."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle._recipes.image.samples import Sample


@dataclass(frozen=True)
class Pair(Sample):
    mask: Path = field(compare=False)
    columns: tuple[float, float] = (0.0, 1.0)
    """The part of its width that this sample is: a lone tile is cut into its splits."""

    def mark(self) -> tuple[Any, ...]:
        size = None
        with suppress(OSError, ValueError):  # one that is missing is reported when it is opened
            size = self.mask.stat().st_size
        return self.name, self.columns, size

    def cut(self, pixels: Any) -> Any:
        left, right = (round(share * pixels.shape[1]) for share in self.columns)
        return pixels[:, min(left, right - 1) : right]
