"""A new seed for each call of `predict`, which is the same whenever the script is run or resumed."""

from collections import Counter

from treadle import _seeding


class PredictionSeeds:
    """Derives each seed from a count of the calls, which is kept separately for each step and each caller.

    A resumed run skips some hooks of the step that it starts from, and calls `on_start` once more. That must not shift
    the count of any other caller.
    """

    def __init__(self) -> None:
        self._calls_outside_fit: Counter[int] = Counter()
        self._calls_in_step: Counter[str] = Counter()
        self._step = 0

    def start_fit(self) -> None:
        """Reset the counts, since a fit may go back to a checkpoint and then repeat its steps."""
        self._calls_in_step.clear()

    def next_seed(self, run_seed: int, step: int, caller: str | None) -> int:
        """Return the seed for the next call of `predict`.

        `caller` names the hook that is running, or the loop over `fit_steps`. It is None outside of a fit.
        """
        if caller is None:
            self._calls_outside_fit[step] += 1
            count = self._calls_outside_fit[step]
        else:
            if step != self._step:
                self._step = step
                self._calls_in_step.clear()
            self._calls_in_step[caller] += 1
            count = self._calls_in_step[caller]
        return _seeding.derive_seeds((run_seed, "predict", step, caller or "script", count))[0] >> 1
