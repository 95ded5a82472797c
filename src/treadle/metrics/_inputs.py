"""What the built-in metrics refuse."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treadle.errors import DataError, SettingError
from treadle.metrics._kinds import Metric

Classes = int | Sequence[str] | None
"""The number of classes, or their names. Given either, a `Trainer` also records the metric class by class."""


def class_names(classes: Classes) -> list[str] | None:
    if classes is None:
        return None
    names = [str(name) for name in (range(classes) if isinstance(classes, int) else classes)]
    if isinstance(classes, str) or not names or len(set(names)) < len(names):
        raise SettingError(f"classes={classes!r} must be a number of classes, or a list of different names.")
    return names


def require_classes(metric: Metric, size: int) -> None:
    if metric.names and len(metric.names) != size:
        raise DataError(f"{type(metric).__name__} was given {len(metric.names)} classes, but the model scores {size}.")


def require_tensors(metric: Metric, output: Any, target: Any) -> None:
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        kinds = f"{type(output).__name__} and {type(target).__name__}"
        raise DataError(f"{type(metric).__name__} needs tensors as output and target, not {kinds}.")


def unlike_shapes(metric: Metric, output: Tensor, target: Tensor, remedy: str = "") -> DataError:
    return DataError(
        f"{type(metric).__name__} cannot compare an output of shape {tuple(output.shape)} with a target of shape "
        f"{tuple(target.shape)}.{remedy}"
    )
