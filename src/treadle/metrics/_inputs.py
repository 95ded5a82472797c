"""Validation of the built-in metrics' arguments and inputs."""

from collections.abc import Sequence

from torch import Tensor

from treadle.errors import DataError, SettingError
from treadle.metrics._metric import Metric

Classes = int | Sequence[str] | None
"""The number of classes, or their names. Given either, a `Trainer` also records the metric class by class."""


def class_names(classes: Classes) -> list[str] | None:
    """Return the classes' names, which for a number of classes are "0", "1" and so on."""
    if classes is None:
        return None
    labels = range(classes) if isinstance(classes, int) else classes
    names = [str(label) for label in labels]
    if isinstance(classes, str) or not names or len(set(names)) < len(names):
        raise SettingError(f"classes={classes!r} must be a number of classes, or a list of different names.")
    return names


def require_num_classes(metric: Metric, num_classes: int) -> None:
    """Raise `DataError` if the metric was given another number of classes than the model scores."""
    if metric.names and len(metric.names) != num_classes:
        raise DataError(
            f"{type(metric).__name__} was given {len(metric.names)} classes, but the model scores {num_classes}."
        )


def require_tensors(metric: Metric, output: object, target: object) -> None:
    """Raise `DataError` unless both the output and the target are tensors."""
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        types = f"{type(output).__name__} and {type(target).__name__}"
        raise DataError(f"{type(metric).__name__} needs tensors as output and target, not {types}.")


def shape_mismatch_error(metric: Metric, output: Tensor, target: Tensor, remedy: str = "") -> DataError:
    return DataError(
        f"{type(metric).__name__} cannot compare an output of shape {tuple(output.shape)} with a target of shape "
        f"{tuple(target.shape)}.{remedy}"
    )
