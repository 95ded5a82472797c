"""Digests of all that happens in a few steps, in the order in which it happens."""

import inspect
import json
import random
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _codec, _nest
from treadle._data.fingerprints.description import digest_of_batch
from treadle._engine.trainer_state import TrainerState
from treadle._step.custom_update import CustomUpdater

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_DEPTH, _ITEMS, _NUMBERS = 5, 50, 100_000
_OF_EVERY_MODULE = vars(nn.Module()).keys()


class Seen(SystemExit):
    """Ends the user's job once enough of it has run."""


class StepRecorder:
    def __init__(self, folder: Path, until: int, out: Path) -> None:
        self.folder, self._until, self._out = folder, until, out
        self._events: list[tuple[str, str]] = []
        self._state: dict[str, str] = {}

    def follow(self, trainer: Any, state: TrainerState, train: Any, steps: Generator) -> Generator:
        model, record = trainer.model, {}
        objective, data = state.strategy.objective, getattr(train, "dataset", train)
        holders = {"dataset": data, "model": model, "objective": objective.function, **state.callbacks.named}
        start = model if isinstance(state.updater, CustomUpdater) else objective
        with closing(steps), ExitStack() as hooks:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
            hooks.enter_context(start.register_forward_pre_hook(partial(self._begin, model, holders)))
            for name, layer in model.named_modules():
                where = f"the output of {name or 'the model'} ({type(layer).__name__})"
                hooks.enter_context(layer.register_forward_hook(partial(self._output, where)))
            for session in steps:
                session.train_metrics.settle()
                latest = session.train_metrics.latest
                self._note({"the loss": latest.get("loss")})
                self._note({f"the gradient of {name}": own.grad for name, own in model.named_parameters()})
                self._note({f"the step's {name}": value for name, value in latest.items()})
                self._note({f"{name}, after the update,": own for name, own in model.state_dict().items()})
                record[trainer.step] = {"events": self._events, "state": self._state}
                self._events, self._state = [], {}
                if trainer.step >= self._until:
                    break
        self._out.write_text(json.dumps(record), "utf-8")
        raise Seen(0)
        yield

    def _begin(self, model: nn.Module, holders: Mapping[str, Any], _: nn.Module, arguments: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if not self._events:
            self._state = {path: mark for name, own in holders.items() for path, mark in _held(name, own, set())}
            self._note({f"{name}, before the step,": own for name, own in model.state_dict().items()})
        self._note({f"field {number} of the batch": own for number, own in enumerate(_nest.leaves(arguments[:1]))})

    def _output(self, where: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            self._note({where: output})

    def _note(self, values: Mapping[str, Any]) -> None:
        dense = _nest.map_tensors(lambda own: own.detach().to_dense().cpu(), values)
        self._events += [(name, digest_of_batch(value)) for name, value in dense.items()]


def _held(path: str, value: Any, seen: set[int], depth: int = 0) -> Iterator[tuple[str, str]]:
    """The numbers and the random generators within reach of one of the user's objects."""
    if isinstance(value, _GENERATORS):
        state = value.get_state() if isinstance(value, (torch.Generator, np.random.RandomState)) else value
        yield f"the private random generator {path}", _codec.digest(state)
    elif isinstance(value, (int, float)) or (
        isinstance(value, (Tensor, np.ndarray)) and np.prod(value.shape) < _NUMBERS
    ):
        yield path, digest_of_batch(value) if str(getattr(value, "dtype", "")) != "object" else ""
    elif depth < _DEPTH and id(value) not in seen and not inspect.ismodule(value) and not inspect.isclass(value):
        seen.add(id(value))
        for step, inner in _within(value):
            yield from _held(path + step, inner, seen, depth + (not isinstance(inner, nn.Module)))


def _within(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", inner) for key, inner in items] if len(value) <= _ITEMS else []
    if type(value).__module__.startswith("treadle."):
        return []
    members = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        members = {key: own for key, own in members.items() if key not in _OF_EVERY_MODULE}
        members |= dict(value.named_children()) | dict(value.named_buffers(recurse=False))
    found = [(f".{key}", inner) for key, inner in members.items()]
    for code in (value, *(getattr(type(value), name, None) for name in ("forward", "__getitem__", "__call__"))):
        if inspect.isfunction(code) and not (code.__module__ or "").startswith(("torch", "treadle")):
            used = inspect.getclosurevars(code)
            found += [(f"'s variable {key}", inner) for key, inner in {**used.globals, **used.nonlocals}.items()]
    return found
