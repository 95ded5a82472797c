"""What the cosine similarity of two embeddings says about their being one subject.

That differs between models and animals, so it is learnt from the video: from the similarities of tracks to their own
detections, and to those of others. Embeddings that do not tell the subjects apart thus have no effect.
"""

import numpy as np

_MAX_LOG_ODDS = 8
_MIN_VARIANCE = 1e-4
_NEW_EMBEDDING_SHARE = 0.1


def first_moments() -> np.ndarray:
    """Return the count, the sum and the sum of squares of similarities: a row for other subjects, and one for the same.

    They begin with one made-up pair each.
    """
    return np.array([[1, mean, mean**2 + 0.15**2] for mean in (0.4, 0.8)])


def moments_of(similarities: np.ndarray, is_same: np.ndarray) -> np.ndarray:
    groups = (similarities[~is_same], similarities[is_same])
    return np.array([[group.size, group.sum(), (group**2).sum()] for group in groups])


def log_odds(similarities: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return the log likelihood ratio of the same subject to another, for two normal distributions of one width."""
    means = moments[:, 1] / moments[:, 0]
    variance = max((moments[:, 2] / moments[:, 0] - means**2).mean(), _MIN_VARIANCE)
    slope = max(means[1] - means[0], 0) / variance
    return (slope * (similarities - means.mean())).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def blended(remembered: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return unit_length(remembered + _NEW_EMBEDDING_SHARE * (seen - remembered))


def unit_length(embeddings: np.ndarray) -> np.ndarray:
    return embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
