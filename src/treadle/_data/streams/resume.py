"""Resuming a stream: where each process goes on, and the errors for a stream that is not the checkpoint's."""

import sys
from collections.abc import Callable

from treadle._data.streams.progress import StreamProgress
from treadle._data.streams.reader import END, EpochReader
from treadle._data.streams.saved_state import SavedStates
from treadle._data.streams.seek import StreamPosition, seek, seek_by_state_alone, seek_unchecked
from treadle._data.streams.source import StreamSource
from treadle._distributed.world import World
from treadle.errors import SettingError


class StreamResumer:
    """Compares a stream with a checkpoint, and brings it to the checkpoint's position. Every rank must take part.

    Args:
        source: The stream.
        world: The processes.
        progress: The feed's, which a resume brings up to date.
        saved: The checkpoint's states, if it has any.
        open_epoch: Returns a reader that has read the first batch of an epoch.
        accept_changes: Whether to go on although the stream does not give the checkpoint's batches.
    """

    def __init__(
        self,
        source: StreamSource,
        world: World,
        progress: StreamProgress,
        saved: SavedStates | None,
        open_epoch: Callable[[int], EpochReader],
        *,
        accept_changes: bool,
    ) -> None:
        self._source = source
        self._world = world
        self._progress = progress
        self._saved = saved
        self._open = open_epoch
        self._accept_changes = accept_changes

    def resume(self, epoch: int, batch_number: int, last_reader: EpochReader | None) -> EpochReader | None:
        """Return a reader whose `batch` is the next for the loop, or None if the epoch is to be read from its start.

        `last_reader` is the one with which an earlier `fit` ended, if it can still be read.
        """
        saved = self._saved
        if not (saved and saved.have_positions):
            return self._resume_by_counting(epoch, batch_number)
        progress = self._progress
        state = saved.for_this_process()
        position = StreamPosition.from_dict(state["position"]) if state and state["position"] else None
        if state and progress.position is None and not progress.trial_reads:
            self._repeat_trials(state["trial_reads"])
        reader = self._seek(position, last_reader) if position else None

        found_by_rank = self._world.gather(reader is not None)
        all_found = all(found_by_rank)
        if not all_found and not saved.have_same_world_size:
            saved.check_other_world_size(batch_number, self._source.batch_size, accept_changes=self._accept_changes)
            reader = None
        elif not all_found and not self._accept_changes:
            where = f" on rank {found_by_rank.index(False)}" if self._world.size > 1 else ""
            epochs_begun = epoch + 1 if batch_number else epoch
            raise SettingError(
                f"The training stream{where} does not give the batches that this run has read in epoch "
                f"{epochs_begun}, so a resume would repeat some samples and miss others. Its data has "
                "changed, or it draws from a random generator without a seed. Pass the stream that the run was "
                "started with, or go on with this one: fit(..., accept_changes=True). A branch in another folder, "
                "with from_checkpoint=, reads a stream that begins otherwise from its start."
            )
        elif reader is None and position:
            reader = self._seek_in_changed_stream(position, batch_number)
        progress.first_checksum = state["first_checksum"] if state and all_found else None
        progress.is_shared = saved.is_shared or not all_found
        return reader if batch_number else None

    def check_first_batch(self, checksum: int, *, training: bool) -> None:
        """Raise if the first batch is not the checkpoint's. A stream that begins differently every time passes."""
        if not self._saved:
            return
        state = self._saved.of_same_rank()
        expected = state["first_checksum"] if state and not state["beginning_varies"] else None
        is_other_data = expected not in (None, checksum) and not self._accept_changes
        if is_other_data and not self._source.is_iterator:
            is_other_data = self._open(0).batch_checksum == checksum
        if self._world.maximum(is_other_data)[0]:
            raise SettingError(
                f"The {'training' if training else 'validation'} stream begins with another batch than when "
                "this run was started. Pass the same data, name another folder for a new run or a branch "
                "(from_checkpoint=), or go on with the change: fit(..., accept_changes=True)."
            )

    def _resume_by_counting(self, epoch: int, batch_number: int) -> EpochReader:
        """Resume without a saved position, so with no check of the batches."""
        self._progress.steps_by_epoch = [self._progress.expected_steps or 0] * epoch
        saved = self._saved
        if saved and not saved.have_same_world_size:
            saved.check_other_world_size(batch_number, self._source.batch_size, accept_changes=self._accept_changes)
            return self._open(epoch)
        if saved and saved.by_rank[0].get("replays_epochs"):
            for earlier_epoch in range(epoch):
                self._open(earlier_epoch).advance_to(sys.maxsize)
        own_state = saved.by_rank[self._world.rank].get("own_state") if saved else None
        return seek_by_state_alone(self._source, epoch, batch_number, own_state)

    def _repeat_trials(self, trial_reads: list[int]) -> None:
        """Read as far as the run's trials did, to move the stream's own generators in the same way."""
        self._progress.trial_reads = list(trial_reads)
        if self._source.stateful is None:
            for reads in trial_reads:
                with self._source.rewinding():
                    self._open(0).advance_to(reads)

    def _seek(self, position: StreamPosition, last_reader: EpochReader | None) -> EpochReader | None:
        """Return a reader at `position`, or None if the stream does not give the same batches as before."""
        if last_reader and position.matches(last_reader) and self._source.stateful is None:
            return last_reader  # a second `fit` goes on where the first one left off
        if self._source.is_single_use and not position.epoch:
            reader = self._open(0)
            return reader if position.advance_and_match(reader) or self._accept_changes else None
        return seek(self._source, position, max(self._progress.steps_by_epoch, default=0))

    def _seek_in_changed_stream(self, position: StreamPosition, batch_number: int) -> EpochReader | None:
        """Return a reader that is as far on as `position`, whatever its batches are now."""
        bookmark = position.bookmarks[1]  # after the last batch that the loop was given
        if not batch_number and bookmark.state is None:
            return None
        reader = seek_unchecked(self._source, position.epoch, bookmark.reads, bookmark.state)
        has_become_shorter = batch_number and not position.has_ended and reader.batch is END
        return None if has_become_shorter else reader
