"""The splits train, val and test: their names, and which of them to hold out or to score."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from treadle._recipes.core.settings import Settings
from treadle.errors import SettingError

if TYPE_CHECKING:  # `--help` must not wait for it
    import numpy as np

SPLIT_NAMES = ("train", "val", "test")
SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
}
"""The split that each word in a user's data stands for."""

Samples = TypeVar("Samples", bound="Sequence[object] | np.ndarray")

_MAX_WITNESSES = 16


class HoldoutSettings(Protocol):
    """Settings with a `val_share`. They may also have a `test_share`."""

    @property
    def val_share(self) -> float: ...


def shares_to_hold_out(present: Collection[str | None], settings: HoldoutSettings) -> dict[str, float]:
    """Return the splits that are to be held out, in that order, with their shares."""
    shares = {"test": getattr(settings, "test_share", 0.0), "val": settings.val_share}
    return {split: share for split, share in shares.items() if share and split not in present}


def uses_all_folds(settings: Settings) -> bool:
    """Return whether these are the settings of a whole cross-validation, and not of one of its folds.

    To its models together, even their own data is other data: none of the folds' splits holds for them all.

    Args:
        settings: The recipe's settings.
    """
    return settings.folds is not None and settings.fold is None


def probe_samples_among(train: Samples) -> Samples:
    """Return a few of the training samples, by whose content a run knows its own data."""
    return cast(Samples, train[:: len(train) // _MAX_WITNESSES + 1])


def has_most_probes(stored: Mapping[str, Hashable], present: Mapping[str, Hashable]) -> bool:
    """Return whether most of a run's stored samples are present. Both give contents by name.

    Samples may have come and gone, and another set may have the same names.
    """
    return len(stored.items() & present.items()) > len(stored) / 2


def split_to_score(asked: str | None, splits: Collection[str | None], data: str) -> str | None:
    """Return the split that was asked for, or the last of the data's. `None` stands for all of data that has none.

    Args:
        asked: The `--split` of `treadle evaluate`, or `None`. One that the data lacks raises a `SettingError`.
        splits: Those that the data has.
        data: The data's path, to name in an error.
    """
    present = [split for split in reversed(SPLIT_NAMES) if split in splits]
    if not present:
        if asked not in (None, "test"):
            raise SettingError(
                f"{data} is not the run's data and has no {asked} split. Leave --split out to score it all."
            )
        return None
    if asked not in (None, *present):
        raise SettingError(f"{data} has no {asked} split. It has {', '.join(present)}.")
    return asked or present[0]
