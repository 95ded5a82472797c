"""Mending a cut by least squares, before any training: from the input on, each layer is fitted to give what it gave
in the wide model, from the channels that it still has."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from treadle import _nest, _seeding
from treadle._slim.tracing import Axis
from treadle._step.model_calls import Call

_ROWS, _MOST_UNKNOWNS, _AT_ONCE = 24_000, 10_000, 16


@torch.no_grad()
def refit(narrow: nn.Module, wide: nn.Module, places: Mapping[Axis, np.ndarray], calls: Sequence[Call]) -> None:
    """All samples pass as one batch, so that a layer is fitted to what the mended ones before it give."""
    call = _joined(calls)
    targets: dict[str, Tensor] = {}
    tensors: dict[str, str] = {}
    uses: Counter[str] = Counter()
    first_names = {id(own): name for name, own in [*wide.named_parameters(), *wide.named_buffers()]}  # some are tied

    def record(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        is_norm = isinstance(layer, _BatchNorm)
        own = _channel_means(inputs[0])[None] if is_norm else _rows(output, layer)
        kept = places.get((tensor := first_names[id(layer.running_mean if is_norm else layer.weight)], 0))
        targets[name], tensors[name] = own if kept is None else own[:, kept], tensor
        uses[tensor] += 1

    def mend(name: str, layer: Any, inputs: Any) -> None:
        if uses[tensors.get(name, "")] != 1:  # one use would be fitted at the cost of the others
            return
        if isinstance(layer, _BatchNorm):
            layer.get_buffer("running_mean").add_(_channel_means(inputs[0]) - targets.pop(name)[0])
        else:
            _solve(layer, _patches(inputs[0], layer), targets.pop(name))

    _run(wide, call, lambda name, layer: layer.register_forward_hook(partial(record, name)))
    _run(narrow, call, lambda name, layer: layer.register_forward_pre_hook(partial(mend, name)))


def _run(model: nn.Module, call: Call, hook: Callable[[str, nn.Module], Any]) -> None:
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            is_norm = isinstance(layer, _BatchNorm) and layer.track_running_stats
            if is_norm or (_is_plain(layer) and "weight" in layer._parameters):
                hooks.enter_context(hook(name, layer))
        call.on(model.eval())


def _is_plain(layer: Any) -> bool:
    if type(layer).forward is nn.Conv2d.forward:
        return layer.groups == 1 and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
    return type(layer).forward is nn.Linear.forward


def _solve(layer: Any, inputs: Tensor, targets: Tensor) -> None:
    """Ridge regression towards the present weights, the stronger the fewer rows there are for each unknown."""
    if inputs.shape[1] > _MOST_UNKNOWNS or len(inputs) != len(targets):
        return
    weight, mean = layer.weight.flatten(1).float(), inputs.mean(0)
    inputs = inputs - mean
    gram = inputs.T @ inputs
    gram.diagonal().add_(gram.diagonal().mean() * max(0.01, 0.3 * len(gram) / len(inputs)))
    factor, has_failed = torch.linalg.cholesky_ex(gram)
    errors = inputs.T @ (targets - targets.mean(0) - inputs @ weight.T)
    if errors.is_mps:  # torch 2.11 has no `cholesky_solve` there
        errors, factor = errors.cpu(), factor.cpu()
    weight = weight + torch.cholesky_solve(errors, factor).T.to(weight.device)
    if has_failed or not weight.isfinite().all():
        return
    layer.weight.copy_(weight.view(layer.weight.shape))
    if layer.bias is not None:  # without one, the BatchNorm that follows takes up the offset
        layer.bias.copy_(targets.mean(0) - weight @ mean)


def _patches(inputs: Tensor, layer: Any) -> Tensor:
    """What the layer's weights meet at the places that `_rows` picks."""
    if isinstance(layer, nn.Linear):
        return _rows(inputs, layer)
    window = layer.kernel_size, layer.dilation, layer.padding, layer.stride
    parts = (nn.functional.unfold(part, *window).mT for part in inputs.split(_AT_ONCE))
    return torch.cat([_picked(part, len(inputs)) for part in parts])


def _rows(values: Tensor, layer: nn.Module) -> Tensor:
    values = values if isinstance(layer, nn.Linear) else values.movedim(1, -1)
    return _picked(values.reshape(len(values), -1, values.shape[-1]), len(values))


def _picked(values: Tensor, samples: int) -> Tensor:
    """From (samples, places, channels), the same scattered places of each sample, as rows."""
    places = _seeding.permutation(values.shape[1], (0, "refit"))[: max(_ROWS // samples, 1)]
    return values[:, torch.from_numpy(places)].flatten(0, 1).float()


def _channel_means(values: Tensor) -> Tensor:
    return values.mean([0, *range(2, values.ndim)])


def _joined(calls: Sequence[Call]) -> Call:
    """Those that are like the first, as one."""

    def form(call: Call) -> list[Any]:
        return [own.shape[1:] if isinstance(own, Tensor) and own.ndim else id(own) for own in _nest.leaves(call)]

    columns = zip(*(_nest.leaves(call) for call in calls if form(call) == form(calls[0])), strict=True)
    joined = (torch.cat(own) if isinstance(own[0], Tensor) and own[0].ndim else own[0] for own in columns)
    return _nest.map_leaves(lambda _: next(joined), calls[0])
