"""How much the loss would suffer without each channel."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle._slim.structure import Structure, copy_of
from treadle._slim.tracing import Axis


def harms(model: nn.Module, structure: Structure, backward_passes: Callable[[nn.Module], Iterable[Any]]) -> np.ndarray:
    """For each unit: the change in each sample's loss, to first order, if the layers that read it got its mean
    instead; squared and summed.

    A channel whose BatchNorm scale is zero scores zero. But scales alone cannot be compared between layers, since a
    layer's can all be doubled and the next one's weights halved.
    """
    model = copy_of(model).eval()
    for parameter in model.parameters():  # any gradient will do to make a graph, and those of large weights are slow
        parameter.requires_grad = parameter.is_floating_point() and parameter.ndim < 2
    for product in structure.products:
        if product.is_first:
            model.get_parameter(product.weight).requires_grad = True
    model.training = True  # for the objective alone: BatchNorm and dropout stay as they are at test time
    total = np.zeros(structure.count)
    with _reading(model, structure) as effects:
        for _ in backward_passes(model):
            by_size: dict[int, np.ndarray] = {}  # a layer may see several rows for each sample
            while effects:
                axis, effect = effects.pop()
                summed = by_size.setdefault(len(effect), np.zeros((structure.count, len(effect))))
                np.add.at(summed, structure.units[axis], effect.T)
            total += sum(np.square(np.nan_to_num(summed, posinf=0, neginf=0)).sum(1) for summed in by_size.values())
    return total


@contextmanager
def _reading(model: nn.Module, structure: Structure) -> Iterator[list[tuple[Axis, np.ndarray]]]:
    """Gathers, in each backward pass, every layer's (samples, input channels)."""
    effects: list[tuple[Axis, np.ndarray]] = []
    readers = {id(model.get_parameter(own.weight)): own for own in structure.products}

    def note(axis: Axis, values: Tensor, dim: int, gradient: Tensor) -> None:
        values, gradient = (
            own.float().movedim(dim, -1).reshape(len(own), -1, own.shape[dim]) for own in (values, gradient)
        )
        effect = ((values - values.mean((0, 1))) * gradient).sum(1)
        effects.append((axis, effect.unflatten(1, (-1, len(structure.units[axis]))).sum(1).cpu().numpy()))

    class Tap(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            reader = readers.get(id(args[1])) if len(args) > 1 else None
            axis = reader and (reader.weight, int(reader.reads != 0))
            if (
                axis
                and axis in structure.units
                and args[0].ndim > 1
                and args[0].requires_grad
                and torch.is_grad_enabled()
            ):
                own = args[0].view_as(args[0])
                own.register_hook(partial(note, axis, own.detach(), own.ndim - args[1].ndim + 1))
                args = (own, *args[1:])
            return func(*args, **(kwargs or {}))

    with Tap():
        yield effects
