"""From the tables' columns to records."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from treadle._recipes.samples import Say
from treadle._recipes.splits import SPLITS
from treadle._recipes.timeseries import layout
from treadle._recipes.timeseries.cells import Cells, looks_numeric
from treadle._recipes.timeseries.records import Records, Variable, key_of, plain
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._tables import column_key
from treadle._vision.files import composed, natural_order
from treadle.errors import DataError, SettingError, nearest

_COUNTERS = {"rownames", "index", "unnamed0", "row", "rowid"}
_TOTALS = {"total", "totals", "grandtotal", "sum", "mean", "average"}


def read_records(sources: Sequence[Path], settings: TimeseriesSettings, say: Say, facts: Mapping[str, Any]) -> Records:
    """`facts` are empty until a run has learned them."""
    parts = layout.read_parts(sources, settings, say, facts.get("by_file"))
    label = settings.label or facts.get("label") or _usual_label(parts)
    is_physionet = any(part.table.header == ["Time", "Parameter", "Value"] and not part.subject for part in parts)
    missing = ("-1",) if settings.missing is None and is_physionet else settings.missing or ()
    reader = _Reader(settings, label, {key: "levels" in own for key, own in facts.get("variables", {}).items()}, say)
    for part in parts:
        table, has_company = part.table, sum(bool(other.time) for other in parts) > 1
        if has_company and part.subject and part.time and not part.variable and table.find(label):
            pairs = pc.binary_join_element_wise(table.column(part.subject), table.column(part.time), " ")
            if len(pc.unique(pairs)) == len(pc.unique(table.column(part.subject))):
                part = part._replace(time=None, clock=None)  # labels may have a time of their own, as of discharge
        if not facts:
            say(str(part))
        reader.add(part, Cells(table, missing, settings.decimal, settings.date_order))
    if not facts:
        reader.check_names()
    return reader.records(by_file=any(not part.subject for part in parts))


def _usual_label(parts: Sequence[layout.Part]) -> list[str]:
    found = [part.table.find(layout.LABEL) for part in sorted(parts, key=lambda part: bool(part.time))]
    for part in (part for part in parts if not part.time):
        others = [name for name in part.table.header if name not in (part.subject, part.table.find(layout.SPLIT))]
        found += others if len(others) == 1 else []
    if label := next(filter(None, found), None):
        return [label]
    columns = list(dict.fromkeys(name for part in parts for name in part.table.header))
    raise SettingError(f"Say which column is to be predicted, as label=NAME. There are: {', '.join(columns[:40])}.")


class _Reader:
    def __init__(self, settings: TimeseriesSettings, label: Sequence[str], kinds: Mapping[str, bool], say: Say) -> None:
        self._settings, self._label, self._say = settings, label, say
        self._kinds = dict(kinds) | dict.fromkeys(map(key_of, settings.categorical), True)
        self._noted = [*label, *filter(None, [settings.group, settings.event_time])]
        self._asked = set(kinds) or (None if settings.inputs is None else set(map(key_of, settings.inputs)))
        self._subjects: dict[str, int] = {}
        self._variables: dict[str, Variable] = {}
        self._notes: dict[str, dict[int, tuple[str, str]]] = {}  # each with the place where it was found
        self._seen: dict[str, str] = {}
        self._passed_over: list[str] = []
        self._starts: list[tuple[np.ndarray, np.ndarray]] = []
        self._is_dates: bool | None = None

    def add(self, part: layout.Part, cells: Cells) -> None:
        table, subjects = part.table, self._subjects_of(part, cells)
        rows = np.arange(len(table), dtype=np.int32)
        noted = {column_key(name): found for name in self._noted if (found := table.find([name]))}
        if (split := table.find(layout.SPLIT)) and split not in noted.values() and not self._is_excluded(split):
            noted["split"] = split
        for key, name in noted.items():
            self._note(key, name, cells, rows, subjects)
        if "split" not in noted and any(part.splits):
            for subject, file in np.unique(np.column_stack([subjects, table.files()]), axis=0).tolist():
                self._set("split", subject, part.splits[file], str(table.paths[file]))
        times = self._times(part.time, part.clock, cells) if part.time else np.full(len(table), np.nan)
        self._starts.append((subjects, times) if self._is_dates else (subjects[:0], times[:0]))
        # Beside a label, a column is likely known only afterwards. Beside a value, it is a unit or a remark.
        is_doubtful = part.variable or (not part.time and table.find(self._label))
        special = {part.subject, part.time, part.clock, part.variable, part.value, *noted.values()}
        for name in (name for name in table.header if name not in special and column_key(name) not in _COUNTERS):
            self._seen[key_of(name)] = name
            if is_doubtful and self._settings.inputs is None:
                self._passed_over.append(name)
            elif self._is_wanted(name):
                if not part.time:
                    _require_static(name, cells, subjects)
                values, is_text = cells.numbers(name, np.float32)
                self._keep(Variable(name, subjects, times, values), name, cells, rows, is_text)
        if part.variable and part.value:
            self._add_long(part.variable, part.value, cells, subjects, times)

    def check_names(self) -> None:
        for setting in ("inputs", "exclude", "categorical"):
            for name in (name for name in getattr(self._settings, setting) or () if key_of(name) not in self._seen):
                raise SettingError(f"{setting} names {name!r}, which is no variable.{nearest(name, self._seen)}")

    def records(self, *, by_file: bool) -> Records:
        """Subjects and variables are put in order, so that the order of rows and columns changes nothing."""
        names = sorted(self._subjects, key=natural_order)
        numbers = [self._subjects[name] for name in names]
        places, first = np.argsort(numbers).astype(np.int32), np.full(len(names), np.inf)
        variables = {key: own._replace(subjects=places[own.subjects]) for key, own in sorted(self._variables.items())}
        if self._is_dates:  # days since the subject's first row, to the nearest tenth of a millisecond
            for subjects, times in self._starts:
                np.fmin.at(first, places[subjects], times)
            variables = {
                k: own._replace(times=(own.times - first[own.subjects]).round(9)) for k, own in variables.items()
            }
        notes = {key: [own[n][0] if n in own else None for n in numbers] for key, own in self._notes.items()}
        return Records(names, variables, notes, self._label, self._passed_over, by_file)

    def _is_wanted(self, name: str) -> bool:
        is_asked = column_key(name) not in layout.IDENTIFIERS if self._asked is None else key_of(name) in self._asked
        return is_asked and not self._is_excluded(name)

    def _is_excluded(self, name: str) -> bool:
        self._seen.setdefault(key_of(name), name)
        return key_of(name) in map(key_of, self._settings.exclude)

    def _subjects_of(self, part: layout.Part, cells: Cells) -> np.ndarray:
        table = part.table
        places, names = (
            cells.categories(part.subject) if part.subject else (table.files(), [composed(p.stem) for p in table.paths])
        )
        for blank in (place for place, name in enumerate(names) if name in ("", "NA", "NaN", "nan", "NULL", "#N/A")):
            raise DataError(f"{table.place(int((places == blank).argmax()))}: the row names no subject.")
        if part.subject and len(places) and column_key(names[places[-1]]) in _TOTALS and places[-1] not in places[:-1]:
            raise DataError(f"{table.place(len(places) - 1)}: this row sums up the others. Remove it.")
        if not part.subject and len(set(names)) < len(names):
            twice = next(path for path in table.paths if names.count(composed(path.stem)) > 1)
            raise DataError(f"{twice} is one of several files for the subject {twice.stem}.")
        names = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", name) for name in names]
        return np.array([self._subjects.setdefault(name, len(self._subjects)) for name in names], np.int32)[places]

    def _times(self, column: str, clock: str | None, cells: Cells) -> np.ndarray:
        """Infinite in a row that has none."""
        times, is_dates = cells.times(column)
        if clock:
            hours, is_dated = cells.times(clock)
            if not is_dates or is_dated or not any(":" in text for text in cells.categories(clock)[1][:9]):
                raise DataError(f"{cells.table} has both {column} and {clock}. Say which holds the times, with time=.")
            times = times + np.nan_to_num(hours) / 24
        if self._is_dates not in (None, is_dates):
            raise DataError(
                f"{cells.table} has {'dates' if is_dates else 'numbers'} as times, unlike the other tables."
            )
        self._is_dates, untimed = is_dates, np.flatnonzero(np.isnan(times))
        if untimed.size:
            self._say(f"{untimed.size:,} row(s) have no time, and are left out: {cells.table.place(untimed[0])}.")
            times = np.nan_to_num(times, nan=np.inf)
        return times

    def _add_long(self, variable: str, value: str, cells: Cells, subjects: np.ndarray, times: np.ndarray) -> None:
        (places, names), (values, is_text) = cells.categories(variable), cells.numbers(value, np.float32)
        spelt = {key_of(name): name for name in reversed(names)}
        numbers = {key: number for number, key in enumerate(spelt)}
        places = np.array([numbers[key_of(name)] for name in names], np.int32)[places]
        ends = np.bincount(places, minlength=len(spelt)).cumsum()
        self._seen |= spelt
        for name, rows in zip(spelt.values(), np.split(np.argsort(places, kind="stable"), ends), strict=False):
            if column_key(name) in map(column_key, self._noted):
                self._note(column_key(name), value, cells, rows, subjects[rows])
            elif name and self._is_wanted(name):
                self._keep(Variable(name, subjects[rows], times[rows], values[rows]), value, cells, rows, is_text[rows])

    def _keep(self, own: Variable, column: str, cells: Cells, rows: np.ndarray, is_text: np.ndarray) -> None:
        """`own` has a value for each of these rows of the column, which is NaN unless it is a number."""
        key, is_given = key_of(own.name), np.isfinite(own.values)
        earlier = self._variables.get(key)
        texts = cells.categories(column, rows[is_text])[1] if is_text.any() else []
        words = [text for text in texts if text.casefold() != "none"]
        figures = sum(map(looks_numeric, words))
        is_words = len(words) - figures > len(np.unique(own.values[is_given][:999])) + figures  # by kinds, not rows
        if self._kinds.get(key, earlier.levels is not None if earlier else is_words):
            places, texts = cells.categories(column, rows)
            levels = list(dict.fromkeys([*((earlier and earlier.levels) or ()), *map(plain, texts)]))
            numbers = {level: number for number, level in enumerate(levels)}
            own = own._replace(values=np.array([numbers[plain(t)] for t in texts], np.float32)[places], levels=levels)
            is_given |= is_text | (np.array([text == "-" and "+" in texts for text in texts], bool)[places])
        elif words:
            places, texts = cells.categories(column, rows[is_text])
            row = rows[is_text][(places == texts.index(words[0])).argmax()]
            advice = f"give missing={words[0][:20]!r}; if it is a code, categorical={own.name!r}"
            raise cells.refusal(int(row), column, f"is no number. If it marks a missing one, {advice}")
        own = own.where(is_given & ~np.isinf(own.times))
        if earlier:
            subjects, times, values = map(np.concatenate, zip(earlier[1:4], own[1:4], strict=True))
            own = Variable(earlier.name, subjects, times, values, own.levels)
        self._variables[key] = own

    def _note(self, key: str, column: str, cells: Cells, rows: np.ndarray, subjects: np.ndarray) -> None:
        """One value for each subject, which any of its rows may hold."""
        (places, texts), (values, is_text) = (
            cells.categories(column, rows),
            cells.numbers(column, marked=bool(self._settings.missing)),
        )
        for first in np.sort(np.unique(subjects.astype(np.int64) * len(texts) + places, return_index=True)[1]).tolist():
            row = int(rows[first])
            if is_text[row] or np.isfinite(values[row]):
                text = plain(texts[places[first]]) if is_text[row] else f"{values[row]:.15g}"
                if key == "split" and text not in SPLITS:
                    raise cells.refusal(row, column, "is not train, val or test")
                self._set(key, int(subjects[first]), SPLITS[text] if key == "split" else text, cells.table.place(row))

    def _set(self, key: str, subject: int, text: str | None, place: str) -> None:
        if text is not None:
            earlier, earlier_place = self._notes.setdefault(key, {}).setdefault(subject, (text, place))
            if earlier != text:
                raise DataError(f"{place}: this subject's {key} is {text!r}, but {earlier!r} in {earlier_place}.")


def _require_static(name: str, cells: Cells, subjects: np.ndarray) -> None:
    """Rows whose times were not recognised would slip past a cut-off."""
    places, texts = cells.categories(name)
    is_given = np.array([bool(text) for text in texts], bool)[places]
    own = np.unique(np.column_stack([subjects, places])[is_given], axis=0)[:, 0]
    if (repeated := own[1:][own[1:] == own[:-1]]).size:
        raise DataError(
            f"{cells.table.place(int((subjects == repeated[0]).argmax()))}: this subject has several values of {name}, "
            "but the table has no column that is known to hold times. Name it, with time=."
        )
