"""Channel pruning: checking that a model can be pruned, choosing the channels to keep, building the narrow model."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._checkpoint.widths import replace_tensors
from treadle._slim.channel_groups import ChannelGroups, KeptIndices
from treadle._slim.model_copy import copy_model
from treadle._slim.plan import SlimPlan
from treadle._step.model_calls import ModelCall
from treadle.errors import SettingError

_MEASURE_NAMES = {"flops": "FLOPs", "parameters": "parameters", "channels": "channels"}


def prunable_channels(
    model: nn.Module, call: ModelCall, plan: SlimPlan, run_objective: Callable[[nn.Module], object] = lambda _: None
) -> ChannelGroups:
    """Return the model's channel groups, once a trial pruning has confirmed them.

    Raise a `SettingError` with the reason if the trial fails, or if the budget cannot be met.

    Args:
        model: the model to prune. It is left as it is.
        call: the arguments to trace it with.
        plan: holds the budget.
        run_objective: runs a model as training will, which may be more than calling it.
    """
    for trusts_sizes in (True, False):
        channels = ChannelGroups(model, call, trusts_sizes=trusts_sizes)
        min_widths = _min_widths(channels)
        min_cost = channels.cost(plan.measure, min_widths) if channels.groups else 1
        if min_cost > plan.share:
            raise _unreachable_budget_error(model, channels, plan, min_cost)
        keep_mask = _keep_first(channels.groups, min_widths, channels.num_units)
        failure = _try_pruning(model, channels, call, keep_mask, run_objective)
        if not failure:
            return channels
    raise SettingError(
        f"{type(model).__name__} cannot be slimmed: its code or its objective seems to rely on a fixed number of "
        f"channels. With fewer, {failure}"
    )


def choose_units(channels: ChannelGroups, importance: np.ndarray, plan: SlimPlan) -> np.ndarray:
    """Return whether each unit stays.

    Until the budget is met, the next block of units to go is the one with the least importance for what it saves.
    """
    rankings = [group[np.argsort(-importance[group], kind="stable")] for group in channels.groups]
    min_widths = _min_widths(channels)
    block_sizes = _block_sizes(channels)
    widths = channels.widths
    while (cost := channels.cost(plan.measure, widths)) > plan.share:
        next_widths = np.maximum((widths - 1) // block_sizes * block_sizes, min_widths)
        candidates = np.where(np.eye(len(widths), dtype=bool), next_widths, widths)  # row i narrows only group i
        savings = np.maximum(cost - channels.cost(plan.measure, candidates), 1e-12)
        lost_importance = [
            importance[ranking[next_width:width]].sum()
            for ranking, next_width, width in zip(rankings, next_widths, widths, strict=True)
        ]
        loss_per_saving = lost_importance / savings
        narrowable_groups = np.flatnonzero(next_widths < widths)
        widths = candidates[min(narrowable_groups, key=loss_per_saving.__getitem__)]
    return _keep_first(rankings, widths, channels.num_units)


def pruned_copy(model: nn.Module, kept_indices: KeptIndices) -> nn.Module:
    """Return a copy of the model whose tensors have only these indices."""
    model = copy_model(model)
    tensors: dict[str, Tensor] = dict([*model.named_parameters(), *model.named_buffers()])
    for (name, dim), indices in kept_indices.items():
        tensors[name] = tensors[name].index_select(dim, torch.from_numpy(indices).to(tensors[name].device))
    replace_tensors(model, {name: tensors[name] for name, _ in kept_indices})
    return model


def _block_sizes(channels: ChannelGroups) -> np.ndarray:
    """Kernels work on blocks of 8 or 16 channels, and a part of a block takes the time of a whole one."""
    channels_per_block = np.where(channels.widths >= 64, 16, 8)
    return np.where(channels.has_heads, 1, channels_per_block)


def _min_widths(channels: ChannelGroups) -> np.ndarray:
    """Return an eighth of each width, rounded up to whole blocks."""
    widths = channels.widths
    block_sizes = _block_sizes(channels)
    num_blocks = -(-widths // (8 * block_sizes))
    return np.minimum(widths, num_blocks * block_sizes)


def _keep_first(groups: list[np.ndarray], widths: np.ndarray, num_units: int) -> np.ndarray:
    """Return whether each unit stays, if each group keeps as many of its first units as `widths` says."""
    keep_mask = np.ones(num_units, bool)
    for units, width in zip(groups, widths, strict=True):
        keep_mask[units[width:]] = False
    return keep_mask


def _unreachable_budget_error(
    model: nn.Module, channels: ChannelGroups, plan: SlimPlan, min_cost: float
) -> SettingError:
    extent = f"to less than {min_cost:.0%} of its {_MEASURE_NAMES[plan.measure]}" if min_cost < 1 else "at all"
    message = (
        f"{type(model).__name__} cannot be slimmed {extent}. Only attention heads and the inner channels of "
        "convolutions and linear layers can go. A layer keeps an eighth of them, and at least one head or 8 channels."
    )
    if channels.pinning_ops:
        message += f" Channels that go through {', '.join(channels.pinning_ops)} must stay."
    return SettingError(message)


@torch.no_grad()
def _try_pruning(
    model: nn.Module,
    channels: ChannelGroups,
    call: ModelCall,
    keep_mask: np.ndarray,
    run_objective: Callable[[nn.Module], object],
) -> str | None:
    """Return what goes wrong when a copy of the model is pruned, or None.

    The narrow model must give what the wide one gives when no layer reads the pruned channels.
    """
    masked = _masked_copy(model, channels, keep_mask)
    try:
        narrow = pruned_copy(model, channels.kept_indices(keep_mask))
        outputs = _nest.leaves(call.run_on(narrow.eval()))
        call.run_on(narrow.train())
        run_objective(narrow)
        for output, expected in zip(outputs, _nest.leaves(call.run_on(masked)), strict=True):
            is_comparable = isinstance(expected, Tensor) and expected.is_floating_point() and expected.numel()
            if is_comparable and not _is_close(output, expected):
                return "its output is not what is left of the wide one's."
    except Exception as error:  # the model's own code, which may raise anything
        return f"it fails with {type(error).__name__}: {error}"
    return None


def _masked_copy(model: nn.Module, channels: ChannelGroups, keep_mask: np.ndarray) -> nn.Module:
    """Return a copy of full width, with zeros in the weights that read the pruned channels."""
    masked = copy_model(model).eval()
    for use in channels.weight_uses:
        if use.input_axis in channels.units:
            name, dim = use.input_axis
            is_pruned = ~keep_mask[channels.units[use.input_axis]]
            masked.get_parameter(name).transpose(0, dim)[torch.from_numpy(is_pruned)] = 0
    return masked


def _is_close(output: Tensor, expected: Tensor) -> bool:
    relative_tolerance = 1e-2 if expected.is_cuda else 1e-4  # a GPU multiplies in TF32
    tolerance = relative_tolerance * expected.nan_to_num(0, 0, 0).abs().max().item() + 1e-6
    return output.shape == expected.shape and output.allclose(expected, rtol=0, atol=tolerance, equal_nan=True)
