"""While a job is being verified, its `fit` runs in the verifier's folder and under its eyes."""

from collections.abc import Generator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol


class Probe(Protocol):
    folder: Path

    def follow(self, trainer: Any, state: Any, train: Any, steps: Generator) -> Generator: ...


current_probe: ContextVar[Probe | None] = ContextVar("current_probe", default=None)
