"""What a user should know of their tables before trusting a score."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from treadle._logging.terminal import score_table
from treadle._recipes.core.job import few
from treadle._recipes.timeseries.durations import NAMES
from treadle._recipes.timeseries.records import Records
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle.errors import DataError

_SURE = 0.99


def about_reading(records: Records) -> Iterator[str]:
    """How the tables were understood."""
    timed = [variable.times for variable in records.variables.values() if np.isfinite(variable.times).any()]
    if timed:
        unit = f" {NAMES[records.times['unit']]}" if records.times["unit"] else ""
        first, last = min(map(np.nanmin, timed)), max(map(np.nanmax, timed))
        yield f"The times that are used run from {first:g} to {last:g}{unit}."
    if units := [
        f"{each.name} in {records.units[key]}" for key, each in records.variables.items() if key in records.units
    ]:
        yield f"Values are read as {few(units)}."
    if any(records.groups()):
        yield f"Subjects with the same {records.group} stay in one split."
    if records.passed_over:
        yield f"Not used, unless inputs names them: {few(records.passed_over)}."


def about_training_data(records: Records, variables: Mapping[str, Any]) -> Iterator[str]:
    if records.identifiers:
        yield f"Not used, since they are identifiers, dates or free text: {few(records.identifiers)}."
    if unseen := [variable.name for key, variable in records.variables.items() if key not in variables]:
        when = "" if records.cutoff is None else " by the cutoff"
        yield f"Not used, since too few training subjects have them{when}: {few(unseen)}."
    for key, entry in variables.items():
        if (count := len(records.variables[key].levels or ())) > 2 * len(entry.get("levels", ())):
            yield f"{entry['name']} has {count:,} different texts, of which only the commonest are told apart."


def about_other_data(
    records: Records, facts: Mapping[str, Any], settings: TimeseriesSettings, source: str
) -> list[str]:
    """How data differs from what the run was trained on. Data that lacks most of its variables is refused."""
    present, lacking, findings = list[str](), list[str](), list[str]()
    for key, entry in facts["variables"].items():
        variable = records.variables.get(key)
        # A few subjects may well have no row of a rare test. A wide table has its column all the same.
        is_expected = 1 - (1 - facts.get("coverage", {}).get(key, 0.5)) ** len(records.subjects) > _SURE
        if variable is None or not len(variable.values):
            lacking += [entry["name"]] if is_expected or (variable is None and not records.is_long) else []
        elif variable.levels and not {*variable.levels} & {*entry["levels"]} and is_expected:
            lacking.append(entry["name"])
            findings.append(f"{entry['name']} has none of the values that it had in training: {few(entry['levels'])}.")
        else:
            present.append(entry["name"])
    if not records.variables.keys() & facts["variables"].keys():
        names = [entry["name"] for entry in facts["variables"].values()]
        raise DataError(f"{source} has none of the run's variables: {few(names)}.")
    if len(lacking) > len(present) and not settings.sparse:
        raise DataError(
            f"{source} lacks {len(lacking)} of the run's {len(facts['variables'])} variables: {few(lacking)}. Are they "
            "named as in training, and is a table left out? To go on without them, give sparse=true."
        )
    if lacking:
        findings.append(
            f"{len(lacking)} of the run's variables are not in this data, and count as missing: {few(lacking)}."
        )
    return findings


def variables_table(records: Records, variables: Mapping[str, Any]) -> str:
    rows: dict[str, dict[str, float]] = {}
    ends = ["lowest", "median", "highest"]
    for key, entry in variables.items():
        own = records.variables[key]
        name = own.name + " (static)" * entry["is_static"] + (f" ({len(entry['levels'])} levels)" if own.levels else "")
        rows[name] = {"observations": len(own.values), "subjects": len(np.unique(own.subjects))}
        if not own.levels:
            rows[name] |= zip(ends, np.percentile(own.values, (0, 50, 100)).tolist(), strict=True)
    return score_table(rows, ["observations", "subjects", *ends], "variable")
