"""The settings of a slimmed run, and its files. This needs no torch, so that the command can check them at once."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from treadle._run.metadata import failed_before_first_update, read_metadata
from treadle._run.validation import require_keys
from treadle.errors import SettingError

Measure = Literal["flops", "parameters", "channels"]
"""What a pruning budget counts."""

WIDE_WEIGHTS_FILE = "slimming/wide.safetensors"
"""A slimmed run's copy of the weights that it started from."""
SPARSE_RUN_FOLDER = "slimming/sparse"
"""The run that trains with sparsity, before the pruning."""
PRUNED_WEIGHTS_FILE = "slimming/cut.safetensors"
"""The narrow model's weights before the fine-tuning, with what the distillation needs."""


@dataclass(frozen=True)
class SlimPlan:
    """The settings of `treadle.slim`, which documents them. `run.json` stores the fields by name."""

    measure: Measure
    share: float
    """The budget: the fraction of the wide model's `measure` that may remain."""
    sparse_epochs: int
    sparsity: float
    distil: float
    freeze_statistics: bool

    def __post_init__(self) -> None:
        if self.measure not in get_args(Measure):
            raise TypeError(self.measure)  # only a damaged `run.json` can name another
        if not 0 < self.share < 1:
            raise SettingError(f"{self.measure}={self.share} must be the share to keep, between 0 and 1, such as 0.5.")
        for name in ("sparse_epochs", "sparsity", "distil"):
            if not 0 <= getattr(self, name) < math.inf:
                raise SettingError(f"{name}={getattr(self, name)} must be 0 or more.")


@dataclass(frozen=True)
class StudentPlan:
    """The settings of distilling into another network. `run.json` stores the fields by name."""

    into: str
    """The student, as the setting `model` names it."""
    distil: float
    teacher: dict[str, Any]
    """The settings that build the teacher, where they differ from the student's."""

    def __post_init__(self) -> None:
        if not isinstance(self.teacher, dict):
            raise TypeError(self.teacher)  # only a damaged `run.json` can hold another
        if not 0 <= self.distil < math.inf:
            raise SettingError(f"distil={self.distil} must be 0 or more.")


def read_plan(stored: Mapping[str, Any]) -> SlimPlan | StudentPlan:
    """Return the plan that a `run.json` holds. Raise `TypeError` if it is none."""
    return StudentPlan(**stored) if "into" in stored else SlimPlan(**stored)


def require_same_plan(plan: SlimPlan | StudentPlan, stored: Mapping[str, object], run: Path) -> None:
    """Raise a `SettingError` if the run was started with another plan, which is `stored`."""
    current = asdict(plan)
    if ("into" in stored) == ("into" in current):
        require_keys(stored, current, f"{run}/run.json", "info/slim")
    for name, value in current.items():
        if stored.get(name) != value:
            raise SettingError(
                f"{run} was started with {_as_argument(stored, name)}, not {_as_argument(current, name)}. "
                "Set it back, or name another folder."
            )


def _as_argument(plan: Mapping[str, object], name: str) -> str:
    """Return a field as the user wrote it, such as `flops=0.5`."""
    if name not in ("measure", "share", "into"):
        return f"{name}={plan[name]}"
    if "into" in plan:
        return f"into={plan['into']}"
    return f"{plan.get('measure')}={plan.get('share')}"


def slimming_has_begun(folder: Path) -> bool:
    """Return whether a slimmed run has anything to lose by starting afresh, with other settings."""
    runs = [read_metadata(folder), read_metadata(folder / SPARSE_RUN_FOLDER)]
    return any(metadata and metadata["attempts"] and not failed_before_first_update(metadata) for metadata in runs)


def parse_budget(flops: float | None, parameters: float | None, channels: float | None) -> tuple[Measure, float]:
    """Return the one budget that was given, as a measure and the fraction to keep."""
    fractions: dict[Measure, float | None] = {"flops": flops, "parameters": parameters, "channels": channels}
    budgets = [(measure, fraction) for measure, fraction in fractions.items() if fraction is not None]
    if len(budgets) != 1:
        raise SettingError("Give one budget: the share of the flops, of the parameters or of the channels to keep.")
    return budgets[0]
