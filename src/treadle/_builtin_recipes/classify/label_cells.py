"""Cells that list several labels, as in `cat;dog`, and telling them from names such as `hot dog`."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean

from treadle.recipes.tables import column_key, label_key

_PATTERNS = {"semicolon": ";", "line": "\n", "bar": r"\|", "comma": ",", "space": r"\s+", "plus": r"\+", "slash": "/"}
_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*)\)", re.DOTALL)
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_DECIMAL = re.compile(r"[0-9]+,[0-9]+")


def are_lists(cells: Sequence[str]) -> bool:
    """Return whether the cells are lists as Python, JSON or SQL writes them."""
    filled = [cell for cell in cells if cell]
    return bool(filled) and all(_LIST.fullmatch(cell) for cell in filled)


def list_items(cell: str) -> list[str]:
    """Return the items of `['a', 'b']`, `{a,b}` or `[3 7]`."""
    inner = cell[1:-1]
    if quoted := _QUOTED.findall(inner):
        return _trimmed([single or double for single, double in quoted])
    are_numbers = re.fullmatch(r"[0-9.\s]*", inner)
    return _trimmed(inner.split() if are_numbers else re.split("[,;]", inner))


def split_cell(cell: str, separator: str | None) -> list[str]:
    """Return the labels in a cell. `separator` is a value of the setting `label_separator`."""
    return _trimmed(re.split(_PATTERNS[separator], cell) if separator in _PATTERNS else [cell])


def find_separator(cells: Sequence[str], heading: str, known: Collection[str], *, is_multilabel: bool) -> str | None:
    """Return the separator whose parts behave as labels: they stand alone too, or recur in other combinations.

    Args:
        cells: The column of labels.
        heading: Its heading.
        known: A stored run's classes, which are never split.
        is_multilabel: Whether the user has said that there are several labels, so that punctuation needs no evidence.
    """
    known_keys = set(map(label_key, known))
    distinct = sorted({cell for cell in cells if cell and label_key(cell) not in known_keys})
    for separator in ("semicolon", "bar", "comma", "line", "space"):
        parts = {cell: frozenset(map(label_key, split_cell(cell, separator))) for cell in distinct}
        combinations = {labels for labels in parts.values() if len(labels) > 1}
        if not combinations:
            continue
        if is_multilabel and separator not in ("line", "space"):
            return separator
        if separator == "comma" and all(_DECIMAL.fullmatch(cell) for cell in distinct if "," in cell) and not known:
            continue
        alone = known_keys.union(*(labels for labels in parts.values() if len(labels) == 1))
        if _behave_as_labels(combinations, alone, separator, column_key(heading)):
            return separator
    return None


def doubtful_cell(cells: Sequence[str], known: Collection[str]) -> str | None:
    """Return a cell that was kept whole although its punctuation may part labels, if there is one."""
    return next((cell for cell in cells if re.search(r"[;|,]|\w\s*[+/]\s*\w", cell) and cell not in known), None)


def _behave_as_labels(combinations: Collection[frozenset[str]], alone: set[str], separator: str, heading: str) -> bool:
    counts = Counter(label for labels in combinations for label in labels)
    share_alone = len(alone & counts.keys()) / len(counts)
    recurring = alone.union(label for label, count in counts.items() if count > 1)
    share_recurring = fmean(len(labels & recurring) / len(labels) for labels in combinations)
    # Names such as "Audi A4 Sedan" have about as many words as there are names. Sets of labels have far fewer.
    are_varied = len(combinations) > 1.5 * len(counts) and len({len(labels) for labels in combinations}) > 1
    if separator in ("line", "space"):
        return share_alone > 2 / 3 or are_varied or (heading == "tags" and share_recurring > 0.5)
    if separator == "comma":
        return are_varied or (share_recurring >= 0.5 and (share_alone > 0 or heading in ("labels", "tags")))
    return share_recurring > 0


def _trimmed(parts: Sequence[str]) -> list[str]:
    return [part.strip() for part in parts if part.strip()]
