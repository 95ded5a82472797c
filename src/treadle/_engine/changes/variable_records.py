"""Records of the user's variables: as the script set them, as they are now, and as a checkpoint holds a change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from treadle._engine.changes.scopes import Scope, ScopeSearch, is_plain_object
from treadle._engine.changes.values import KeyPath, description_of, fingerprint_of

VariableKey = tuple[str, Any]
"""A scope's path, and a variable's name in it."""

Change = TypedDict(
    "Change",
    {
        # A variable that holds data:
        "value": object,
        "in place": bool,  # the run changed the script's object, and did not assign another
        "on device": bool,  # its tensors were not on the CPU
        "untouched": list[KeyPath],  # the items of a dict that the run left alone, which keep the script's values
        # A variable that holds an object:
        "member": str,  # the name of an `Enum`'s member
        "count": str,  # the `repr` of an `itertools.count`
        "is another": bool,  # a plain object was replaced by another of its class
        # Any variable:
        "set at start": bool,  # a callback's `on_start` set it
        "as scripted": bool,  # it has changed on rank 0, but not on this rank
    },
    total=False,
)
"""How a checkpoint stores one changed variable. One with neither data nor an object was deleted."""

Changes = dict[VariableKey, Change]


class Opaque(NamedTuple):
    """The fingerprint of a value that no checkpoint can hold, such as a function."""

    description: str


@dataclass(frozen=True)
class Original:
    """A variable as the script set it."""

    value: object
    """The script's own object, which the run may have changed in place since."""
    fingerprint: object
    backup: object
    """A copy of the value, or `ABSENT` if it was too large."""


class VariableSnapshot(NamedTuple):
    """All variables at one moment. The values are the live ones."""

    scopes: dict[str, Scope]
    values: dict[VariableKey, object]
    fingerprints: dict[VariableKey, object]


def take_snapshot(search: ScopeSearch) -> VariableSnapshot:
    """Return all the variables that a search has found, with their fingerprints."""
    values = {(path, name): value for path, scope in search.scopes.items() for name, value in scope.values.items()}
    fingerprints = {
        key: fingerprint_of(value) if search.is_data(value) else Opaque(description_of(value))
        for key, value in values.items()
    }
    return VariableSnapshot(search.scopes, values, fingerprints)


def changed_keys(originals: Mapping[VariableKey, Original], snapshot: VariableSnapshot) -> list[VariableKey]:
    """Return the variables whose fingerprint is not the script's, including new and deleted ones."""
    original_fingerprints = {key: original.fingerprint for key, original in originals.items()}
    return differing_keys(original_fingerprints, snapshot.fingerprints)


def replaced_objects(originals: Mapping[VariableKey, Original], snapshot: VariableSnapshot) -> list[VariableKey]:
    """Return the variables that hold another plain object than the script's, such as another set of options."""
    replaced = []
    for key, original in originals.items():
        value = snapshot.values.get(key, original.value)
        if isinstance(original.fingerprint, Opaque) and value is not original.value and is_plain_object(value):
            replaced.append(key)
    return replaced


def differing_keys(before: Mapping[VariableKey, object], after: Mapping[VariableKey, object]) -> list[VariableKey]:
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]
