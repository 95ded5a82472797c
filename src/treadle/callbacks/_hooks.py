"""The hooks, and what they may use."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn


class Loop(Protocol):
    """What a callback may use of the `Trainer`."""

    run_dir: Path | None

    @property
    def model(self) -> nn.Module: ...
    @property
    def optimizer(self) -> Any: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def step(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def share(self) -> float: ...
    @property
    def history(self) -> list[dict[str, float]]: ...
    @property
    def is_main(self) -> bool: ...
    def higher_is_better(self, name: str) -> bool: ...
    def stop(self, reason: str = ...) -> None: ...
    def save(self) -> None: ...
    def keep_weights(self, label: str) -> None: ...
    def drop_weights(self, label: str) -> None: ...
    def load(self, source: str | Path, *, strict: bool = ...) -> None: ...
    def averaged(self) -> AbstractContextManager[None]: ...
    def evaluate(self, loader: Any) -> dict[str, Any]: ...
    def predict(self, loader: Any, forward: Any = ...) -> Any: ...
    def print(self, text: str) -> None: ...
    def add_picture(self, name: str, image: Any) -> None: ...


class Callback:
    """Override the hooks that you need.

    Attributes are saved in every checkpoint and restored at a resume, but for those whose names start with an
    underscore. Define `state_dict` and `load_state_dict` to choose otherwise.
    """

    def watches(self) -> Sequence[str]:
        """The history's values that it reads, so that a misspelt one is refused before training."""
        return ()

    def settings(self) -> Mapping[str, Any]:
        """Its settings that shape the result, so that a resume with others is refused."""
        return {}

    def row_values(self, trainer: Loop) -> Mapping[str, Any]:
        """Numbers to add to each row of the history, by name. A tensor of several is logged as a histogram."""
        return {}

    def on_start(self, trainer: Loop) -> None:
        """At every start and resume, once the state is restored."""

    def on_batch(self, trainer: Loop) -> None:
        """Before each step. `trainer.step` and `trainer.epoch` count those that are done."""

    def on_gradients(self, trainer: Loop) -> None:
        """Between backward and the update. The gradients are the whole batch's, unscaled and not yet clipped."""

    def on_step(self, trainer: Loop) -> None:
        """After each update."""

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        """After each new row of the history: at the end of an epoch, and at a validation within one."""

    def on_end(self, trainer: Loop) -> None:
        """When the run has finished or a callback has stopped it."""

    def on_exit(self, trainer: Loop) -> None:
        """Whenever `fit` is left after `on_start`, also by an error or a signal: the place to close things."""
