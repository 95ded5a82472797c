"""How far a stream has been read, and what reading has shown about it."""

import math
from dataclasses import dataclass, field

from treadle._data.streams.seek import StreamPosition


@dataclass(slots=True)
class StreamProgress:
    """What one process knows of its stream. A checkpoint holds it as a `StreamState`."""

    expected_steps: int | None
    """What `len` says of the longest of the processes' streams, if all of them have a length."""
    steps_by_epoch: list[int] = field(default_factory=list)
    """The lengths of the epochs that have ended."""
    position: StreamPosition | None = None
    """After the last batch that the loop was given."""
    first_checksum: int | None = None
    """That of the run's first batch."""
    beginning_varies: bool = False
    """Whether evaluations have begun with different batches, as those of a stream that shuffles itself do."""
    trial_reads: list[int] = field(default_factory=list)
    """How far each trial before the first step has read. It may have moved a generator of the stream's own."""
    is_shared: bool = True
    """Whether every process has read the same batches so far."""

    @property
    def batches_per_epoch(self) -> int | None:
        """What `len` says, until an epoch has shown better."""
        return self.steps_by_epoch[-1] if self.steps_by_epoch and self.expected_steps else self.expected_steps

    def steps_in(self, epochs: float) -> float | None:
        """Future epochs are taken to be as long as the last."""
        if self.batches_per_epoch is None:
            return None
        num_known = min(math.floor(epochs), len(self.steps_by_epoch))
        is_next_known = num_known < len(self.steps_by_epoch)
        next_length = self.steps_by_epoch[num_known] if is_next_known else self.batches_per_epoch
        return sum(self.steps_by_epoch[:num_known]) + (epochs - num_known) * next_length

    def start_over(self, first_checksum: int) -> None:
        """Forget the training so far. `first_checksum` is that of the batch with which it begins again."""
        self.first_checksum = first_checksum
        self.steps_by_epoch = []
        self.is_shared = True
        self.position = None
