"""The limits of a 95% confidence interval, from a score's bootstrap draws.

Draws alone cannot show what the set happens to lack: if 18 of 18 are right, so is every draw. So each draw is mixed
with one added group, as bad as can be for the lower limit and as good as can be for the upper. That group's weight is
drawn too. For a proportion of independent samples this gives the Clopper-Pearson interval.
"""

import numpy as np
from scipy.special import stdtrit

_TAIL = 0.025
_LEVELS = (np.arange(100) + 0.5) / 100
"""The quantiles of the added group's weight. Each is paired with every draw, and one of them is `_TAIL`."""

Limits = tuple[float, float]
"""The lower limit and the upper limit."""


def limits_of_proportion(
    class_scores: np.ndarray, draws: np.ndarray, effective_groups: np.ndarray, rng: np.random.Generator
) -> Limits:
    """Return the limits for the mean of the classes' scores, which lie within 0 to 1.

    Args:
        class_scores: Each class's score on the whole pass.
        draws: The classes' scores in each draw, (draws, classes).
        effective_groups: The effective number of groups that each class's score rests on.
        rng: For the noise that stands for classes with too few groups.
    """
    score = class_scores.mean()
    num_classes = len(class_scores)
    groups = np.maximum(effective_groups, 1)

    # The added group is shared among the classes. It falls mostly to the rarest, where it moves the mean most.
    portions = groups**-2.0 / (groups**-2.0).sum()
    # It counts in full if groups may be all right or all wrong, and less the more they are seen to be alike.
    dispersion = (groups * (groups + 1) * draws.var(0) + 1) / (groups * class_scores * (1 - class_scores) + 1)
    # The weight that the added group leaves to the draw, (classes, levels).
    draw_weights = _LEVELS ** (portions * dispersion / groups)[:, None] / num_classes

    # The draws of a small class vary too little, and those of a class with one group not at all.
    variance_inflation = 1 + (1 - portions) * 2 / np.maximum(groups - 1, 1)
    unseen_variance = ((1 - portions) * np.maximum(2 - groups, 0)).sum() * score * (1 - score) / num_classes**2
    draw_means = draws.mean(0)
    extra_spread = (draws - draw_means) @ (np.sqrt(variance_inflation) - 1) / num_classes
    noise = extra_spread + rng.normal(0, unseen_variance**0.5, len(draws))

    low = np.quantile(draws @ draw_weights + noise[:, None], _TAIL)
    high = np.quantile(1 - (1 - draws) @ draw_weights + noise[:, None], 1 - _TAIL)
    bias = ((draw_means - class_scores) * (1 + variance_inflation)).mean()
    low, high = _widen_for_bias((low, high), score, bias)
    return max(low, 0.0), min(high, 1.0)


def limits_of_any_score(
    score: float, draws: np.ndarray, jackknife_scores: np.ndarray, effective_groups: float, bounds: Limits
) -> Limits:
    """Return the limits for a score such as a mean error, where no group is the worst that can be.

    The added group lies beyond the most extreme that was seen, by a factor of 2, or more among few groups.

    Args:
        score: The score on the whole pass.
        draws: The score in each draw.
        jackknife_scores: The score with each bucket left out in turn.
        effective_groups: The effective number of groups that the score rests on.
        bounds: The range that the score can lie in.
    """
    groups = max(effective_groups, 2)
    t_quantile = stdtrit(groups - 1, 1 - _TAIL)
    deviations = (score - jackknife_scores) * (groups - 1) * t_quantile
    lowest_group, highest_group = np.clip([score + min(deviations.min(), 0), score + max(deviations.max(), 0)], *bounds)
    draw_weights = _LEVELS ** (1 / groups)  # the weight that the added group leaves to the draw
    low = np.quantile(lowest_group + np.outer(draws - lowest_group, draw_weights), _TAIL)
    high = np.quantile(highest_group + np.outer(draws - highest_group, draw_weights), 1 - _TAIL)
    low, high = _widen_for_bias((low, high), score, bias=2 * (draws.mean() - score))
    lower_bound, upper_bound = bounds
    return max(low, lower_bound), min(high, upper_bound)


def _widen_for_bias(limits: Limits, score: float, bias: float) -> Limits:
    """Move one limit outwards by `bias`, and make sure that the interval holds the score.

    `bias` is how far the draws lie above the truth. They lie as far above the score as that lies above the truth, so
    it is about twice their distance from the score.
    """
    low, high = limits
    return min(low - max(bias, 0), score), max(high - min(bias, 0), score)
