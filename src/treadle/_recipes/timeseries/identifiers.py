"""Variables that tell who a subject is. A model would learn them by heart, and its file would hold them."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from treadle._formats.headings import names_individual
from treadle._recipes.core.splitting.copies import connected
from treadle._recipes.timeseries.durations import heading_words
from treadle._recipes.timeseries.records import Records, Variable
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle.errors import SettingError

MOST_LEVELS = 32

_PEOPLE = "patient|pt|subject|participant|person|customer|client|user|member|owner|employee|student|contact|doctor"
_PERSONAL = re.compile(
    rf"(({_PEOPLE}|first|last|middle|full|given|family|maiden|nick|sur|fore)s?)?(name|initials)|nom|prenom|nombre|vorname"
    rf"|nachname|({_PEOPLE}|home|postal|street|ip|mac)?(address(line)?|street|e?mail(address)?|(tele)?phone(number|no)?)"
    rf"|({_PEOPLE})?(mrn|ssn|nhi|dob|dateofbirth|birthdate|birthday|postcode|postalcode|zipcode|zip|iban|uuid|guid)"
    rf"|({_PEOPLE}|(medical)?record|chart|case|nhs|hospital|insurance|account|passport|socialsecurity)(number|no|nr)"
    r"|doctor|physician|surgeon|nurse|nextofkin"
)
_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks", "text"}
_KEYS = {"id", "uid", "key", "no", "nr", "num", "number", "code"}
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[./-]\d\d?[./-]\d{4}.*")
_FEWEST_SUBJECTS = 20
_EXACT_IN_FLOAT32 = 2**24


def has_personal_heading(name: str) -> bool:
    return bool(_PERSONAL.fullmatch("".join(heading_words(name))))


def people_of(records: Records, places: np.ndarray, copies: Sequence[int]) -> np.ndarray:
    """A number for each subject, which copies and the stays of one person share. `copies` are of those at `places`."""
    links = [(place, places[first]) for place, first in zip(places, copies, strict=True)]
    if names_individual(records.group or ""):
        firsts: dict[str, int] = {}
        links += [(place, firsts.setdefault(group, place)) for place, group in enumerate(records.groups()) if group]
    return np.array(connected(len(records.subjects), links))


def remove_identifiers(records: Records, people: np.ndarray, settings: TimeseriesSettings) -> bool:
    """Move them from the variables to `records.identifiers`. Gives whether there were any."""
    named = set(map(records.variable_key, [*settings.named_inputs(), *settings.categorical]))
    keys = [key for key, variable in records.variables.items() if _identifies(variable, people, key in named)]
    records.identifiers += [records.variables.pop(key).name for key in keys]
    return bool(keys)


def shared_levels(variable: Variable, people: np.ndarray) -> list[int]:
    """The commonest of the levels that several people have. `people` has a number for each subject's person."""
    holders = _holders(variable, people)
    count = len(np.unique(people[variable.subjects]))
    fewest = 2 if count < _FEWEST_SUBJECTS else 3 if count < 100 else 5
    counts = Counter(variable.values.astype(int).tolist())
    shared = [level for level in counts if holders[level] >= fewest]
    return sorted(shared, key=lambda level: (-counts[level], variable.levels and variable.levels[level]))[:MOST_LEVELS]


def _identifies(variable: Variable, people: np.ndarray, is_named: bool) -> bool:
    """The user may vouch for numbers, and for levels that many share, but not for names."""
    if not len(variable.values):
        return False
    if variable.levels is None:
        return not is_named and _is_record_number(variable)
    if not is_named:
        return _is_identifying_text(variable, people)
    if not shared_levels(variable, people) or (has_personal_heading(variable.name) and len(variable.levels) > 2):
        raise SettingError(
            f"{variable.name} tells who a subject is, so it cannot be an input: the model would hold its texts. "
            "Take it out of inputs and categorical."
        )
    return False


def _is_identifying_text(variable: Variable, people: np.ndarray) -> bool:
    """Whether it is mostly texts that few people share, or dates, or sentences under a heading such as `notes`."""
    holders = _holders(variable, people)
    texts = [text for text, count in zip(variable.levels or (), holders, strict=True) if count]
    is_remarks = bool(_REMARKS & {*heading_words(variable.name)}) and any(text.count(" ") > 1 for text in texts)
    is_rare = holders[shared_levels(variable, people)].sum() <= holders.sum() / 2
    is_scattered = len(texts) > MOST_LEVELS and holders.max() < holders.sum() / 20 and variable.is_static(len(people))
    return bool(is_rare or is_scattered or is_remarks or all(map(_DATE.fullmatch, texts)))


def _is_record_number(variable: Variable) -> bool:
    """Whether it is whole numbers that number the subjects or their rows, and measure nothing."""
    values = variable.values
    if not len(values) or values.min() < 0 or (values % 1).any():
        return False
    subjects, first = np.unique(variable.subjects, return_index=True)
    is_static = bool((values == values[first][np.searchsorted(subjects, variable.subjects)]).all())
    distinct = len(np.unique(values))
    low, high = float(values.min()), float(values.max())
    is_named = bool(_KEYS & {*heading_words(variable.name)[-1:]})
    if low >= _EXACT_IN_FLOAT32 and (is_named or (is_static and high < 1.01 * low)):  # neighbours have become equal
        return True
    if distinct < max(_FEWEST_SUBJECTS, 0.9 * (len(subjects) if is_static else len(values))):
        return False
    is_serial = (low >= 1000 and high - low < 1.5 * distinct) or (low >= 100_000 and high < 1.02 * low)
    is_long = low >= 1_000_000 and len(f"{low:.0f}") == len(f"{high:.0f}")
    return is_named or (is_static and (is_serial or is_long))


def _holders(variable: Variable, people: np.ndarray) -> np.ndarray:
    """For each level, how many people have it."""
    width = max(len(variable.levels or ()), 1)
    pairs = np.unique(people[variable.subjects].astype(np.int64) * width + variable.values.astype(np.int64))
    return np.bincount(pairs % width, minlength=len(variable.levels or ()))
