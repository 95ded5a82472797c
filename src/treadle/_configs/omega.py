"""OmegaConf's `DictConfig` and `ListConfig`, which are no `dict` and no `list`.

The library is never imported here. A script that holds one of its containers has loaded it already.
"""

import dataclasses
import sys
from collections.abc import Collection, Iterator, MutableMapping
from typing import Any

from treadle.errors import SettingError

_LIST_ITEMS = "items"
"""The name of the one variable that a `ListConfig` counts as."""
_MAX_DEPTH = 12  # interpolations may lead in a circle


def is_omegaconf(value: object) -> bool:
    """Return whether it is a `DictConfig` or a `ListConfig`."""
    library = sys.modules.get("omegaconf")
    return library is not None and isinstance(value, library.Container)


def resolved(value: Any) -> Any:
    """Return an OmegaConf container as dicts and lists with interpolations resolved, and anything else as it is."""
    return _to_container(value) if is_omegaconf(value) else value


def instantiated(value: Any) -> Any:
    """Return what `hydra.utils.instantiate` has built as a plain dict or list of the objects.

    Hydra turns an object that is a dataclass, as a callback may be, into a `DictConfig`. It gets its class back.
    """
    if not is_omegaconf(value):
        return value
    built = _to_container(value, structured_config_mode=_library().SCMode.INSTANTIATE)
    return vars(built) if dataclasses.is_dataclass(built) else built


def values_named(config: Any, names: Collection[str], depth: int = 0) -> Iterator[tuple[Any, object]]:
    """Yield the key and the resolved value of each entry that has one of these names, at any depth.

    No other interpolation is resolved, since a resolver may be slow or may draw random numbers.
    """
    if depth > _MAX_DEPTH:
        return
    stored = _library().OmegaConf.to_container(config)
    for key, stored_value in stored.items() if isinstance(stored, dict) else enumerate(stored or ()):
        if key not in names and not isinstance(stored_value, (dict, list)):
            continue
        try:
            value = config[key]
        except _library().errors.OmegaConfBaseException:  # it has no value, so the script cannot read it either
            continue
        if is_omegaconf(value):
            yield from values_named(value, names, depth + 1)
        else:
            yield key, value


def stored_entries(config: Any) -> dict[Any, Any]:
    """Return the entries as they are stored, with an interpolation as its text. Inner containers are the live ones."""
    stored = _library().OmegaConf.to_container(config)
    if not isinstance(stored, dict):
        return {_LIST_ITEMS: stored}
    return {
        key: config[key] if isinstance(value, (dict, list)) else value
        for key, value in stored.items()
        if isinstance(key, (str, int, float))  # a checkpoint cannot name an entry whose key is an enum
    }


def set_stored_entry(config: Any, key: Any, value: object, *, delete: bool) -> None:
    """Set or delete one of the `stored_entries`, also where the config is read-only or takes no new keys."""
    with _library().open_dict(config), _library().read_write(config):
        if isinstance(config, MutableMapping) and delete:
            del config[key]
        elif isinstance(config, MutableMapping):
            config[key] = value
        elif isinstance(value, list):
            config.clear()
            config.extend(value)


def _to_container(config: object, **options: object) -> Any:
    try:
        return _library().OmegaConf.to_container(config, resolve=True, **options)
    except _library().errors.OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise SettingError(f"The config's entry {error.full_key} cannot be resolved: {cause}") from error


def _library() -> Any:
    return sys.modules["omegaconf"]
