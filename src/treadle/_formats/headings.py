"""The usual headings of columns of images, splits, individuals such as `patient_id`, and groups such as `video`."""

from collections.abc import Mapping
from types import MappingProxyType

from treadle._formats.tables import column_key

_INDIVIDUAL_WORDS = """patient subject participant person individual identity animal mouse rat donor volunteer signer
user customer case"""
_OTHER_GROUP_WORDS = """study lesion slide wsi specimen plant video clip sequence recording session scan series tile
scene plot site location"""
_SPECIES_WORDS = "cow dog cat pig horse sheep goat monkey bird fish whale"
_NUMBER_SUFFIXES = ("id", "uid", "identifier", "no", "nr", "num", "number")


def _headings(words: str, suffixes: tuple[str, ...] = ("", *_NUMBER_SUFFIXES, "code", "name")) -> tuple[str, ...]:
    return tuple(word + suffix for word in words.split() for suffix in suffixes)


# `bird` alone, or `bird_name`, may hold a label.
INDIVIDUAL_HEADINGS = (*_headings(_INDIVIDUAL_WORDS), "mrn", *_headings(_SPECIES_WORDS, _NUMBER_SUFFIXES))
"""The headings of people and animals, as `column_key` spells them, the likeliest first."""

GROUP_HEADINGS = (*_headings("group"), *INDIVIDUAL_HEADINGS, *_headings(_OTHER_GROUP_WORDS))
"""The headings of columns whose rows belong together. A patient comes before a lesion, which is part of one."""

SPLIT_HEADINGS = ("split", "set", "subset", "partition")

IMAGE_HEADINGS = (
    *("path", "filepath", "imagepath", "file", "filename", "imagename", "image", "img", "photo", "imagefile"),
    *("imagefilename", "imgpath", "imgname", "imgfile", "fname", "imageid", "imgid", "photoid", "fileid", "name", "id"),
)

HEADINGS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {"image": IMAGE_HEADINGS, "split": SPLIT_HEADINGS, "individual": INDIVIDUAL_HEADINGS, "group": GROUP_HEADINGS}
)
"""The usual headings of four kinds of columns, as `column_key` spells them, the likeliest first."""


def names_individual(heading: str) -> bool:
    """Return whether a column holds people or animals: `patient`, `Subject No.`, `animal_id`, `MouseName`."""
    return column_key(heading) in INDIVIDUAL_HEADINGS


def names_group(heading: str) -> bool:
    """Return whether a column's rows must stay in one split: individuals, and also `site`, `video_id`, `session`."""
    return column_key(heading) in GROUP_HEADINGS
