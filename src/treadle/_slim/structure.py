"""A model as groups of channels that can be removed, and what it costs with fewer of them."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from treadle import _nest
from treadle._slim.plan import Measure
from treadle._slim.tracing import Axis, Tracer
from treadle._step.model_calls import Call, flops_of


def copy_of(model: nn.Module) -> nn.Module:
    """`deepcopy` refuses a tensor that is part of a graph, such as a feature that the last step left behind."""
    held = (own for layer in model.modules() for own in _nest.leaves(list(vars(layer).values())))
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf})


class Structure:
    """A unit is a set of channels that go or stay together. A group is the units that lie in the same layers."""

    def __init__(self, model: nn.Module, call: Call, *, trusts_sizes: bool = True) -> None:
        model = copy_of(model)  # training mode moves BatchNorm's statistics
        tracer = Tracer(model, trusts_sizes=trusts_sizes)
        with torch.no_grad():
            with tracer:
                tracer.pin(call.on(model.eval()), "")
                self.products = list(tracer.products)
                tracer.pin(call.on(model.train()), "")  # some heads run only in training
            total_flops = flops_of(lambda: call.on(model.eval()))
        pairs = np.concatenate([np.empty((2, 0), int), *map(np.stack, tracer.ties)], 1)
        self.count, unit_of = connected_components(
            coo_array((np.ones(pairs.shape[1], bool), pairs), (tracer.count,) * 2), directed=False
        )
        self.units = {axis: unit_of[numbers] for axis, numbers in tracer.axes.items()}
        """The unit at each place along a tensor's dimension."""
        pins = [(unit_of[numbers], reason) for numbers, reason in tracer.pins]
        pins += [(own, tracer.misused[name]) for (name, _), own in self.units.items() if name in tracer.misused]
        self.obstacles = [reason for reason, _ in Counter(r for _, r in pins if r).most_common()]
        """The operations that pin channels."""
        self.groups = _groups(self.units, {int(unit) for own, _ in pins for unit in own})
        self.sizes = np.array([len(group) for group in self.groups], int)
        group_of = np.full(self.count, len(self.groups))
        for number, group in enumerate(self.groups):
            group_of[group] = number
        self._shares = {
            axis: np.bincount(group_of[own], minlength=len(self.groups) + 1)[:-1] / self.sizes / len(own)
            for axis, own in self.units.items()
        }
        self.inner = [axis for axis, shares in self._shares.items() if shares.any()]
        """The dimensions that can lose anything."""
        counts = {name: own.numel() for name, own in [*model.named_parameters(), *model.named_buffers()]}
        outputs = [(own.weight, int(own.reads == 0)) for own in self.products]
        flops = [(own.flops * counts[own.weight], self._axes_of(own.weight)) for own in self.products]
        self._terms: dict[str, list[tuple[float, list[Axis]]]] = {
            "flops": [*flops, (total_flops - sum(size for size, _ in flops), [])],
            "parameters": [(counts[name], self._axes_of(name)) for name, _ in model.named_parameters()],
            "channels": [(len(self.units[axis]), [axis]) for axis in outputs],
        }

    def cost(self, measure: Measure, widths: np.ndarray) -> Any:
        """As a share of the whole model's, with these units left in each group. `widths` may be a stack of such."""
        terms, lost = self._terms[measure], self.sizes - widths
        left = sum(size * math.prod(1 - lost @ self._shares[axis] for axis in axes) for size, axes in terms)
        return left / sum(size for size, _ in terms)

    def places(self, kept: np.ndarray) -> dict[Axis, np.ndarray]:
        """What stays, along each dimension that loses anything."""
        return {axis: np.flatnonzero(kept[own]) for axis, own in self.units.items() if not kept[own].all()}

    def _axes_of(self, name: str) -> list[Axis]:
        return [(name, dim) for dim in range(5) if (name, dim) in self.units]


def _groups(units: Mapping[Axis, np.ndarray], pinned: set[int]) -> list[np.ndarray]:
    homes: dict[int, list[int]] = defaultdict(list)
    for number, own in enumerate(units.values()):
        for unit in own.tolist():
            homes[unit].append(number)
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for unit, home in homes.items():
        if unit not in pinned:
            groups[tuple(home)].append(unit)
    return [np.array(group) for group in groups.values()]
