"""What the cosine similarity of two embeddings says about their being one subject.

That differs between models and animals, so it is learnt from the video: from the similarities of tracks to their own
detections, and to those of others. Embeddings that do not tell the subjects apart thus have no effect.
"""

import numpy as np

_MIN_PAIRS = 10
_ASSUMED_GAP = 6
"""How many standard deviations less similar another subject is taken to be, until two have been seen at once."""
_MAX_LOG_ODDS = 8
_MIN_VARIANCE = 1e-4
_NEW_EMBEDDING_SHARE = 0.1


def moments_of(similarities: np.ndarray, is_same: np.ndarray) -> np.ndarray:
    """Return the count, the sum and the sum of squares: a row for other subjects, and one for the same."""
    groups = (similarities[~is_same], similarities[is_same])
    return np.array([[group.size, group.sum(), (group**2).sum()] for group in groups])


def log_odds(similarities: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return the log likelihood ratio of the same subject to another, for two normal distributions of one width."""
    has_others, has_same = is_known = moments[:, 0] >= _MIN_PAIRS
    if not has_same:
        return np.zeros_like(similarities)
    counts, sums, squares = moments[is_known].T
    means = sums / counts
    variance = max((squares / counts - means**2).mean(), _MIN_VARIANCE)
    gap = max(means[-1] - means[0], 0) if has_others else _ASSUMED_GAP * variance**0.5
    return (gap / variance * (similarities - means[-1] + gap / 2)).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def blended(remembered: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return unit_length(remembered + _NEW_EMBEDDING_SHARE * (seen - remembered))


def unit_length(embeddings: np.ndarray) -> np.ndarray:
    return embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
