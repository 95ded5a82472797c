"""Naming the codes in a long table's column of variables by a dictionary, such as MIMIC's `d_items`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import pyarrow.compute as pc

from treadle.errors import DataError, SettingError, did_you_mean
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import is_missing, label_key, tidy

from .file_groups import FileGroup
from .settings import TimeseriesSettings
from .table import Table
from .variable_keys import plain_key

CODE_HEADINGS = ["itemid", "itemcode", "code", "testcode", "testid", "labcode", "loinc", "loinccode", "conceptid"]
CODE_HEADINGS += ["variableid", "parameterid"]
_NAME_HEADINGS = ["label", "name", "itemname", "itemlabel", "testname", "labname", "conceptname", "variablename"]
_NAME_HEADINGS += ["parametername", "shortname", "longcommonname", "display", "title", "description"]
_CODE = re.compile(r"[^\W\d]{0,4}[ _-]?\d[\d.,\s'-]*")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")

LongColumn = tuple[Table, str]
"""A long table, and the heading of its variables."""


def has_names_for(group: FileGroup, heading: str) -> bool:
    """Return whether a table has the columns of a dictionary for the codes under this heading."""
    return not group.time and _dictionary_columns(group, [heading]) is not None


def find_dictionaries(unused: Sequence[FileGroup], columns: Sequence[LongColumn]) -> list[FileGroup]:
    """Return the tables that name codes. One that explains names such as `HR` is no such table."""
    headings = [
        heading for table, heading in columns if _are_mostly_codes(pc.unique(table.column(heading)).to_pylist())
    ]
    return [group for group in unused if any(has_names_for(group, heading) for heading in headings)]


def name_items(
    columns: Sequence[LongColumn],
    dictionaries: Sequence[FileGroup],
    stored: Mapping[str, str] | None,
    settings: TimeseriesSettings,
    note_finding: Callable[[str], None],
) -> dict[str, str]:
    """Replace the codes in the columns by their names, and return the name of each code, in one spelling.

    Args:
        columns: The long tables' columns of variables.
        dictionaries: The tables that name codes.
        stored: The result for the run's training data, or `None` for a new run. With it no dictionary is needed.
        settings: The recipe's settings.
        note_finding: Is told of codes without a name, and of those that share one.
    """
    texts = [text for table, heading in columns for text in pc.unique(table.column(heading)).to_pylist()]
    used = {_code_key(text): text for text in texts if not is_missing(text)}
    entries = _read_entries(dictionaries, [heading for _, heading in columns], {*used, *(stored or ())})
    names = _distinct_names(entries, settings.merge_codes)
    if stored is None:
        _review(used, entries, names, settings, note_finding)
    else:
        names = _with_stored_names(entries, names, stored, note_finding)
    for table, heading in columns:
        table.replace_texts(heading, {text: names[_code_key(text)] for text in texts if _code_key(text) in names})
    return names


def _dictionary_columns(group: FileGroup, headings: Sequence[str]) -> tuple[str, str] | None:
    """Return the headings of the codes and of the names."""
    code = group.find(*headings, "code", "id")
    name = next((found for heading in _NAME_HEADINGS if (found := group.find(heading)) and found != code), None)
    if code and not name and len(group.header) == 2:
        name = next(heading for heading in group.header if heading != code)
    return (code, name) if code and name else None


def _code_key(text: str) -> str:
    """Return the same for `220045`, `220045.0` and a spreadsheet's `220,045`."""
    return label_key(re.sub(r"\D", "", text) if _GROUPED_NUMBER.fullmatch(text) else text)


def _are_mostly_codes(texts: Sequence[str]) -> bool:
    return sum(bool(_CODE.fullmatch(text)) for text in texts) > len(texts) / 2


def _read_entries(dictionaries: Sequence[FileGroup], headings: Sequence[str], codes: Collection[str]) -> dict[str, str]:
    """Return the dictionaries' name for each of the codes that they name. Raise if they give one two."""
    entries: dict[str, str] = {}
    locations: dict[str, str] = {}
    for group in dictionaries:
        columns = _dictionary_columns(group, [*headings, *CODE_HEADINGS])
        if columns is None:
            raise DataError(
                f"{group.path} is no dictionary. It needs a column {next(iter(headings), 'code')} and a column name. "
                f"It has: {brief_list(group.header)}."
            )
        table = group.table
        for row, (text, name) in enumerate(zip(*(table.column(name).to_pylist() for name in columns), strict=True)):
            code = _code_key(text)
            if code not in codes or is_missing(name):
                continue
            earlier = entries.setdefault(code, tidy(name))
            if plain_key(earlier) != plain_key(tidy(name)):
                raise DataError(
                    f"{table.location(row)}: the code {text} is {name!r}, but {earlier!r} in {locations[code]}. Give "
                    "each variable a code of its own, or name the one table to use, as dictionary=FILE."
                )
            locations[code] = table.location(row)
    return entries


def _distinct_names(entries: Mapping[str, str], merged: Sequence[str]) -> dict[str, str]:
    """Add its code to each name that several codes have. `Glucose` may be that in blood and that in urine."""
    counts = Counter(map(plain_key, entries.values()))
    merged_keys = set(map(plain_key, merged))
    names = {}
    for code, name in entries.items():
        is_shared = counts[plain_key(name)] > 1 and plain_key(name) not in merged_keys
        names[code] = f"{name} ({code})" if is_shared else name
    return names


def _review(
    used: Mapping[str, str],
    entries: Mapping[str, str],
    names: Mapping[str, str],
    settings: TimeseriesSettings,
    note_finding: Callable[[str], None],
) -> None:
    """Check `merge_codes`, and note the codes that share a name or have none."""
    codes_by_name = defaultdict(list)
    for code, name in entries.items():
        codes_by_name[plain_key(name)].append(code)
    for name in settings.merge_codes:
        if plain_key(name) not in codes_by_name:
            suggestion = did_you_mean(name, entries.values())
            raise SettingError(f"merge_codes names {name!r}, which no dictionary gives to a code.{suggestion}")
    if shared := sorted({name for code, name in entries.items() if names[code] != name}):
        note_finding(
            f"Several codes are called {brief_list(shared)}. Each is a variable, with its code after its name. If they "
            f"measure one thing, give merge_codes={shared[0]!r}."
        )
    if unnamed := sorted(text for code, text in used.items() if code not in names and _CODE.fullmatch(text)):
        note_finding(
            f"{len(unnamed):,} code(s) have no name in the dictionary, and go by the code: {brief_list(unnamed)}."
        )


def _with_stored_names(
    entries: Mapping[str, str], names: Mapping[str, str], stored: Mapping[str, str], note_finding: Callable[[str], None]
) -> dict[str, str]:
    """Return the run's names, and the dictionary's for new codes. One that contradicts the run's replaces them."""
    kept = {}
    for code, stored_name in stored.items():
        base = stored_name.removesuffix(f" ({code})")
        if plain_key(entries.get(code, base)) == plain_key(base):
            kept[code] = stored_name
    changed = [code for code in stored if code not in kept]
    if changed:
        note_finding(
            f"The dictionary gives {len(changed):,} code(s) another name than in training, and is followed: "
            f"{changed[0]} is {entries[changed[0]]}, not {stored[changed[0]]}."
        )
        kept = {code: name for code, name in kept.items() if code in entries}
    return {**names, **kept}
