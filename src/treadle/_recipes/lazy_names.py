"""Importing a public module's names on first use, so that a recipe's settings can be read without torch."""

from collections.abc import Callable, Collection, Mapping
from importlib import import_module


def lazy_getattr(public_module: str, names_by_module: Mapping[str, Collection[str]]) -> Callable[[str], object]:
    """Return the `__getattr__` of a public module. `names_by_module` has the names that each private one defines."""

    def import_name(name: str) -> object:
        for module, names in names_by_module.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module {public_module!r} has no attribute {name!r}")

    return import_name
