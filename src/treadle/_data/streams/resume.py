"""Where a stream has got to, and how to bring it there again. Every way back is checked against what was read."""

from dataclasses import dataclass, replace
from typing import Any

from treadle import _codec
from treadle._data.streams.source import END, Mark, Pass, Source

_MAX_READS_TO_END = 1000


@dataclass(slots=True)
class Position:
    """One process's pass, just after it has read the batch that follows the one in the loop."""

    epoch: int
    workers: int
    start: Mark
    milestones: list[Mark]
    marks: tuple[Mark, Mark, Mark]
    has_ended: bool
    held_items: int | None = None
    """How many items waited inside the stream, if they were counted."""

    @classmethod
    def of(cls, reading: Pass) -> "Position":
        return cls(
            reading.epoch, reading.workers, reading.start, reading.milestones, reading.marks, reading.batch is END
        )

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Position":
        before, given, ahead = (Mark(*mark) for mark in saved["marks"])
        milestones = [Mark(*mark) for mark in saved["milestones"]]
        return replace(cls(**saved), start=Mark(*saved["start"]), milestones=milestones, marks=(before, given, ahead))

    def as_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "workers": self.workers,
            "start": list(self.start),
            "milestones": [list(mark) for mark in self.milestones],
            "marks": [list(mark) for mark in self.marks],
            "has_ended": self.has_ended,
            "held_items": self.held_items,
        }

    def is_reached_by(self, reading: Pass) -> bool:
        """Read on to here, and say whether the batches on the way were the same as before."""
        target = self.marks[-1]
        reading.advance_to(target.reads)
        return (reading.epoch, reading.reads, reading.marks[-1].checksum) == (self.epoch, target.reads, target.checksum)

    def nearest_checkable_mark(self) -> Mark | None:
        """The latest place whose state can be shown to be complete by reading on from it to here."""
        if self.held_items is None:  # only a long stretch of the same batches can show that no row was left behind
            return self.milestones[0] if len(self.milestones) == 2 else None
        return self.marks[0] if self.has_ended else self.marks[1]


def seek(source: Source, position: Position, longest_epoch: int) -> Pass | None:
    """The pass that `position` was taken of, by the cheapest way that gives the same batches. None if none does."""
    source.use_workers(position.workers)
    with source.loading_for_one_pass():
        reading = (
            _seek_with_state(source, position)
            if source.stateful is not None
            else _seek_by_replay(source, position, longest_epoch)
        )
    if reading is not None:  # it may have begun after these places
        reading.start = position.start
        reading.milestones = position.milestones
        reading.marks = position.marks
    return reading


def _seek_with_state(source: Source, position: Position) -> Pass | None:
    undo = source.undo_point()
    mark = position.nearest_checkable_mark()
    if mark is not None and mark.reads:
        reading = Pass(source, position.epoch, mark)
        if (
            position.is_reached_by(reading)
            and _codec.digest(reading.marks[-1].state) == _codec.digest(position.marks[-1].state)
            and position.held_items in (None, reading.held_items())
        ):
            return reading
    if position.is_reached_by(reading := Pass(source, position.epoch, position.start)):
        return reading
    undo()
    if position.is_reached_by(reading := Pass(source, position.epoch)):
        return reading
    undo()
    return None


def _seek_by_replay(source: Source, position: Position, longest_epoch: int) -> Pass | None:
    reading = Pass(source, position.epoch)
    if position.is_reached_by(reading):
        return reading
    if not position.epoch:
        return None
    # The stream may carry something from epoch to epoch, such as a generator of its own: go through them all.
    if source.restart_persistent_workers():
        reading = Pass(source, 0)
    for epoch in range(1, position.epoch + 1):  # or else the pass above, which cannot be undone, counts as the first
        reading.advance_to(longest_epoch + 1)
        reading = Pass(source, epoch)
    return reading if position.is_reached_by(reading) else None


def seek_unchecked(source: Source, epoch: int, batches: int, state: Any) -> Pass:
    """A pass that has given so many `batches`, after which the stream had `state`, whatever those batches are now."""
    with source.loading_for_one_pass():
        if state is not None and source.stateful is not None:
            return Pass(source, epoch, Mark(batches, 0, state))
    reading = Pass(source, epoch)
    reading.advance_to(batches + 1)
    return reading


def seek_by_state_alone(source: Source, epoch: int, batches: int, state: Any) -> Pass:
    """For a checkpoint without checksums. A replay that comes to the same state has also filled any buffer again."""
    if state is None or source.stateful is None:
        return seek_unchecked(source, epoch, batches, None)
    if not batches:  # the state is that of an epoch's last batch: let the stream end, as it did then
        seek_unchecked(source, epoch - 1, 0, state).advance_to(_MAX_READS_TO_END)
        return Pass(source, epoch)
    reading = seek_unchecked(source, epoch, batches, None)
    if reading.batch is not END and _codec.digest(reading.marks[1].state) == _codec.digest(state):
        return reading
    return seek_unchecked(source, epoch, batches, state)
