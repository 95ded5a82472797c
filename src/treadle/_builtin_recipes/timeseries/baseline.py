"""The baseline that the network has to beat: gradient-boosted trees on summary statistics of each channel."""

from collections.abc import Sequence

import numpy as np
import torch

from .dataset import Series, SubjectDataset

_TREE_OPTIONS = {"learning_rate": 0.03, "max_iter": 300, "max_depth": 4, "max_features": 0.3, "random_state": 0}


def boosted_tree_predictions(train: Sequence[SubjectDataset], test: SubjectDataset, num_classes: int) -> torch.Tensor:
    """Fit trees on `train`, and return their class probabilities for `test`, or their values if `num_classes` is 0."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    features = np.vstack([_features(dataset) for dataset in train])
    targets = np.concatenate([dataset.targets for dataset in train])
    is_used = ~np.isnan(features).all(0)
    features = features[:, is_used]
    test_features = _features(test)[:, is_used]
    if num_classes:
        classifier = HistGradientBoostingClassifier(**_TREE_OPTIONS).fit(features, targets)
        probabilities = np.zeros((len(test), num_classes))
        probabilities[:, classifier.classes_] = classifier.predict_proba(test_features)
        return torch.from_numpy(probabilities)
    predictions = []
    for target in targets.T:
        is_labelled = ~np.isnan(target)
        regressor = HistGradientBoostingRegressor(**_TREE_OPTIONS).fit(features[is_labelled], target[is_labelled])
        predictions.append(regressor.predict(test_features))
    return torch.from_numpy(np.column_stack(predictions))


def _features(dataset: SubjectDataset) -> np.ndarray:
    return np.array([_summarise(dataset[index]) for index in range(len(dataset))], np.float32)


def _summarise(series: Series) -> np.ndarray:
    """Return each channel's first, last, lowest, highest and mean value and its count, and the static channels."""
    num_channels = series.values.shape[1]
    values = np.vstack([series.values.numpy(), np.full(num_channels, np.nan)])  # so that there is always a step
    is_observed = ~np.isnan(values)
    channels = np.arange(num_channels)
    counts = is_observed.sum(0)
    first = values[is_observed.argmax(0), channels]
    last = values[::-1][is_observed[::-1].argmax(0), channels]
    means = np.nansum(values, 0) / np.where(counts, counts, np.nan)
    return np.concatenate([first, last, np.fmin.reduce(values), np.fmax.reduce(values), means, counts, series.static])
