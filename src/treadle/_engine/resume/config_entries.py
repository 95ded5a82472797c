"""The values that a loss can read from the scopes around it, with the entries of configs that are no scopes."""

import dataclasses
import dis
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from treadle._configs import omega
from treadle._engine.changes.scopes import ScopeSearch

_MAX_DEPTH = 12


def readable_values(search: ScopeSearch, names: set[str]) -> Iterator[tuple[Any, object]]:
    """Yield the name and the value of each variable, and of each entry of a config that has one of these `names`.

    A config is an OmegaConf container, a dict of plain data or a library's dataclass. Other objects are scopes.
    """
    owner_ids = {id(scope.owner) for scope in search.scopes.values()}
    constant_keys = sorted(names - _keys_written_by(search.functions))

    def entries_in(value: object, depth: int) -> Iterator[tuple[str, object]]:
        if omega.is_omegaconf(value):
            yield from omega.values_named(value, constant_keys)
        elif id(value) not in owner_ids and depth < _MAX_DEPTH:
            entries = _entries_of(value)
            for key in constant_keys:
                if key in entries:
                    yield key, entries[key]
                    yield from entries_in(entries[key], depth + 1)

    for scope in search.scopes.values():
        if scope.holds_flags or omega.is_omegaconf(scope.owner):  # such a scope's interpolations are not resolved
            continue
        for name, value in scope.values.items():
            yield name, value
            if not scope.holds_copies:  # the `state_dict` of a scheduler or a generator is no config
                yield from entries_in(value, 0)


def _entries_of(value: object) -> Mapping[Any, object]:
    if isinstance(value, dict):
        return value
    is_treadles_own = type(value).__module__.startswith("treadle.")
    if dataclasses.is_dataclass(type(value)) and not is_treadles_own:
        return getattr(value, "__dict__", {})
    return {}


def _keys_written_by(functions: Iterable[FunctionType]) -> set[str]:
    """Return the keys that the functions assign to, as in `totals["loss"] += loss`. Those hold a log or a state."""
    keys = set()
    for function in functions:
        instructions = list(dis.get_instructions(function))
        targets = [op.positions for op in instructions if op.opname == "STORE_SUBSCR"]
        for op in instructions:
            is_text = op.opname == "LOAD_CONST" and isinstance(op.argval, str)
            if is_text and any(_is_within(op.positions, target) for target in targets):
                keys.add(op.argval)
    return keys


def _is_within(inner: dis.Positions | None, outer: dis.Positions | None) -> bool:
    """Return whether one expression is a part of another in the source. Without positions it may be."""
    if inner is None or outer is None or None in (*inner, *outer):
        return True
    starts_within = (inner.lineno, inner.col_offset) >= (outer.lineno, outer.col_offset)
    return starts_within and (inner.end_lineno, inner.end_col_offset) <= (outer.end_lineno, outer.end_col_offset)
