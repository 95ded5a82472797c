"""Learning rate schedules.

Each gives a factor on the optimizer's learning rates, so a list of them multiplies: `[warmup(epochs=1), cosine()]`.
To use one of torch's schedulers, wrap it in `per_step` or `per_epoch`.
"""

from treadle.schedules._formulas import cosine, milestones, one_cycle, polynomial, warmup, warmup_stable_decay
from treadle.schedules._plateau import plateau
from treadle.schedules._torch import per_epoch, per_step

__all__ = [
    "cosine",
    "milestones",
    "one_cycle",
    "per_epoch",
    "per_step",
    "plateau",
    "polynomial",
    "warmup",
    "warmup_stable_decay",
]
