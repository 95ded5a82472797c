"""Placing a branch in a stream: whether the stream is its parent's, and the states from which the branch reads on."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from treadle._data.streams.saved_state import SavedStates, StreamState
from treadle._data.streams.source import StreamSource
from treadle._data.workers.fork import last_value_from_fork
from treadle._distributed.world import World

_SECONDS_FOR_FIRST_BATCH = 120


class BranchPlacer:
    """Compares a stream with the `states` in a parent's checkpoint, which may be those of a map-style loader.

    Args:
        loader: The user's loader.
        source: It wraps that loader.
        world: Every rank must make the same calls.
        read_first_checksum: Reads the stream's first batch, and returns its checksum.
    """

    def __init__(
        self, loader: Iterable[object], source: StreamSource, world: World, read_first_checksum: Callable[[], int]
    ) -> None:
        self._loader = loader
        self._source = source
        self._world = world
        self._read_first_checksum = read_first_checksum

    def begins_as_saved(self, states: list[StreamState]) -> bool:
        """A fork reads the batch, since reading here would move a random generator that the stream holds.

        The fork reads with the saved batch size, so the same stream is known whatever its batch size is now.
        """
        saved = SavedStates.of_stream(states, self._world)
        expected = saved.expected_first_checksum() if saved else None
        if expected is None:
            checksum = None
        elif self._source.is_single_use:
            checksum = self._read_first_checksum()
        else:
            read = partial(self._first_checksum_with_batch_size, states[0]["batch_size"])
            checksum = last_value_from_fork(read, default=expected, seconds=_SECONDS_FOR_FIRST_BATCH)
        return not self._world.maximum(checksum != expected)[0]

    def batch_sizes(self, states: list[StreamState]) -> tuple[int | None, int | None]:
        """Return the loader's batch size in the states and now, or None for each if they cannot be compared."""
        saved = SavedStates.of_stream(states, self._world)
        if saved is None or saved.for_this_process() is None:
            return None, None
        return self._world.gather((states[0]["batch_size"], self._source.batch_size))[0]

    def states_for_other_batch_size(self, states: list[StreamState]) -> list[StreamState]:
        """The saved positions are those of other batches. Without them, the stream is read up to the batch again."""
        unplaced = []
        for rank in range(self._world.size):
            state = states[rank % len(states)]
            state = state | {"position": None, "first_checksum": None, "batch_size": self._source.batch_size}
            state |= {"trial_reads": [], "steps_by_epoch": [], "replays_epochs": True}
            state.pop("expected_steps", None)
            if "changes" in state:
                state["changes"] = {"now": state["changes"]["now"], "log": []}
            unplaced.append(state)
        return unplaced

    def _first_checksum_with_batch_size(self, batch_size: int | None) -> Iterator[int]:
        """This changes the user's loader, so it is only for a fork."""
        if batch_size and self._source.batch_size:
            for batcher in (self._loader, getattr(self._loader, "batch_sampler", None)):
                if hasattr(batcher, "batch_size"):
                    vars(batcher)["batch_size"] = batch_size  # a `DataLoader` refuses `setattr`
        yield self._read_first_checksum()
