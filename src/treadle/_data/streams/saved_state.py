"""A checkpoint's states of a stream, and which of them a process resumes from if the number of processes changes."""

from typing import NotRequired, TypedDict

from treadle._data.streams.changes import SavedStreamChanges
from treadle._data.streams.seek import SavedPosition
from treadle._distributed.world import World
from treadle.errors import SettingError


class StreamState(TypedDict):
    """What a checkpoint holds of one process's stream. `StreamProgress` explains most fields."""

    position: SavedPosition | None
    """Without one, a resume can only count batches."""
    own_state: NotRequired[object]
    """The stream's own `state_dict`, if there is no position to hold it."""
    replays_epochs: NotRequired[bool]
    """Whether a resume without a position reads the earlier epochs too, as the stream may carry something on."""
    first_checksum: int | None
    beginning_varies: bool
    trial_reads: list[int]
    is_shared: bool
    expected_steps: NotRequired[int | None]
    steps_by_epoch: list[int]
    batch_size: int | None
    seeds_each_batch: bool
    changes: NotRequired[SavedStreamChanges]


class SavedStates:
    """A result of `StreamFeed.state_dict`: one state for each process that wrote the checkpoint, and at least one."""

    def __init__(self, by_rank: list[StreamState], world: World) -> None:
        self.by_rank = by_rank
        self._world = world
        self.have_same_world_size = len(by_rank) == world.size
        self.have_positions = by_rank[0]["position"] is not None
        self.have_first_checksums = any(state["first_checksum"] is not None for state in by_rank)
        self.is_shared = by_rank[0]["is_shared"]
        """Whether all the processes had read the same batches."""

    @classmethod
    def of_stream(cls, states: list[StreamState], world: World) -> "SavedStates | None":
        """Return None if the checkpoint has no states, or those of a map-style loader."""
        return cls(states, world) if states and "position" in states[0] else None

    def of_same_rank(self) -> StreamState | None:
        """Return the state that this rank saved, if the number of processes is unchanged."""
        return self.by_rank[self._world.rank] if self.have_same_world_size else None

    def for_this_process(self) -> StreamState | None:
        """Return the state that remembers the batches that this process should read, if any does."""
        if not self.have_same_world_size and self.is_shared:
            return self.by_rank[0]
        return self.of_same_rank()

    def expected_first_checksum(self) -> int | None:
        """Return that of this process's first batch, unless it varies or depends on what the run has changed."""
        state = self.for_this_process()
        if state is None or state["beginning_varies"] or ("changes" in state and any(state["changes"].values())):
            return None
        return state["first_checksum"]

    def check_other_world_size(self, batch_number: int, batch_size: int | None, *, accept_changes: bool) -> None:
        """Raise if a resume on another number of processes would change the run. Every rank must call this.

        Between two epochs no sample is at stake, and only the total of the processes' batch sizes must stay.
        """
        sizes_now = self._world.gather(batch_size)
        sizes_before = [state["batch_size"] for state in self.by_rank]
        is_same_total = sum(filter(None, sizes_now)) == sum(filter(None, sizes_before))
        is_harmless = not batch_number and all(sizes_now + sizes_before) and is_same_total
        if not is_harmless and not accept_changes:
            raise SettingError(
                f"This run's stream was read by {len(self.by_rank)} process(es), and gives other batches on "
                f"{self._world.size}. Resume it on {len(self.by_rank)}, or read the current epoch from its start "
                "with the new batches: fit(..., accept_changes=True)."
            )
