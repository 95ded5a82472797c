"""Repairing a pruned model by least squares, before any fine-tuning.

From the input on, each layer is fitted to give what it gave in the wide model, from the channels that it still has.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from treadle import _nest, _seeding
from treadle._slim.branch_refitting import BranchRefitter
from treadle._slim.channel_groups import KeptIndices
from treadle._slim.least_squares import MAX_ROWS, fit_ridge
from treadle._slim.transformer_blocks import TokenWeights, branches_of
from treadle._step.model_calls import ModelCall

_SAMPLES_PER_UNFOLD = 16


@torch.no_grad()
def refit(
    narrow: nn.Module,
    wide: nn.Module,
    kept_indices: KeptIndices,
    calls: Sequence[ModelCall],
    token_weights: TokenWeights | None = None,
    scratch_folder: Path | None = None,
) -> None:
    """Refit the weights and the BatchNorm means of `narrow`, in place.

    All samples pass as one batch, so that a layer is fitted to what the refitted ones before it give. A transformer's
    targets go to files in `scratch_folder`. They have no names, so a kill leaves none behind.
    """
    with ExitStack() as files:
        refitters = []
        for branch in branches_of(wide):
            file = files.enter_context(tempfile.TemporaryFile(dir=scratch_folder))
            refitters.append(BranchRefitter(branch, kept_indices, token_weights or TokenWeights(), file))
        _refit_layers(narrow, wide, kept_indices, _concatenate_calls(calls), refitters)


def _refit_layers(
    narrow: nn.Module, wide: nn.Module, kept_indices: KeptIndices, call: ModelCall, refitters: Sequence[BranchRefitter]
) -> None:
    """Record the targets in a pass of the wide model, and fit the layers in one of the narrow model."""
    in_branches = {name for refitter in refitters for name in refitter.branch}
    targets: dict[str, Tensor] = {}
    tensor_name_of_layer: dict[str, str] = {}
    num_uses: Counter[str] = Counter()
    # A tied tensor goes by the first of its names.
    tensor_names = {id(tensor): name for name, tensor in [*wide.named_parameters(), *wide.named_buffers()]}

    def record_target(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if name in in_branches:
            return
        if isinstance(layer, _BatchNorm):
            target = _channel_means(inputs[0])[None]
            tensor_name = tensor_names[id(layer.running_mean)]
        else:
            target = _sampled_rows(output, layer)
            tensor_name = tensor_names[id(layer.weight)]
        kept_outputs = kept_indices.get((tensor_name, 0))
        targets[name] = target if kept_outputs is None else target[:, kept_outputs]
        tensor_name_of_layer[name] = tensor_name
        num_uses[tensor_name] += 1

    def refit_layer(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if name not in tensor_name_of_layer:  # it did not run in the wide model, or has a refitter
            return
        if num_uses[tensor_name_of_layer[name]] > 1:  # one use would be fitted at the cost of the others
            return
        if isinstance(layer, _BatchNorm):
            layer.get_buffer("running_mean").add_(_channel_means(inputs[0]) - targets.pop(name)[0])
        else:
            fit_ridge(layer, _sampled_patches(inputs[0], layer), targets.pop(name))

    with ExitStack() as hooks:
        for refitter in refitters:
            hooks.enter_context(refitter.recording(wide))
        _run_with_hooks(wide, call, lambda name, layer: layer.register_forward_hook(partial(record_target, name)))
    with ExitStack() as hooks:
        for refitter in refitters:
            hooks.enter_context(refitter.fitting(narrow))
        _run_with_hooks(narrow, call, lambda name, layer: layer.register_forward_pre_hook(partial(refit_layer, name)))


def _run_with_hooks(model: nn.Module, call: ModelCall, add_hook: Callable[[str, nn.Module], RemovableHandle]) -> None:
    """Run the model in evaluation mode, with a hook on each layer that can be refitted."""
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            has_running_mean = isinstance(layer, _BatchNorm) and layer.track_running_stats
            if has_running_mean or (_is_plain_linear_map(layer) and "weight" in layer._parameters):
                hooks.enter_context(add_hook(name, layer))
        call.run_on(model.eval())


def _is_plain_linear_map(layer: Any) -> bool:
    """Return whether it is a linear layer, or a 2D convolution that `unfold` can turn into one."""
    if type(layer).forward is nn.Conv2d.forward:
        return layer.groups == 1 and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
    return type(layer).forward is nn.Linear.forward


def _sampled_patches(inputs: Tensor, layer: Any) -> Tensor:
    """Return what the layer's weights meet at the positions that `_sampled_rows` picks, as (rows, unknowns)."""
    if isinstance(layer, nn.Linear):
        return _sampled_rows(inputs, layer)
    rows = []
    for chunk in inputs.split(_SAMPLES_PER_UNFOLD):
        patches = nn.functional.unfold(chunk, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
        rows.append(_sample_positions(patches, len(inputs)))
    return torch.cat(rows)


def _sampled_rows(values: Tensor, layer: nn.Module) -> Tensor:
    """Return some positions of a layer's input or output, as (rows, channels)."""
    if not isinstance(layer, nn.Linear):
        values = values.movedim(1, -1)
    return _sample_positions(values.reshape(len(values), -1, values.shape[-1]), len(values))


def _sample_positions(values: Tensor, total_samples: int) -> Tensor:
    """From (samples, positions, channels), return the same scattered positions of each sample, as rows."""
    positions_per_sample = max(MAX_ROWS // total_samples, 1)
    positions = _seeding.permutation(values.shape[1], (0, "refit"))[:positions_per_sample]
    return values[:, torch.from_numpy(positions)].flatten(0, 1).float()


def _channel_means(values: Tensor) -> Tensor:
    return values.float().mean([0, *range(2, values.ndim)])


def _concatenate_calls(calls: Sequence[ModelCall]) -> ModelCall:
    """Return one call with the samples of all those whose shapes and other arguments match the first's."""
    signature = _signature(calls[0])
    matching = [_nest.leaves(call) for call in calls if _signature(call) == signature]
    columns = zip(*matching, strict=True)
    joined = (torch.cat(column) if _has_samples(column[0]) else column[0] for column in columns)
    return _nest.map_leaves(lambda _: next(joined), calls[0])


def _signature(call: ModelCall) -> list[object]:
    return [leaf.shape[1:] if _has_samples(leaf) else id(leaf) for leaf in _nest.leaves(call)]


def _has_samples(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0
