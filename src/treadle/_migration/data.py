"""Migration of what a checkpoint holds of the data: the loaders' states, and the description of the order."""

from collections.abc import Callable

OrderDescriber = Callable[[bool], str]
"""Describes the resuming loader's order of samples. Given True, it covers even a very long first epoch whole."""


def unrecorded_states() -> list[dict[str, object]]:
    """Return the states of a map-style or a validation loader, of which format 1 held nothing.

    An empty list would say that the data had never changed, and undo what a script does to it between two `fit`s.
    """
    return [{"unrecorded": True}]


def migrate_stream_states(own_states: list[object]) -> list[dict[str, object]]:
    """Return a `StreamState` for each rank. Format 1 held only the stream's own `state_dict` there, or None."""
    return [
        {
            "position": None,
            "own_state": own_state,
            "first_checksum": None,
            "beginning_varies": False,
            "trial_reads": [],
            "is_shared": False,
            "steps_by_epoch": [],
            "batch_size": None,
            "seeds_each_batch": True,  # or a stream that shuffles with the global generators would give other samples
        }
        for own_state in own_states
    ]


def migrate_order(stored: str, describe_order: OrderDescriber) -> str:
    """Return today's description of a stored order if it is the loader's order, and else the stored one.

    Format 1 described even a very long epoch whole, where today's description covers its first batches.
    """
    current = describe_order(False)
    is_now_shorter = stored.startswith("first epoch") and current.startswith("first batches")
    return current if is_now_shorter and describe_order(True) == stored else stored
