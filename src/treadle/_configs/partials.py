"""Optimizers and schedulers that are given as a `functools.partial`, as Hydra's `_partial_: true` makes them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer


def build_optimizer(factory: Callable[[Any], Any], model: nn.Module) -> Any:
    """Call the Trainer's `optimizer` function on the model, or on its parameters if it is a partial that wants them."""
    return factory(model.parameters() if _wants_parameters(factory) else model)


def build_scheduler(factory: Callable[..., Any], optimizer: Optimizer) -> Any:
    """Call a function from the optimizer to a scheduler. The `schedulers` of a partial may be such functions too."""
    if not (isinstance(factory, partial) and "schedulers" in factory.keywords):
        return factory(optimizer)
    schedulers = [
        build_scheduler(inner, optimizer) if callable(inner) else inner for inner in factory.keywords["schedulers"]
    ]
    return factory(optimizer=optimizer, schedulers=schedulers)


def makes_scheduler(value: object) -> bool:
    """Return whether it is a scheduler's class, a partial of one, or another function of the optimizer."""
    if not callable(value):
        return False
    return _parameter_names(value)[:1] in (["optimizer"], ["schedulers"])  # `ChainedScheduler` has those first


def _wants_parameters(factory: Callable[[Any], Any]) -> bool:
    if not isinstance(factory, partial):
        return False
    is_optimizer_class = isinstance(factory.func, type) and issubclass(factory.func, Optimizer)
    first = _parameter_names(factory)[:1]
    return first in (["params"], ["parameters"]) or (is_optimizer_class and first == ["args"])


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # a builtin may have no signature, and a partial a keyword that its function lacks
        return _parameter_names(function.func) if isinstance(function, partial) else []
