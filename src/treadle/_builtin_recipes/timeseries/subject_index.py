"""Numbering the subjects of all tables, so that the spellings of one id get one number."""

import re
from collections import Counter

import numpy as np

from treadle.errors import DataError
from treadle.recipes.files import natural_order, normalized_name
from treadle.recipes.tables import (
    Spelling,
    column_key,
    is_missing,
    is_unknown_identity,
    label_key,
    table_stem,
    unify_spellings,
)

from .cells import Cells

_TOTALS = {"total", "totals", "grandtotal", "sum", "mean", "average"}


class SubjectIndex:
    """Numbers subjects in the order in which the tables first name them."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._numbers: dict[str, int] = {}
        self._texts: list[str] = []

    def __len__(self) -> int:
        return len(self._numbers)

    def add_table(self, cells: Cells, heading: str | None) -> np.ndarray:
        """Return the number of each row's subject, which is in the column `heading` or else is the file's name."""
        table = cells.table
        if heading:
            codes, names = cells.categories(heading)
        else:
            codes = table.file_indices()
            names = [normalized_name(table_stem(path)) for path in table.paths]

        names_nobody = is_missing if self._spelling == "exact" else is_unknown_identity
        for code, name in enumerate(names):
            if names_nobody(name):
                raise DataError(f"{table.location(int((codes == code).argmax()))}: the row names no subject.")
        if heading and len(codes) and column_key(names[codes[-1]]) in _TOTALS and codes[-1] not in codes[:-1]:
            raise DataError(f"{table.location(len(codes) - 1)}: this row sums up the others. Remove it.")

        if self._spelling == "exact":  # pandas writes a column of whole numbers as floats once it has a gap
            names = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", name) for name in names]
        keys = list(map(self._key, names))
        if not heading and (repeated := [key for key, count in Counter(keys).items() if count > 1]):
            path = table.paths[keys.index(repeated[0])]
            raise DataError(f"{path} is one of several files for the subject {table_stem(path)}.")
        self._texts += names
        numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in keys]
        return np.array(numbers, np.int32)[codes]

    def sorted_numbers(self) -> dict[str, int]:
        """Return each subject's number by its one name, in the natural order of the names."""
        names = unify_spellings(self._texts, spelling=self._spelling, what="subjects")
        numbers = {names[text]: self._numbers[self._key(text)] for text in self._texts}
        return {name: numbers[name] for name in sorted(numbers, key=lambda name: (natural_order(name), name))}

    def _key(self, text: str) -> str:
        return text if self._spelling == "exact" else label_key(text)
