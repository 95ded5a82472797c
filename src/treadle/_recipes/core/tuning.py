"""`Tuning`, the part of a recipe that chooses something after training, such as a threshold. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pydantic import JsonValue


class Tuning(ABC):
    """A recipe that chooses something from the best weights' predictions on the validation split.

    The choice is stored with the run. `evaluate`, `predict`, `export` and `treadle.load` find it in `tuned`.
    """

    tuned: JsonValue = None
    """The result of `tune` for the model in use. It is `None` if the run has none for those weights."""

    @abstractmethod
    def tune(self, val: Any, predictions: Any) -> JsonValue:
        """Return the choice, as JSON.

        Args:
            val: the validation set.
            predictions: what `treadle predict` would compute for it, joined over the batches.
        """

    def tuned_for_ensemble(self, choices: Sequence[JsonValue]) -> JsonValue:
        """Return the choice for the ensemble of a cross-validation. By default it has none.

        Args:
            choices: each fold's `tuned`.
        """
        return None
