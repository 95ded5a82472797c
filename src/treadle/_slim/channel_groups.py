"""A model as groups of channels that can be pruned, and its FLOPs, parameters and channels with fewer of them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import nn

from treadle._slim.model_copy import copy_model
from treadle._slim.plan import Measure
from treadle._slim.tracing import Axis, ChannelTracer
from treadle._step.model_calls import ModelCall, count_flops

KeptIndices = Mapping[Axis, np.ndarray]
"""The indices that remain along each axis that is pruned."""

_MAX_WEIGHT_DIMS = 5  # those of a 3D convolution


class _CostTerm(NamedTuple):
    """A part of the model's cost, which shrinks in proportion to each of its axes."""

    full_cost: float
    axes: list[Axis]


class ChannelGroups:
    """The prunable channels of a model, found by tracing one call of it.

    A unit is a set of tied channels, which go or stay together, such as an attention head. A group is the prunable
    units that lie in the same layers, and its width is its number of units.
    """

    def __init__(self, model: nn.Module, call: ModelCall, *, trusts_sizes: bool = True) -> None:
        model = copy_model(model)  # training mode moves BatchNorm's statistics
        tracer = ChannelTracer(model, trusts_sizes=trusts_sizes)
        with torch.no_grad():
            with tracer:
                tracer.pin(call.run_on(model.eval()), "")
                self.weight_uses = list(tracer.weight_uses)
                self._attention_flops = list(tracer.attention_flops)
                tracer.pin(call.run_on(model.train()), "")  # some heads run only in training
            total_flops = _flops_row_by_row(model.eval(), call)

        self.num_units, unit_of_channel = _tied_components(tracer)
        self.units = {axis: unit_of_channel[ids] for axis, ids in tracer.ids_by_axis.items()}
        """The unit at each index along each axis."""

        pins = [(unit_of_channel[ids], reason) for ids, reason in tracer.pins]
        for (name, _), units in self.units.items():
            if name in tracer.pinned_tensors:
                pins.append((units, tracer.pinned_tensors[name]))
        reason_counts = Counter(reason for _, reason in pins if reason)
        self.pinning_ops = [reason for reason, _ in reason_counts.most_common()]
        """The operations that keep channels from being pruned, the most frequent first."""

        pinned_units = {int(unit) for units, _ in pins for unit in units}
        self.groups = _group_units(self.units, pinned_units)
        self.widths = np.array([len(group) for group in self.groups], int)
        self.has_heads = np.isin([group[0] for group in self.groups], unit_of_channel[tracer.head_ids])
        """Whether each group's units are attention heads."""
        self._fraction_per_unit = self._fractions_per_unit()
        self.prunable_axes = [axis for axis, fractions in self._fraction_per_unit.items() if fractions.any()]
        self._cost_terms = self._cost_terms_of(model, total_flops)

    def cost(self, measure: Measure, widths: np.ndarray) -> Any:
        """Return the cost with these widths of the groups, as a fraction of the whole model's.

        `widths` of shape (groups,) gives one number, and of shape (candidates, groups) an array.
        """
        terms = self._cost_terms[measure]
        num_removed = self.widths - widths
        remaining = sum(
            term.full_cost * math.prod(1 - num_removed @ self._fraction_per_unit[axis] for axis in term.axes)
            for term in terms
        )
        return remaining / sum(term.full_cost for term in terms)

    def kept_indices(self, keep_mask: np.ndarray) -> KeptIndices:
        """Return the indices that remain along each axis that loses any, given whether each unit stays."""
        return {
            axis: np.flatnonzero(keep_mask[units]) for axis, units in self.units.items() if not keep_mask[units].all()
        }

    def _fractions_per_unit(self) -> dict[Axis, np.ndarray]:
        """Return, for each axis, the fraction of its length that goes with one unit of each group."""
        num_groups = len(self.groups)
        group_of_unit = np.full(self.num_units, num_groups)  # pinned units get an extra group
        for index, group in enumerate(self.groups):
            group_of_unit[group] = index
        fractions = {}
        for axis, units in self.units.items():
            indices_per_group = np.bincount(group_of_unit[units], minlength=num_groups + 1)[:-1]
            fractions[axis] = indices_per_group / self.widths / len(units)
        return fractions

    def _cost_terms_of(self, model: nn.Module, total_flops: int) -> dict[Measure, list[_CostTerm]]:
        numels = {name: tensor.numel() for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
        flops = [
            _CostTerm(use.flops_per_element * numels[use.weight_name], self._axes_of(use.weight_name))
            for use in self.weight_uses
        ]
        flops += [_CostTerm(count, [axis]) for axis, count in self._attention_flops]
        other_flops = total_flops - sum(term.full_cost for term in flops)
        return {
            "flops": [*flops, _CostTerm(other_flops, [])],
            "parameters": [_CostTerm(numels[name], self._axes_of(name)) for name, _ in model.named_parameters()],
            "channels": [_CostTerm(len(self.units[use.output_axis]), [use.output_axis]) for use in self.weight_uses],
        }

    def _axes_of(self, name: str) -> list[Axis]:
        return [(name, dim) for dim in range(_MAX_WEIGHT_DIMS) if (name, dim) in self.units]


def _flops_row_by_row(model: nn.Module, call: ModelCall) -> int:
    """Return a call's FLOPs. Work that a batch shares, as on position embeddings, counts for each of its samples.

    That is how the cost of one sample is reported, which must meet the budget.
    """
    flops = count_flops(lambda: call.run_on(model))
    single, is_accepted = call.resized_if_accepted(1, model)
    if not is_accepted:
        return flops
    return max(flops, call.num_rows() * count_flops(lambda: single.run_on(model)))


def _tied_components(tracer: ChannelTracer) -> tuple[int, np.ndarray]:
    """Return the number of units and each channel's unit: the connected components of the graph of ties."""
    edges = np.concatenate([np.empty((2, 0), int), *map(np.stack, tracer.ties)], 1)
    graph = coo_array((np.ones(edges.shape[1], bool), edges), (tracer.num_channels, tracer.num_channels))
    return connected_components(graph, directed=False)


def _group_units(units_by_axis: Mapping[Axis, np.ndarray], pinned_units: set[int]) -> list[np.ndarray]:
    """Group the units that are not pinned by the axes that they lie along."""
    axes_by_unit: dict[int, list[int]] = defaultdict(list)
    for axis_index, units in enumerate(units_by_axis.values()):
        for unit in units.tolist():
            axes_by_unit[unit].append(axis_index)
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for unit, axes in axes_by_unit.items():
        if unit not in pinned_units:
            groups[tuple(axes)].append(unit)
    return [np.array(group) for group in groups.values()]
