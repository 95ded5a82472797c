"""What a slimming was asked to do. It needs no torch, so that the command can check it at once."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from treadle._run.metadata import failed_untrained, read_metadata
from treadle._run.validation import require_keys
from treadle.errors import SettingError

Measure = Literal["flops", "parameters", "channels"]
WIDE = "slimming/wide.safetensors"
"""A slimmed run's copy of the weights that it started from."""
SPARSE, CUT = "slimming/sparse", "slimming/cut.safetensors"


@dataclass(frozen=True)
class SlimPlan:
    measure: Measure
    share: float
    """Of the wide model's, that may be left."""
    sparse_epochs: int
    sparsity: float
    distil: float
    freeze_statistics: bool

    def __post_init__(self) -> None:
        if self.measure not in get_args(Measure):
            raise TypeError(self.measure)  # only a damaged record can name another
        if not 0 < self.share < 1:
            raise SettingError(f"{self.measure}={self.share} must be the share to keep, between 0 and 1, such as 0.5.")
        for name in ("sparse_epochs", "sparsity", "distil"):
            if not 0 <= getattr(self, name) < math.inf:
                raise SettingError(f"{name}={getattr(self, name)} must be 0 or more.")

    def require_same(self, stored: Mapping[str, Any], run: object) -> None:
        require_keys(stored, asdict(self), f"{run}/run.json", "info/slim")
        for name, value in asdict(self).items():
            if stored[name] != value:
                before, now = (
                    f"{own['measure']}={own['share']}" if name in ("measure", "share") else f"{name}={own[name]}"
                    for own in (stored, asdict(self))
                )
                raise SettingError(f"{run} was started with {before}, not {now}. Set it back, or name another folder.")


def has_begun(folder: Path) -> bool:
    """Whether a slimming has anything to lose by starting afresh, with other settings."""
    records = [own for path in (folder, folder / SPARSE) if (own := read_metadata(path)) and own["attempts"]]
    return not all(map(failed_untrained, records))


def budget(flops: float | None, parameters: float | None, channels: float | None) -> tuple[Measure, float]:
    shares: dict[Measure, float | None] = {"flops": flops, "parameters": parameters, "channels": channels}
    given = [(name, share) for name, share in shares.items() if share is not None]
    if len(given) != 1:
        raise SettingError("Give one budget: the share of the flops, of the parameters or of the channels to keep.")
    return given[0]
