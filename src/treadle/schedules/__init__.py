"""Learning-rate schedules.

Each gives a factor on the optimizer's own rates, so a list of them multiplies: `[warmup(epochs=1), cosine()]`.
"""

from treadle.schedules._formulas import cosine, milestones, one_cycle, plateau, polynomial, warmup
from treadle.schedules._torch import per_epoch, per_step

__all__ = ["cosine", "milestones", "one_cycle", "per_epoch", "per_step", "plateau", "polynomial", "warmup"]
