"""Which column headings name an individual, such as `patient_id`, or another group of rows, such as `video`."""

from treadle._formats.tables import column_key

_INDIVIDUAL_WORDS = """patient subject participant person individual identity animal mouse rat donor volunteer signer
user customer case"""
_OTHER_GROUP_WORDS = """study lesion slide wsi specimen plant video clip sequence recording session scan series tile
scene plot site location"""
_ID_SUFFIXES = ("", "id", "uid", "no", "nr", "num", "number", "code", "name")


def _headings(words: str) -> tuple[str, ...]:
    return tuple(word + suffix for word in words.split() for suffix in _ID_SUFFIXES)


INDIVIDUAL_HEADINGS = (*_headings(_INDIVIDUAL_WORDS), "mrn")
"""The headings of people and animals, as `column_key` spells them, the likeliest first."""

GROUP_HEADINGS = (*_headings("group"), *INDIVIDUAL_HEADINGS, *_headings(_OTHER_GROUP_WORDS))
"""The headings of columns whose rows belong together. A patient comes before a lesion, which is part of one."""


def names_individual(heading: str) -> bool:
    """Return whether a column holds people or animals: `patient`, `Subject No.`, `animal_id`, `MouseName`."""
    return column_key(heading) in INDIVIDUAL_HEADINGS


def names_group(heading: str) -> bool:
    """Return whether a column's rows must stay in one split: individuals, and also `site`, `video_id`, `session`."""
    return column_key(heading) in GROUP_HEADINGS
