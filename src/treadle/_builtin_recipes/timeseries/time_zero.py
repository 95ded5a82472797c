"""Each subject's time zero, from which its times, the cut-off and the horizon count."""

from collections.abc import Mapping, Sequence

import numpy as np

from treadle.errors import DataError, SettingError

from .layout import TableLayout, list_headings
from .records import Variable
from .settings import TimeseriesSettings
from .timeline import are_staggered


def starts_in_column(
    column: str,
    starts: np.ndarray | None,
    first_times: np.ndarray,
    names: Sequence[str],
    layouts: Sequence[TableLayout],
) -> np.ndarray:
    """Return the `starts` that were read from the column. Raise if a subject with rows has none."""
    if starts is None:
        raise SettingError(f"start={column} names no column with times in it. There are: {list_headings(layouts)}.")
    lacks_start = np.isnan(starts) & np.isfinite(first_times)
    if lacks_start.any():
        name = names[lacks_start.argmax()]
        raise DataError(f"The subject {name} has no {column}, from which its times are to count.")
    return starts


def check_time_zero_is_known(
    variables: Mapping[str, Variable], layouts: Sequence[TableLayout], settings: TimeseriesSettings, *, has_dates: bool
) -> None:
    """Raise a `SettingError` if the cut-off or the horizon counts from a time zero that the times do not tell."""
    if settings.start or settings.time_unit == "plain" or not (has_dates or _lie_on_a_calendar(variables)):
        return
    setting = "cutoff" if settings.cutoff is not None else "horizon"
    times = "dates" if has_dates else "these times"
    or_zero = "" if has_dates else ", or start=zero to take the times as they are"
    raise SettingError(
        f"{setting} counts from each subject's time zero, which {times} do not tell. Name the column that "
        "holds it, such as the admission, as start=NAME; or give start=first to count from a subject's first "
        f"row{or_zero}. There are: {list_headings(layouts)}."
    )


def _lie_on_a_calendar(variables: Mapping[str, Variable]) -> bool:
    """Return whether the subjects' series are staggered, going by the variable that is observed most."""
    if not variables:
        return False
    fullest = max(variables.values(), key=lambda variable: np.isfinite(variable.times).sum())
    timed = fullest.where(np.isfinite(fullest.times))
    return are_staggered(timed.subjects, timed.times)
