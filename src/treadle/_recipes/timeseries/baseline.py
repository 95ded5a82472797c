"""The rival that a network has to beat: boosted trees on summaries of each variable."""

import numpy as np
import torch

from treadle._recipes.timeseries.dataset import Subjects


def boosted_trees(train: list[Subjects], scored: Subjects, classes: int) -> torch.Tensor:
    """Their answers, from each channel's first, last, lowest, highest and mean value and its count."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    inputs, targets = np.vstack([_summaries(own) for own in train]), np.concatenate([own.targets for own in train])
    is_used = ~np.isnan(inputs).all(0)
    inputs, asked = inputs[:, is_used], _summaries(scored)[:, is_used]
    options = {"learning_rate": 0.03, "max_iter": 300, "max_depth": 4, "max_features": 0.3, "random_state": 0}
    if classes:
        trees, answers = HistGradientBoostingClassifier(**options).fit(inputs, targets), np.zeros((len(asked), classes))
        answers[:, trees.classes_] = trees.predict_proba(asked)
        return torch.from_numpy(answers)
    fitted = [HistGradientBoostingRegressor(**options).fit(inputs[~np.isnan(y)], y[~np.isnan(y)]) for y in targets.T]
    return torch.from_numpy(np.column_stack([trees.predict(asked) for trees in fitted]))


def _summaries(subjects: Subjects) -> np.ndarray:
    rows = []
    for index in range(len(subjects)):
        own = subjects[index]
        values = np.vstack([own.values.numpy(), np.full(own.values.shape[1], np.nan)])
        is_seen, across = ~np.isnan(values), np.arange(values.shape[1])
        counts = is_seen.sum(0)
        ends = values[is_seen.argmax(0), across], values[::-1][is_seen[::-1].argmax(0), across]
        means = np.nansum(values, 0) / np.where(counts, counts, np.nan)
        rows.append(np.concatenate([*ends, np.fmin.reduce(values), np.fmax.reduce(values), means, counts, own.static]))
    return np.array(rows, np.float32)
