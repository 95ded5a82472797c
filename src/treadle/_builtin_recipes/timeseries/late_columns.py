"""The columns of a database's tables that may be known only after the label, and so are no inputs by default.

A row of stays is completed when the stay is over: its length, its last ward, its diagnoses. So is a row of patients
that has a date of death. No list of headings could name all such columns, so the few that are known early are listed.
"""

import re

from treadle.recipes.tables import column_key

from .durations import heading_words
from .file_groups import FileGroup
from .keys import finest_first, has_row_for_each, is_part_of, names_stay

_KNOWN_AT_ADMISSION = re.compile(
    r"(patient|anchor|admission)?age(years|yrs|atadmission)?|sex|gender|ethnicity|race|birthyear|yearofbirth"
    r"|(admission)?height(cm)?|admission(weight|type|location|source)|firstcareunit"
)
_OUTCOME_WORD = re.compile(
    r"dod|los|outtime|dead|died|alive|deceased|last|futime|status|length"
    r"|(death|disch|expir|surviv|mortal|outcome|follow|censor|readmi)\w*"
)


def late_columns(group: FileGroup) -> list[str]:
    """Return the table's columns that are variables only if `inputs` names them."""
    keys = finest_first([name for name in group.header if not (group.joined_through and name == group.subject)])
    stay = next(filter(names_stay, keys), None)
    has_outcomes = any(_OUTCOME_WORD.fullmatch(word) for name in group.header for word in _words_of(name))
    has_outcomes |= group.has_outcomes
    lists_stays = stay is not None and len(keys) > 1
    if group.time:  # a table of stays may have the day of the admission
        is_late = stay is not None and lists_stays and has_outcomes and has_row_for_each(group, stay)
    else:
        is_late = lists_stays or (has_outcomes and bool(stay or group.joined_through))
    if not is_late:
        return [name for name in group.header if name == group.joined_through or _is_stay_id(name)]
    subject = group.subject or ""
    if stay and (not names_stay(subject) or is_part_of(stay, subject)):
        return list(group.header)  # a subject may have several stays
    return [name for name in group.header if not _KNOWN_AT_ADMISSION.fullmatch(column_key(name))]


def _words_of(heading: str) -> list[str]:
    """Return a heading's words, but none of a name: `last_name` tells no outcome."""
    words = heading_words(heading)
    return [] if {"name", "marital", "smoking"}.intersection(words) else words


def _is_stay_id(heading: str) -> bool:
    """Return whether it is an id such as `hadm_id`. A `visit_no` may count the visits, and be a variable."""
    return names_stay(heading) and column_key(heading).endswith(("id", "key"))
