"""The micro-batch size for gradient accumulation: what the user asked for, halved whenever memory runs out."""

from treadle._data.feeds import Feed
from treadle._engine.progress import Progress
from treadle._scoring.evaluation import Evaluator
from treadle.errors import require_whole_number


class MicroBatchSize:
    """Decides the micro-batch size. Nothing else in the engine sets that of a feed or of the evaluator.

    A size of None means that a batch is not split. A halved size outlasts a resume, as `Progress.halved_to`.
    """

    def __init__(self, requested: int | None, *, is_invariant: bool) -> None:
        self._is_invariant = is_invariant
        self.requested = None if requested is None else require_whole_number("micro_batch", requested, 1)
        """The Trainer's `micro_batch` argument."""

    def apply_requested(self, feed: Feed) -> None:
        """Set the size of a feed that is used outside of a fit."""
        feed.micro_batch = self.requested
        feed.is_invariant = self._is_invariant

    def start_fit(self, progress: Progress, feed: Feed, evaluator: Evaluator, *, may_halve: bool) -> None:
        """Set the requested size, or the smaller one that an earlier session has found to fit in memory."""
        feed.is_invariant = self._is_invariant
        size = self.requested
        if may_halve and progress.halved_to:
            size = progress.halved_to if size is None else min(size, progress.halved_to)
        _set_size(size, feed, evaluator)

    def halve(self, failed_size: int, progress: Progress, feed: Feed, evaluator: Evaluator) -> int:
        """Set and return half of `failed_size`, rounded up."""
        size = (failed_size + 1) // 2
        progress.halved_to = size
        _set_size(size, feed, evaluator)
        return size


def _set_size(size: int | None, feed: Feed, evaluator: Evaluator) -> None:
    feed.micro_batch = size
    evaluator.micro_batch = size
