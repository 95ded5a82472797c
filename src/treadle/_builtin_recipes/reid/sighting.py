"""The sample of `reid`: an image with its identity, its camera, and its role as query or gallery."""

import re
from dataclasses import dataclass

from treadle.recipes.splits import SPLIT_OF_WORD
from treadle.recipes.tables import (
    label_key,
)
from treadle.vision import Sample

# An image's role in scoring, as bits.
QUERY = 1
GALLERY = 2
BOTH = QUERY | GALLERY

PARTS = {name: (split, BOTH) for name, split in SPLIT_OF_WORD.items()}
PARTS |= {"query": ("test", QUERY), "probe": ("test", QUERY), "gallery": ("test", GALLERY)}
"""The split and the role that a folder, list or cell stands for."""


@dataclass(frozen=True)
class Sighting(Sample):
    """An image of one individual. Its `group` is its identity."""

    camera: str | None = None
    role: int = BOTH

    def fingerprint_fields(self) -> tuple[object, ...]:
        return self.name, self.group, self.camera, self.role


def part_named(name: str) -> tuple[str, int] | None:
    """Return the split and the role in a name such as `query`, `bounding_box_train` or `list_val`."""
    return PARTS.get(re.sub(r"^(bounding box|image|list) ", "", label_key(name)))
