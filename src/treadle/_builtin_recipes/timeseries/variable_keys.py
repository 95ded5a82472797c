"""Which spellings name one variable, as `Heart Rate` and `heart_rate` do, and which two, as `PM1.0` and `PM10` do."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from treadle.errors import DataError
from treadle.recipes.tables import Spelling, column_key


class VariableKeys:
    """Gives a name, from a table or a setting, the key under which its variable is stored.

    That is the `plain_key`, with a suffix only where several variables share it.

    Args:
        names: The name of each known variable, by its key. Without any, every key is the plain one.
        distinct: Names that are no other spelling of a known name.
    """

    def __init__(self, names: Mapping[str, str], distinct: Collection[str] = ()) -> None:
        self._names = names
        self._distinct = distinct
        self._aliases: dict[str, str] = {}

    def add_aliases(self, names: Mapping[str, str]) -> None:
        """Let each code stand for the variable of that name, so that a setting may give either."""
        self._aliases.update(names)

    def __call__(self, name: str) -> str:
        name = self._aliases.get(name, name)
        for key in (_exact_key(name), _numbered_key(name)):
            if key in self._names:
                return key
        key = plain_key(name)
        known = self._names.get(key, name)
        if _numbers_in(known) != _numbers_in(name):
            return _numbered_key(name)
        return _exact_key(name) if name != known and name in self._distinct else key


def assign_keys(
    headers: Sequence[Sequence[str]], long_names: Iterable[str], stored: Mapping[str, str], spelling: Spelling
) -> VariableKeys:
    """Return the keys for some data. Raise a `DataError` for two spellings that may be one variable or two.

    Args:
        headers: Each table's headings.
        long_names: The names in the long tables' columns of variables.
        stored: The name of each of the run's variables, by its key.
        spelling: The setting, which decides for names that differ only in letter case or spacing.
    """
    all_names = {*long_names, *(name for header in headers for name in header)}
    spellings: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(all_names):
        spellings[plain_key(name)][_numbered_key(name)].append(name)

    names: dict[str, str] = {}
    distinct = set()
    for key, by_numbers in spellings.items():
        assigned: dict[str, str] = {}
        for numbered_key, variants in by_numbers.items():
            if _are_distinct(variants, headers, spelling):
                distinct.update(variants)
                assigned |= {_exact_key(name): name for name in variants}
            else:
                assigned[numbered_key if len(by_numbers) > 1 else key] = variants[0]
        if key not in stored:
            names |= assigned
    return VariableKeys(names | dict(stored), distinct)


def plain_key(name: str) -> str:
    """Return the same for `Heart Rate` and `heart_rate`, but not for `Na` and `Na+`, or for `CD4` and `CD4%`."""
    return re.sub(r"[\s_.-]+(?=.)", "", name).casefold() if column_key(name) else name


def cautious_key(name: str) -> str:
    """Return a key that two names share only if they are surely one variable."""
    if _is_symbol(name):
        return name
    return " ".join([column_key(name), *_numbers_in(name), *re.findall(r"[+%]|-$", name)])


def _are_distinct(variants: Sequence[str], headers: Sequence[Sequence[str]], spelling: Spelling) -> bool:
    """Return whether names that differ only in letter case or spacing are several variables."""
    if len(variants) == 1 or spelling == "merge":
        return False
    if any(sum(name in header for name in variants) > 1 for header in headers):
        return True
    symbols = {re.sub(r"[\W_]", "", name): name for name in variants if _is_symbol(name)}
    if len(symbols) > 1 and spelling == "auto":
        first, second, *_ = symbols.values()
        raise DataError(
            f"The variables {first!r} and {second!r} may be one or two. Spell them one way, or pass "
            "spelling=merge to make them one, or spelling=exact to keep them apart."
        )
    return len(symbols) > 1


def _is_symbol(name: str) -> bool:
    """Return whether letter case may tell the name from another, as for `CO` and `Co`, or `t` and `T`."""
    letters = "".join(filter(str.isalpha, name))
    return len(letters) == 1 or (len(letters) == 2 and letters[0].isupper())


def _numbers_in(name: str) -> list[str]:
    return re.findall(r"\d+", name)


def _numbered_key(name: str) -> str:
    return f"{plain_key(name)} ({'.'.join(_numbers_in(name))})"


def _exact_key(name: str) -> str:
    return f"{plain_key(name)} [{name}]"
