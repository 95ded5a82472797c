"""The facts that all image recipes store. A recipe's own facts extend `BandFacts`, and `ImageRecipe` adds the rest."""

from typing import TypedDict

from treadle._vision.band_facts import BandFacts


class ManifestFacts(TypedDict, total=False):
    """How a run knows its images again. `Manifest` reads them."""

    data: str
    """The fingerprint of all listed samples: their names and labels."""
    place: str
    """A digest of the data's absolute path."""
    witnesses: dict[str, int | None]
    """By name, a checksum of the files of a few training samples. It is `None` for a file that cannot be read."""
    held_out: dict[str, str]
    """By name, the split of each sample that was held out from train."""
    manifest: str
    """Each sample's split and digests, as an encoded array. A run with too many samples has none."""
    appearances: str
    """The thumbnails of some or all of those samples, as a compressed array."""


class ImageFacts(BandFacts, ManifestFacts, total=False):
    """All the facts that `ImageRecipe` itself reads or writes. A recipe must give its own facts other keys."""

    stamps: str | None
    """A digest of all files' sizes and times, or `None` if they are not known."""
    skipped: list[str]
    """The names of the samples that could not be used when the run began."""
    clusters: dict[str, str]
    """By name, the cluster of each held-out sample that is not independent of all others."""
    sets: dict[str, tuple[int, str]]
    """The length and the fingerprint of the data sets `train` and `val`. It is empty if they are not known."""
