"""A stream's position, and how a resume brings a reader there again. Each way is checked against what was read."""

from dataclasses import dataclass
from typing import Any, TypedDict

from treadle import _codec
from treadle._data.streams.reader import END, Bookmark, EpochReader
from treadle._data.streams.source import StreamSource

_MAX_READS_TO_END = 1000


class SavedPosition(TypedDict):
    """A `StreamPosition` as a checkpoint holds it. Each bookmark is the list of its fields."""

    epoch: int
    workers: int
    start: list[Any]
    milestones: list[list[Any]]
    marks: list[list[Any]]
    has_ended: bool
    held_items: int | None


@dataclass(slots=True)
class StreamPosition:
    """What one process's `EpochReader` held, just after it had read the batch that follows the one in the loop."""

    epoch: int
    num_workers: int
    start: Bookmark
    milestones: list[Bookmark]
    bookmarks: tuple[Bookmark, Bookmark, Bookmark]
    """Before the loop's batch, after it, and after the batch that was read ahead."""
    has_ended: bool
    held_items: int | None = None
    """How many items waited inside the stream, if they were counted."""

    @classmethod
    def of(cls, reader: EpochReader) -> "StreamPosition":
        has_ended = reader.batch is END
        return cls(reader.epoch, reader.num_workers, reader.start, reader.milestones, reader.bookmarks, has_ended)

    @classmethod
    def from_dict(cls, saved: SavedPosition) -> "StreamPosition":
        before, after, ahead = (Bookmark(*fields) for fields in saved["marks"])
        return cls(
            epoch=saved["epoch"],
            num_workers=saved["workers"],
            start=Bookmark(*saved["start"]),
            milestones=[Bookmark(*fields) for fields in saved["milestones"]],
            bookmarks=(before, after, ahead),
            has_ended=saved["has_ended"],
            held_items=saved["held_items"],
        )

    def as_dict(self) -> SavedPosition:
        return {
            "epoch": self.epoch,
            "workers": self.num_workers,
            "start": list(self.start),
            "milestones": [list(bookmark) for bookmark in self.milestones],
            "marks": [list(bookmark) for bookmark in self.bookmarks],
            "has_ended": self.has_ended,
            "held_items": self.held_items,
        }

    def matches(self, reader: EpochReader) -> bool:
        """Return whether the reader is at this position, and has read the same batches on its way."""
        target = self.bookmarks[-1]
        actual = reader.bookmarks[-1]
        return reader.epoch == self.epoch and actual.reads == target.reads and actual.checksum == target.checksum

    def advance_and_match(self, reader: EpochReader) -> bool:
        """Read on to this position, and return whether the batches on the way were the same as before."""
        reader.advance_to(self.bookmarks[-1].reads)
        return self.matches(reader)

    def nearest_checkable_bookmark(self) -> Bookmark | None:
        """Return the latest bookmark whose state can be shown to be complete by reading on from it to here."""
        if self.held_items is None:  # only a long run of the same batches can show that no row was left behind
            return self.milestones[0] if len(self.milestones) == 2 else None
        return self.bookmarks[0] if self.has_ended else self.bookmarks[1]


def seek(source: StreamSource, position: StreamPosition, longest_epoch: int) -> EpochReader | None:
    """Return a reader at `position`, by the cheapest way that gives the same batches, or None if none does."""
    source.use_workers(position.num_workers)
    with source.state_loaded_for_one_pass():
        if source.stateful is not None:
            reader = _seek_with_state(source, position)
        else:
            reader = _seek_by_replay(source, position, longest_epoch)
    if reader is not None:  # it may have begun after these bookmarks
        reader.start = position.start
        reader.milestones = position.milestones
        reader.bookmarks = position.bookmarks
    return reader


def _seek_with_state(source: StreamSource, position: StreamPosition) -> EpochReader | None:
    """Try a recent state, then the state at the epoch's start, and then no state at all."""
    undo = source.undo_point()
    bookmark = position.nearest_checkable_bookmark()
    if bookmark is not None and bookmark.reads:
        reader = EpochReader(source, position.epoch, bookmark)
        if (
            position.advance_and_match(reader)
            and _codec.digest(reader.bookmarks[-1].state) == _codec.digest(position.bookmarks[-1].state)
            and position.held_items in (None, reader.held_items())
        ):
            return reader
    for start in (position.start, None):
        reader = EpochReader(source, position.epoch, start)
        if position.advance_and_match(reader):
            return reader
        undo()
    return None


def _seek_by_replay(source: StreamSource, position: StreamPosition, longest_epoch: int) -> EpochReader | None:
    """Try reading the epoch from its start, and then all the epochs from the first."""
    reader = EpochReader(source, position.epoch)
    if position.advance_and_match(reader):
        return reader
    if not position.epoch:
        return None
    # The stream may carry something from epoch to epoch, such as a generator of its own: go through them all.
    # Without new workers the pass above cannot be undone, so it counts as the first epoch.
    if source.restart_persistent_workers():
        reader = EpochReader(source, 0)
    for epoch in range(1, position.epoch + 1):
        reader.advance_to(longest_epoch + 1)
        reader = EpochReader(source, epoch)
    return reader if position.advance_and_match(reader) else None


def seek_unchecked(source: StreamSource, epoch: int, num_batches: int, state: object) -> EpochReader:
    """Return a reader past `num_batches` batches, whatever those are now. `state` is the stream's there, or None."""
    with source.state_loaded_for_one_pass():
        if state is not None and source.stateful is not None:
            return EpochReader(source, epoch, Bookmark(num_batches, 0, state))
    reader = EpochReader(source, epoch)
    reader.advance_to(num_batches + 1)
    return reader


def seek_by_state_alone(source: StreamSource, epoch: int, num_batches: int, state: object) -> EpochReader:
    """Return a reader past `num_batches` batches, where no checksum tells which batches those were.

    A replay is preferred if it comes to the same state, since it has also filled any buffer again.
    """
    if state is None or source.stateful is None:
        return seek_unchecked(source, epoch, num_batches, None)
    if not num_batches:  # the state is that of an epoch's last batch: let the stream end, as it did then
        seek_unchecked(source, epoch - 1, 0, state).advance_to(_MAX_READS_TO_END)
        return EpochReader(source, epoch)
    reader = seek_unchecked(source, epoch, num_batches, None)
    if reader.batch is not END and _codec.digest(reader.bookmarks[1].state) == _codec.digest(state):
        return reader
    return seek_unchecked(source, epoch, num_batches, state)
