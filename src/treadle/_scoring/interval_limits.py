"""The limits of a 95% interval, from a score's bootstrap draws.

Draws alone cannot show what the set happens to lack: if 18 of 18 are right, so is every draw. So each draw is mixed
with one more group, as bad as can be for the lower limit and as good as can be for the upper. That group's weight is
drawn too. For a share of independent samples this gives Clopper and Pearson's interval.
"""

import numpy as np
from scipy.special import stdtrit

_TAIL = 0.025
_LEVELS = (np.arange(100) + 0.5) / 100
"""The quantiles of the added group's weight. Each is paired with every draw, and one of them is `_TAIL`."""

Limits = tuple[float, float]


def of_shares(scores: np.ndarray, draws: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> Limits:
    """For the mean of the classes' `scores`, which lie within 0 to 1.

    `draws` is (draws, classes). `groups` is the effective number of groups that each class's score rests on.
    """
    score = scores.mean()
    groups = np.maximum(groups, 1)
    # The added group is shared among the classes. It falls mostly to the rarest, where it moves the mean most.
    portions = groups**-2.0 / (groups**-2.0).sum()
    # It counts in full if groups may be all right or all wrong, and less the more they are seen to be alike.
    spread = (groups * (groups + 1) * draws.var(0) + 1) / (groups * scores * (1 - scores) + 1)
    kept = _LEVELS ** (portions * spread / groups)[:, None] / len(scores)  # (classes, levels)

    # The draws of a small class vary too little, and those of a class with one group not at all.
    understated = 1 + (1 - portions) * 2 / np.maximum(groups - 1, 1)
    unseen = ((1 - portions) * np.maximum(2 - groups, 0)).sum() * score * (1 - score) / len(scores) ** 2
    centres = draws.mean(0)
    noise = (draws - centres) @ (np.sqrt(understated) - 1) / len(scores) + rng.normal(0, unseen**0.5, len(draws))
    low = np.quantile(draws @ kept + noise[:, None], _TAIL)
    high = np.quantile(1 - (1 - draws) @ kept + noise[:, None], 1 - _TAIL)

    bias = ((centres - scores) * (1 + understated)).mean()
    low, high = _allowing_for_bias((low, high), score, bias)
    return max(low, 0.0), min(high, 1.0)


def of_any_score(score: float, draws: np.ndarray, left_out: np.ndarray, groups: float, bounds: Limits) -> Limits:
    """For a score such as a mean error, where no group is the worst that can be. `left_out` lacks one group each.

    The added group lies beyond the most extreme that was seen, by a factor of 2, or more among few groups.
    """
    groups = max(groups, 2)
    pulls = (score - left_out) * (groups - 1) * stdtrit(groups - 1, 1 - _TAIL)
    lowest, highest = np.clip([score + min(pulls.min(), 0), score + max(pulls.max(), 0)], *bounds)
    kept = _LEVELS ** (1 / groups)
    low = np.quantile(lowest + np.outer(draws - lowest, kept), _TAIL)
    high = np.quantile(highest + np.outer(draws - highest, kept), 1 - _TAIL)
    low, high = _allowing_for_bias((low, high), score, 2 * (draws.mean() - score))
    return max(low, bounds[0]), min(high, bounds[1])


def _allowing_for_bias(limits: Limits, score: float, bias: float) -> Limits:
    """`bias` is how far the draws lie above the truth: as far above the score as that is above the truth, twice."""
    return min(limits[0] - max(bias, 0), score), max(limits[1] - min(bias, 0), score)
