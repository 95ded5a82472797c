"""The one rule for resuming with other settings, which the Trainer and the command both apply.

A change to a fixed setting makes another run, and is always refused. A change to any other setting that shapes the
result is refused unless the user asks for it. What the run monitors is fixed, and the EMA's decay is not.

This needs no torch, so that the command can refuse at once.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from treadle.errors import SettingError


class Difference(NamedTuple):
    """A setting whose value is not the stored one. The values are text, as a message shows them."""

    name: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.name}: {self.old} -> {self.new}"


class RefusalWording(Protocol):
    """The parts of a refusal that differ between a script and the command line."""

    def describe(self, differences: Sequence[Difference]) -> str:
        """Return what follows `RUN was started with`, up to and including the full stop."""

    def how_to_start_anew(self, folder: Path) -> str:
        """Return the remedy for a change to a fixed setting."""

    def how_to_accept(self, folder: Path, differences: Sequence[Difference]) -> str:
        """Return the remedy for a change that the user may ask for."""


def refuse_changes(
    folder: Path,
    *,
    fixed: Sequence[Difference],
    changeable: Sequence[Difference],
    accept: bool,
    wording: RefusalWording,
) -> None:
    """Raise `SettingError` if a `fixed` setting differs, or if a `changeable` one does and `accept` is false."""
    if fixed:
        differences = fixed
        remedy = f"or {wording.how_to_start_anew(folder)}"
    elif changeable and not accept:
        differences = changeable
        remedy = wording.how_to_accept(folder, changeable)
    else:
        return
    raise SettingError(f"{folder} was started with {wording.describe(differences)} Set it back, {remedy}")
