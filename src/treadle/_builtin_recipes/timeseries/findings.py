"""Messages about the data: how it was read, which variables are not used, and how it differs from the run's."""

from collections.abc import Iterator

import numpy as np

from treadle.errors import DataError
from treadle.recipes.outputs import brief_list, score_table

from .durations import UNIT_NAMES
from .facts import Encodings, TimeseriesFacts
from .records import Records
from .settings import TimeseriesSettings

_ALMOST_CERTAIN = 0.99


def describe_reading(records: Records) -> Iterator[str]:
    """Yield sentences on how the tables were understood."""
    times = [variable.times for variable in records.variables.values() if np.isfinite(variable.times).any()]
    if times:
        unit = f" {UNIT_NAMES[records.times['unit']]}" if records.times["unit"] else ""
        first = min(map(np.nanmin, times))
        last = max(map(np.nanmax, times))
        yield f"The times that are used run from {first:g} to {last:g}{unit}."
    units = [
        f"{variable.name} in {records.units[key]}"
        for key, variable in records.variables.items()
        if key in records.units
    ]
    if units:
        yield f"Values are read as {brief_list(units)}."
    if any(records.groups()):
        yield f"Subjects with the same {records.group} stay in one split."
    if records.unused_columns:
        yield f"Not used, unless inputs names them: {brief_list(records.unused_columns)}."


def describe_unused_variables(records: Records, encodings: Encodings) -> Iterator[str]:
    """Yield findings on the variables and levels of the training data that the model does not get."""
    if records.identifiers:
        yield f"Not used, since they are identifiers, dates or free text: {brief_list(records.identifiers)}."
    if unseen := [variable.name for key, variable in records.variables.items() if key not in encodings]:
        when = "" if records.cutoff is None else " by the cutoff"
        yield f"Not used, since too few training subjects have them{when}: {brief_list(unseen)}."
    for key, encoding in encodings.items():
        num_levels = len(records.variables[key].levels or ())
        if num_levels > 2 * len(encoding.get("levels", ())):
            yield f"{encoding['name']} has {num_levels:,} different texts, of which only the commonest are told apart."


def compare_with_training_data(
    records: Records, facts: TimeseriesFacts, settings: TimeseriesSettings, source: str
) -> list[str]:
    """Return findings on the run's variables that this data lacks. Raise a `DataError` if it lacks most."""
    encodings = facts["variables"]
    if not records.variables.keys() & encodings.keys():
        names = [encoding["name"] for encoding in encodings.values()]
        raise DataError(f"{source} has none of the run's variables: {brief_list(names)}.")

    num_present = 0
    lacking = []
    findings = []
    for key, encoding in encodings.items():
        name = encoding["name"]
        variable = records.variables.get(key)
        # A few subjects may well have no row of a rare test. A wide table has its column all the same.
        coverage = facts["coverage"][key]
        is_expected = 1 - (1 - coverage) ** len(records.subjects) > _ALMOST_CERTAIN
        if variable is None or not len(variable.values):
            if is_expected or (variable is None and not records.is_long):
                lacking.append(name)
        elif variable.levels and not set(variable.levels) & set(encoding["levels"]) and is_expected:
            lacking.append(name)
            findings.append(f"{name} has none of the values that it had in training: {brief_list(encoding['levels'])}.")
        else:
            num_present += 1
    if len(lacking) > num_present and not settings.sparse:
        raise DataError(
            f"{source} lacks {len(lacking)} of the run's {len(encodings)} variables: {brief_list(lacking)}. Are they "
            "named as in training, and is a table left out? To go on without them, give sparse=true."
        )
    if lacking:
        findings.append(
            f"{len(lacking)} of the run's variables are not in this data, and count as missing: {brief_list(lacking)}."
        )
    return findings


def variables_table(records: Records, encodings: Encodings) -> str:
    """Return a table of each variable's counts and range, for `treadle check`."""
    rows: dict[str, dict[str, float]] = {}
    statistics = ["lowest", "median", "highest"]
    for key, encoding in encodings.items():
        variable = records.variables[key]
        name = variable.name
        if encoding["is_static"]:
            name += " (static)"
        if variable.levels:
            name += f" ({len(encoding['levels'])} levels)"
        rows[name] = {"observations": len(variable.values), "subjects": len(np.unique(variable.subjects))}
        if not variable.levels:
            rows[name] |= zip(statistics, np.percentile(variable.values, (0, 50, 100)).tolist(), strict=True)
    return score_table(rows, ["observations", "subjects", *statistics], "variable")
