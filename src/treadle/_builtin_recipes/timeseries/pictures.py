"""Plots: ROC, precision-recall and calibration curves, predictions against labels, and the observations."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from treadle.vision.drawing import Charts

from .cohort import Cohort
from .facts import Encodings
from .records import Records

_MAX_LINES = 8
_MAX_POINTS = 3000
_MAX_VARIABLES = 12
_MAX_SUBJECTS = 16
_UNIT_RANGE = (-0.02, 1.02)


def plot_class_curves(probabilities: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Plot the ROC, precision-recall and calibration curves: of class 1, or of each class against the rest."""
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import precision_recall_curve, roc_curve

    problems = []
    shown_classes = [1] if len(classes) == 2 else range(min(len(classes), _MAX_LINES))
    for index in shown_classes:
        is_positive = targets == index
        if 0 < is_positive.sum() < len(targets):
            scores = np.nan_to_num(probabilities[:, index]).clip(0, 1)
            problems.append((Charts.label(classes[index]), is_positive, scores))

    charts = Charts(3)  # in each, a dotted line shows chance or perfect calibration
    with charts.next("ROC", "false positive rate", "true positive rate") as axes:
        axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE)
        for label, is_positive, scores in problems:
            false_positive_rate, true_positive_rate, _ = roc_curve(is_positive, scores)
            axes.plot(false_positive_rate, true_positive_rate, "-", label=label)
            axes.plot([0, 1], [0, 1], ":", color="grey")
    with charts.next("Precision and recall", "recall", "precision") as axes:
        axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE)
        for label, is_positive, scores in problems:
            precision, recall, _ = precision_recall_curve(is_positive, scores)
            (line,) = axes.plot(recall, precision, "-", label=label)
            axes.plot([0, 1], [is_positive.mean()] * 2, ":", color=line.get_color())
    with charts.next("Calibration", "predicted", "observed") as axes:
        axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE)
        num_bins = int(np.clip(len(targets) // 15, 2, 10))
        for label, is_positive, scores in problems:
            observed, predicted = calibration_curve(is_positive, scores, n_bins=num_bins, strategy="quantile")
            axes.plot(predicted, observed, "o-", label=label, markersize=4)
            axes.plot([0, 1], [0, 1], ":", color="grey")
    return charts.picture()


def plot_predictions(predictions: np.ndarray, targets: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Plot a regression's predictions against its targets, in a chart for each label."""
    charts = Charts(min(len(names), _MAX_LINES))
    for name, predicted, labelled in zip(names[:_MAX_LINES], predictions.T, targets.T, strict=False):
        with charts.next(name, "labelled", "predicted") as axes:
            axes.plot(labelled[:_MAX_POINTS], predicted[:_MAX_POINTS], ".", alpha=0.4, markersize=4)
            anchor = np.nan_to_num(predicted[0])
            axes.axline((anchor, anchor), slope=1, linestyle=":", color="grey")
    return charts.picture()


def plot_observations(records: Records, cohort: Cohort, encodings: Encodings) -> Image.Image:
    """Plot a few subjects' values over time, coloured by class, for the variables that are observed most."""
    keys = [key for key, encoding in encodings.items() if not encoding["is_static"]] or list(encodings)
    variables = sorted((records.variables[key] for key in keys), key=lambda variable: -len(variable.values))
    variables = variables[:_MAX_VARIABLES]
    classes = cohort.targets if cohort.classes else np.zeros(len(cohort.indices), int)
    num_classes = min(classes.max() + 1, _MAX_LINES)

    charts = Charts(len(variables))
    for variable in variables:
        with charts.next(variable.name, "time", "") as axes:
            for class_index in range(num_classes):
                # Only the first chart has a legend, with one entry for each class.
                has_legend = variable is variables[0]
                label = Charts.label(cohort.classes[class_index]) if cohort.classes and has_legend else None
                for subject in cohort.indices[classes == class_index][: _MAX_SUBJECTS // num_classes]:
                    series = variable.where(variable.subjects == subject)
                    order = np.argsort(series.times)
                    times = series.times[order]
                    values = series.values[order]
                    axes.plot(times, values, ".-", label=label, color=f"C{class_index}", linewidth=0.7, markersize=3)
                    label = None
    return charts.picture()
