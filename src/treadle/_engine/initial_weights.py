"""The Trainer's `init=`: where a model that was built on the meta device gets its first weights."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from treadle._checkpoint.hashing import on_main_sharing_hashing
from treadle._checkpoint.sources import StoredWeights, read_weights_and_extras
from treadle._checkpoint.weights import plain_name
from treadle._distributed.world import World
from treadle._engine import determinism
from treadle._logging.name_lists import first_names
from treadle._remote import reading
from treadle._remote.location import local_path, locate
from treadle._step.meta_init import Initializer, MetaTensors
from treadle.errors import SettingError, warn

_Source = Initializer | str | Path
InitArgument = _Source | Sequence[_Source] | None
"""A function that initialises the model, `"reset_parameters"`, the path of pretrained weights, or a list of those."""

_MAX_NAMES_SHOWN = 6


def as_sources(init: InitArgument, meta_tensors: MetaTensors) -> list[_Source]:
    """Return `init=` as a list. Raise `SettingError` if it is missing, of the wrong kind, or without effect."""
    if init is None:
        meta_tensors.require_covered({})  # before the model is sharded
        return []
    sources: list[Any] = list(init) if isinstance(init, (list, tuple)) else [init]
    if not sources or not all(callable(source) or isinstance(source, (str, os.PathLike)) for source in sources):
        raise SettingError(
            'init= is a function of the model, "reset_parameters", the path of weights, or a list of those, '
            f"not {init!r}."
        )
    if not meta_tensors:
        raise SettingError(
            "init= is for a model that was built under torch.device('meta'), and this one has its weights. Initialise "
            "it yourself, or call trainer.load."
        )
    return [_add_nothing if source == "reset_parameters" else source for source in sources]


def _add_nothing(model: nn.Module) -> None:
    """Stands for `init="reset_parameters"`, since those methods run before any function."""


def initialise(meta_tensors: MetaTensors, sources: Sequence[_Source], seed: int, world: World) -> None:
    """Give the allocated tensors their values. Every rank must call this."""
    paths = [local_path(source) for source in sources if not callable(source)]
    with meta_tensors.deallocating_on_error(), ExitStack() as downloads:
        weights: dict[str, object] = {}
        for path in paths:
            weights |= {plain_name(name): value for name, value in _read(path, world, downloads).weights.items()}
        _fill(meta_tensors, sources, paths, weights, seed, world)


def _read(path: Path, world: World, downloads: ExitStack) -> StoredWeights:
    """Return weights that are read when they are used. What is fetched from a store stays until `downloads` closes."""
    if locate(path):
        fetched = downloads.enter_context(reading.fetched(path, reading.weights()))
        return read_weights_and_extras(fetched, None, deferred=True)
    return on_main_sharing_hashing(world, partial(read_weights_and_extras, path, None, deferred=True))


def _fill(
    meta_tensors: MetaTensors,
    sources: Sequence[_Source],
    paths: list[Path],
    weights: dict[str, object],
    seed: int,
    world: World,
) -> None:
    listed_paths = ", ".join(map(str, paths))
    if paths and not meta_tensors.is_covered_at_all(weights):
        first_name = next(iter(weights), "nothing")
        raise SettingError(
            f"No weights in {listed_paths} fit the model by name and shape. The first is {first_name!r}."
        )
    functions = [source for source in sources if callable(source)]
    meta_tensors.load_others(weights)
    with determinism.threads(1):  # launchers set their number by the ranks, and it changes an orthogonal matrix's bits
        uncovered = meta_tensors.initialise(world.on_main(lambda: seed), functions, weights)
    if paths and uncovered and world.is_main:
        names = first_names(uncovered, _MAX_NAMES_SHOWN)
        warn(f"{listed_paths} has no weights that fit {names}, so those are newly initialised.")
