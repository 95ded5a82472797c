"""Curves of the answers, and a look at the observations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from treadle._recipes.timeseries.cohort import Cohort
from treadle._recipes.timeseries.records import Records
from treadle._run.text import for_matplotlib
from treadle._vision.charts import Charts

_MOST_LINES, _MOST_VARIABLES, _SUBJECTS_SHOWN = 8, 12, 16


def class_curves(probabilities: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """ROC, precision against recall, and calibration: of class 1, or of each class against the rest."""
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import precision_recall_curve, roc_curve

    shown = [1] if len(classes) == 2 else range(min(len(classes), _MOST_LINES))
    sides = {classes[n]: (targets == n, np.nan_to_num(probabilities[:, n]).clip(0, 1)) for n in shown}
    sides = {name: own for name, own in sides.items() if 0 < own[0].sum() < len(targets)}
    charts, bins = Charts(3), int(np.clip(len(targets) // 15, 2, 10))
    for title, across, up, curve, style in (
        ("ROC", "false positive rate", "true positive rate", lambda *own: roc_curve(*own)[:2], "-"),
        ("Precision and recall", "recall", "precision", lambda *own: precision_recall_curve(*own)[1::-1], "-"),
        (
            "Calibration",
            "predicted",
            "observed",
            lambda *own: calibration_curve(*own, n_bins=bins, strategy="quantile")[::-1],
            "o-",
        ),
    ):
        with charts.next(title, across, up) as axes:
            axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
            for name, own in sides.items():
                (line,) = axes.plot(*curve(*own), style, label=for_matplotlib(name), markersize=4)
                chance = [own[0].mean()] * 2 if across == "recall" else [0, 1]
                axes.plot([0, 1], chance, ":", color=line.get_color() if across == "recall" else "grey")
    return charts.picture()


def value_scatter(values: np.ndarray, targets: np.ndarray, names: Sequence[str]) -> Image.Image:
    charts = Charts(min(len(names), _MOST_LINES))
    for name, own, truth in zip(names[:_MOST_LINES], values.T, targets.T, strict=False):
        with charts.next(name, "labelled", "predicted") as axes:
            axes.plot(truth[:3000], own[:3000], ".", alpha=0.4, markersize=4)
            axes.axline((np.nan_to_num(own[0]),) * 2, slope=1, linestyle=":", color="grey")
    return charts.picture()


def observations(records: Records, cohort: Cohort, variables: Mapping[str, Any]) -> Image.Image:
    """A few subjects' values over time, coloured by class, for the variables that are observed most."""
    keys = [key for key, entry in variables.items() if not entry["is_static"]] or list(variables)
    own = sorted((records.variables[key] for key in keys), key=lambda each: -len(each.values))[:_MOST_VARIABLES]
    strata = cohort.targets if cohort.classes else np.zeros(len(cohort.places), int)
    count = min(strata.max() + 1, _MOST_LINES)
    shown = {n: cohort.places[strata == n][: _SUBJECTS_SHOWN // count] for n in range(count)}
    charts = Charts(len(own))
    for variable in own:
        with charts.next(variable.name, "time", "") as axes:
            for number, subjects in shown.items():
                for place, subject in enumerate(subjects):
                    mine = variable.where(variable.subjects == subject)
                    label = (
                        for_matplotlib(cohort.classes[number])
                        if cohort.classes and not place and variable is own[0]
                        else None
                    )
                    order = np.argsort(mine.times)
                    axes.plot(mine.times[order], mine.values[order], ".-", c=f"C{number}", lw=0.7, ms=3, label=label)
    return charts.picture()
