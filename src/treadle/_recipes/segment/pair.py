"""An image with its mask."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle._recipes.samples import Sample


@dataclass(frozen=True)
class Pair(Sample):
    mask: Path = field(compare=False)
    columns: tuple[float, float] = (0.0, 1.0)
    """The part of its width that this sample is: a lone tile is cut into its splits."""

    def mark(self) -> tuple[Any, ...]:
        return self.name, self.columns, self.mask.stat().st_size if self.mask.is_file() else None

    def cut(self, pixels: Any) -> Any:
        left, right = (round(share * pixels.shape[1]) for share in self.columns)
        return pixels[:, min(left, right - 1) : right]
