"""Detecting identifiers: names, record numbers, dates and free text.

A model would learn them by heart, and its exported file would hold them.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from treadle.errors import SettingError

from .durations import heading_words
from .records import Records, Variable
from .settings import TimeseriesSettings
from .table import names_individual

MAX_LEVELS = 32

_PEOPLE = "patient|pt|subject|participant|person|customer|client|user|member|owner|employee|student|contact|doctor"
_PERSONAL = re.compile(
    rf"(({_PEOPLE}|first|last|middle|full|given|family|maiden|nick|sur|fore)s?)?(name|initials)|nom|prenom|nombre|vorname"
    rf"|nachname|({_PEOPLE}|home|postal|street|ip|mac)?(address(line)?|street|e?mail(address)?|(tele)?phone(number|no)?)"
    rf"|({_PEOPLE})?(mrn|ssn|nhi|dob|dateofbirth|birthdate|birthday|postcode|postalcode|zipcode|zip|iban|uuid|guid)"
    rf"|({_PEOPLE}|(medical)?record|chart|case|nhs|hospital|insurance|account|passport|socialsecurity)(number|no|nr)"
    r"|doctor|physician|surgeon|nurse|nextofkin"
)
_FREE_TEXT_WORDS = {"note", "notes", "comment", "comments", "remark", "remarks", "text"}
_ID_WORDS = {"id", "uid", "key", "no", "nr", "num", "number", "code"}
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?[./-]\d\d?[./-]\d{4}.*")
_MIN_SUBJECTS = 20
_EXACT_IN_FLOAT32 = 2**24


def has_personal_heading(name: str) -> bool:
    """Return whether a heading is that of personal data, such as `Surname`, `email` or `date_of_birth`."""
    return bool(_PERSONAL.fullmatch("".join(heading_words(name))))


def people_of(records: Records, indices: np.ndarray, copies: Sequence[int]) -> np.ndarray:
    """Return a number for each subject, which copies and the stays of one person share.

    `copies` is the result of `copy_sets` for the subjects at `indices`.
    """
    links = [(index, indices[first]) for index, first in zip(indices, copies, strict=True)]
    if names_individual(records.group or ""):
        first_of_group: dict[str, int] = {}
        for index, group in enumerate(records.groups()):
            if group:
                links.append((index, first_of_group.setdefault(group, index)))
    ends = np.array(links, np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links), bool), tuple(ends)), shape=(len(records.subjects),) * 2)
    return connected_components(graph, directed=False)[1]


def remove_identifiers(records: Records, people: np.ndarray, settings: TimeseriesSettings) -> bool:
    """Move the identifiers from the variables to `records.identifiers`. Return whether there were any."""
    named = set(map(records.variable_key, [*settings.named_inputs(), *settings.categorical]))
    keys = [key for key, variable in records.variables.items() if _is_identifier(variable, people, key in named)]
    records.identifiers += [records.variables.pop(key).name for key in keys]
    return bool(keys)


def shared_levels(variable: Variable, people: np.ndarray) -> list[int]:
    """Return the commonest of the levels that several people have. `people` is the result of `people_of`."""
    num_people = len(np.unique(people[variable.subjects]))
    if num_people < _MIN_SUBJECTS:
        min_people = 2
    elif num_people < 100:
        min_people = 3
    else:
        min_people = 5
    people_per_level = _people_per_level(variable, people)
    counts = Counter(variable.values.astype(int).tolist())
    shared = [level for level in counts if people_per_level[level] >= min_people]
    shared.sort(key=lambda level: (-counts[level], variable.levels and variable.levels[level]))
    return shared[:MAX_LEVELS]


def _is_identifier(variable: Variable, people: np.ndarray, is_named: bool) -> bool:
    """Return whether the variable tells who a subject is.

    By naming it in a setting, the user may vouch for numbers and for levels that many share. Names raise an error.
    """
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
    """Return whether it is mostly texts that few people share, or dates, or sentences under a heading like `notes`."""
    counts = _people_per_level(variable, people)
    texts = [text for text, count in zip(variable.levels or (), counts, strict=True) if count]
    has_free_text_heading = bool(_FREE_TEXT_WORDS.intersection(heading_words(variable.name)))
    is_free_text = has_free_text_heading and any(text.count(" ") > 1 for text in texts)
    is_rare = counts[shared_levels(variable, people)].sum() <= counts.sum() / 2
    is_scattered = len(texts) > MAX_LEVELS and counts.max() < counts.sum() / 20 and variable.is_static(len(people))
    return bool(is_rare or is_scattered or is_free_text or all(map(_DATE.fullmatch, texts)))


def _is_record_number(variable: Variable) -> bool:
    """Return whether it is whole numbers that number the subjects or their rows, and measure nothing."""
    values = variable.values
    if not len(values) or values.min() < 0 or (values % 1).any():
        return False
    subjects, first_rows = np.unique(variable.subjects, return_index=True)
    is_static = bool((values == values[first_rows][np.searchsorted(subjects, variable.subjects)]).all())
    num_distinct = len(np.unique(values))
    low = float(values.min())
    high = float(values.max())
    has_id_heading = bool(_ID_WORDS.intersection(heading_words(variable.name)[-1:]))
    if low >= _EXACT_IN_FLOAT32 and (has_id_heading or (is_static and high < 1.01 * low)):
        return True  # float32 has made neighbouring ids equal, so they cannot be counted
    num_items = len(subjects) if is_static else len(values)
    if num_distinct < max(_MIN_SUBJECTS, 0.9 * num_items):
        return False
    is_serial = (low >= 1000 and high - low < 1.5 * num_distinct) or (low >= 100_000 and high < 1.02 * low)
    has_fixed_length = low >= 1_000_000 and len(f"{low:.0f}") == len(f"{high:.0f}")
    return has_id_heading or (is_static and (is_serial or has_fixed_length))


def _people_per_level(variable: Variable, people: np.ndarray) -> np.ndarray:
    num_levels = len(variable.levels or ())
    stride = max(num_levels, 1)
    pairs = np.unique(people[variable.subjects].astype(np.int64) * stride + variable.values.astype(np.int64))
    return np.bincount(pairs % stride, minlength=num_levels)
