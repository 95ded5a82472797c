"""Choosing the channels to keep, and building the narrow model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._checkpoint.widths import replace_tensors
from treadle._slim.plan import SlimPlan
from treadle._slim.structure import Structure, copy_of
from treadle._slim.tracing import Axis
from treadle._step.model_calls import Call
from treadle.errors import SettingError

_NAMES = {"flops": "FLOPs", "parameters": "parameters", "channels": "channels"}


def workable_structure(
    model: nn.Module, call: Call, plan: SlimPlan, use: Callable[[nn.Module], Any] = lambda _: None
) -> Structure:
    """One that a trial cut has borne out, and that can meet the budget. Anything else is refused with its reason.

    `use` runs a model as training will, which may be more than calling it.
    """
    refusal = f"{type(model).__name__} cannot be slimmed"
    for trusts_sizes in (True, False):
        structure = Structure(model, call, trusts_sizes=trusts_sizes)
        floors = _floors(structure.sizes)
        least = structure.cost(plan.measure, floors) if structure.groups else 1
        if least > plan.share:
            ties = f" Channels that go through {', '.join(structure.obstacles)} must stay." * bool(structure.obstacles)
            reach = f"to less than {least:.0%} of its {_NAMES[plan.measure]}" if least < 1 else "at all"
            raise SettingError(
                f"{refusal} {reach}. Only the inner channels of convolutions and linear layers can go, and a layer "
                f"keeps an eighth of them, or 8.{ties}"
            )
        fault = _fault(model, structure, call, _first(structure.groups, floors, structure.count), use)
        if not fault:
            return structure
    raise SettingError(
        f"{refusal}: its code or its objective seems to rely on a fixed number of channels. With fewer, {fault}"
    )


def choose(structure: Structure, harm: np.ndarray, plan: SlimPlan) -> np.ndarray:
    """Of each unit, whether it stays. The next to go are always those that do the least harm for what they save."""
    orders = [group[np.argsort(-harm[group], kind="stable")] for group in structure.groups]
    widths, floors, steps = structure.sizes, _floors(structure.sizes), _steps(structure.sizes)
    while (cost := structure.cost(plan.measure, widths)) > plan.share:
        below = np.maximum((widths - 1) // steps * steps, floors)
        options = np.where(np.eye(len(widths), dtype=bool), below, widths)
        saved = np.maximum(cost - structure.cost(plan.measure, options), 1e-12)
        prices = [harm[order[low:high]].sum() for order, low, high in zip(orders, below, widths, strict=True)] / saved
        widths = options[min(np.flatnonzero(below < widths), key=prices.__getitem__)]
    return _first(orders, widths, structure.count)


def narrowed(model: nn.Module, places: Mapping[Axis, np.ndarray]) -> nn.Module:
    """A copy with only these places of its tensors."""
    model = copy_of(model)
    tensors: dict[str, Tensor] = dict([*model.named_parameters(), *model.named_buffers()])
    for (name, dim), own in places.items():
        tensors[name] = tensors[name].index_select(dim, torch.from_numpy(own).to(tensors[name].device))
    replace_tensors(model, {name: tensors[name] for name, _ in places})
    return model


def _steps(sizes: np.ndarray) -> np.ndarray:
    """Kernels work on blocks of 8 or 16 channels, and a part of a block takes the time of a whole one."""
    return np.where(sizes >= 64, 16, 8)


def _floors(sizes: np.ndarray) -> np.ndarray:
    return np.minimum(sizes, -(-sizes // (8 * _steps(sizes))) * _steps(sizes))


def _first(orders: list[np.ndarray], widths: np.ndarray, count: int) -> np.ndarray:
    kept = np.ones(count, bool)
    for order, width in zip(orders, widths, strict=True):
        kept[order[width:]] = False
    return kept


@torch.no_grad()
def _fault(
    model: nn.Module, structure: Structure, call: Call, kept: np.ndarray, use: Callable[[nn.Module], Any]
) -> str | None:
    """The narrow model must give what the wide one gives when no layer reads the channels that were cut."""
    masked = copy_of(model).eval()
    for product in structure.products:
        dim = 1 if product.reads is None else product.reads
        if (product.weight, dim) in structure.units:
            lost = ~kept[structure.units[product.weight, dim]]
            masked.get_parameter(product.weight).transpose(0, dim)[torch.from_numpy(lost)] = 0
    try:
        narrow = narrowed(model, structure.places(kept))
        found = _nest.leaves(call.on(narrow.eval()))
        call.on(narrow.train())
        use(narrow)
        for ours, theirs in zip(found, _nest.leaves(call.on(masked)), strict=True):
            if isinstance(theirs, Tensor) and theirs.is_floating_point() and theirs.numel():
                share = 1e-2 if theirs.is_cuda else 1e-4  # a GPU multiplies in TF32
                slack = share * theirs.nan_to_num(0, 0, 0).abs().max().item() + 1e-6
                if ours.shape != theirs.shape or not ours.allclose(theirs, 0, slack, equal_nan=True):
                    return "its output is not what is left of the wide one's."
    except Exception as error:  # the model's own code, which may raise anything
        return f"it fails with {type(error).__name__}: {error}"
    return None
