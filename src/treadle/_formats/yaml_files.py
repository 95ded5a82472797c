"""Reading YAML, with limits that keep a small file from expanding without end."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

_DEEPEST = 16


def load_yaml(text: str) -> Any:
    """Return the content of a YAML text. It may raise errors of many types.

    Deep nesting is refused, and so are aliases of collections, which could make a small file one without end.

    Args:
        text: The text, as `read_text` gives it.
    """
    depth = 0
    collection_anchors = set()
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, CollectionStartEvent):
            depth += 1
            collection_anchors.add(event.anchor)
        elif isinstance(event, CollectionEndEvent):
            depth -= 1
        if depth > _DEEPEST or (isinstance(event, AliasEvent) and event.anchor in collection_anchors):
            problem = f"the limits are {_DEEPEST} levels, and aliases of single values only"
            raise MarkedYAMLError(None, None, problem, event.start_mark)
    return YAML(typ="safe", pure=True).load(text)
