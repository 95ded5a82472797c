"""A checkpoint's states of a stream, and which of them a process resumes from if the number of processes changes."""

from typing import Any

from treadle._distributed.world import World
from treadle.errors import SettingError

FORMAT_KEY = "treadle stream"
"""The key that tells our state from a stream's bare `state_dict`, which is all that release 0.1.0 stored."""


class SavedStates:
    """A result of `StreamFeed.state_dict`: one state for each process that wrote the checkpoint, and at least one."""

    def __init__(self, by_rank: list[Any], world: World) -> None:
        self.by_rank = by_rank
        self._world = world
        self.have_checksums = _has_checksums(by_rank[0])
        """Whether they are in our format, against which the batches can be checked."""
        self.have_same_world_size = len(by_rank) == world.size

    @property
    def is_shared(self) -> bool:
        """Whether all the processes had read the same batches. Only states with checksums tell."""
        return self.by_rank[0]["is_shared"]

    def of_same_rank(self) -> dict[str, Any] | None:
        """Return the state that this rank saved, if it has checksums and the number of processes is unchanged."""
        return self.by_rank[self._world.rank] if self.have_checksums and self.have_same_world_size else None

    def for_this_process(self) -> dict[str, Any] | None:
        """Return the state that remembers the batches that this process should read, if any does."""
        if self.have_checksums and not self.have_same_world_size and self.is_shared:
            return self.by_rank[0]
        return self.of_same_rank()

    def check_other_world_size(self, batch_number: int, batch_size: int | None, *, accept_changes: bool) -> None:
        """Raise if a resume on another number of processes would change the run. Every rank must call this.

        Between two epochs no sample is at stake, and only the total of the processes' batch sizes must stay.
        """
        sizes_now = self._world.gather(batch_size)
        sizes_before = [state["batch_size"] if _has_checksums(state) else None for state in self.by_rank]
        is_same_total = sum(filter(None, sizes_now)) == sum(filter(None, sizes_before))
        is_harmless = not batch_number and all(sizes_now + sizes_before) and is_same_total
        if not is_harmless and not accept_changes:
            raise SettingError(
                f"This run's stream was read by {len(self.by_rank)} process(es), and gives other batches on "
                f"{self._world.size}. Resume it on {len(self.by_rank)}, or read the current epoch from its start "
                "with the new batches: fit(..., accept_changes=True)."
            )


def _has_checksums(state: object) -> bool:
    return isinstance(state, dict) and FORMAT_KEY in state
