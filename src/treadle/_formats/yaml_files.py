"""YAML that cannot grow beyond its text."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

_DEEPEST = 16


def load_yaml(text: str) -> Any:
    """Aliases of lists that hold aliases would make a small file one without end. Its errors are of many kinds."""
    depth, collections = 0, set()
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if isinstance(event, CollectionStartEvent):
            collections.add(event.anchor)
        if depth > _DEEPEST or (isinstance(event, AliasEvent) and event.anchor in collections):
            problem = f"the limits are {_DEEPEST} levels, and aliases of single values only"
            raise MarkedYAMLError(None, None, problem, event.start_mark)
    return YAML(typ="safe", pure=True).load(text)
