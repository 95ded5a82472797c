"""The hook by which verification watches a `fit`: while a probe is set, the run goes to its folder and through it."""

from collections.abc import Generator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol


class Probe(Protocol):
    """What the Trainer needs of the verifier. The engine's own types cannot be named here, below the engine."""

    folder: Path

    def follow(self, trainer: Any, state: Any, train: Any, steps: Generator) -> Generator:
        """Return a generator that wraps the training loop `steps`, and records what each step does."""
        ...


current_probe: ContextVar[Probe | None] = ContextVar("current_probe", default=None)
