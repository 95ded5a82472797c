"""The plots of `timeseries`: of the validation predictions, of the observations, and of the explanations."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from treadle.vision.drawing import Charts

from .cohort import Cohort
from .facts import Encodings
from .importance import VariableImportance
from .records import Records

_MAX_BARS = 25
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
    with charts.next("ROC: val", "false positive rate", "true positive rate") as axes:
        axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE)
        for label, is_positive, scores in problems:
            false_positive_rate, true_positive_rate, _ = roc_curve(is_positive, scores)
            axes.plot(false_positive_rate, true_positive_rate, "-", label=label)
            axes.plot([0, 1], [0, 1], ":", color="grey")
    with charts.next("Precision and recall: val", "recall", "precision") as axes:
        axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE)
        for label, is_positive, scores in problems:
            precision, recall, _ = precision_recall_curve(is_positive, scores)
            (line,) = axes.plot(recall, precision, "-", label=label)
            axes.plot([0, 1], [is_positive.mean()] * 2, ":", color=line.get_color())
    with charts.next("Calibration: val", "predicted", "observed") as axes:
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
        with charts.next(f"{name}: val", "labelled", "predicted") as axes:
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


def plot_importance(results: Sequence[VariableImportance], title: str) -> Image.Image:
    """Plot the most important variables as bars with their intervals. A bar is grey if its interval includes 0."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    shown = results[:_MAX_BARS]
    figure = Figure((7, 1.3 + 0.27 * len(shown)), dpi=130, layout="constrained")
    canvas = FigureCanvasAgg(figure)
    axes = figure.add_subplot(xlabel="rise of the loss when shuffled, with its 95% interval")
    omitted = f"; {len(shown)} of {len(results)} variables" if len(shown) < len(results) else ""
    axes.set_title(f"Importance: {title}{omitted}", fontsize=11)
    axes.barh(
        range(len(shown)),
        [result.loss_increase for result in shown],
        xerr=[result.high - result.loss_increase for result in shown],
        color=["C0" if result.low > 0 else "silver" for result in shown],
        error_kw={"linewidth": 1, "capsize": 2},
    )
    axes.set_yticks(range(len(shown)), [Charts.label(result.name) for result in shown])
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        canvas.draw()
    return Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB")


def plot_risk(
    curves: Mapping[str, tuple[np.ndarray, np.ndarray]],
    outputs: Sequence[str],
    unit: str,
    cutoff: float | None,
    *,
    is_probability: bool,
) -> Image.Image:
    """Plot each subject's predictions over time. Each holds until the next observation.

    Args:
        curves: By a subject's name, its times, and its predictions of shape (times, outputs).
        outputs: The names of those outputs.
        unit: That of the times.
        cutoff: If there is one, the last prediction holds until then.
        is_probability: Whether the predictions are from 0 to 1.
    """
    charts = Charts(len(curves))
    for subject, (times, predictions) in curves.items():
        with charts.next(f"subject {subject}", unit, outputs[0] if len(outputs) == 1 else "predicted") as axes:
            for name, values in zip(outputs[:_MAX_LINES], predictions.T, strict=False):
                label = Charts.label(name)
                (line,) = axes.plot(np.nan_to_num(times), values, ".-", drawstyle="steps-post", label=label)
                if cutoff is not None:
                    axes.plot([times[-1], cutoff], [values[-1]] * 2, color=line.get_color())
            if is_probability:
                axes.set(ylim=_UNIT_RANGE)
    return charts.picture()
