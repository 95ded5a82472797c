"""What a model costs: its parameters, and the FLOPs of its forward pass."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from treadle import _nest, _seeding
from treadle._data.batch import Batch
from treadle._engine.parallel import Parallel
from treadle._latency import latencies
from treadle._run.text import amount


@contextmanager
def measuring(parallel: Parallel, batch: Batch, report: Callable[[dict[str, Any], str], None]) -> Iterator[None]:
    """Around a real step. The model's first call is repeated afterwards, so the objective runs no extra time."""
    objective, model, part = parallel.objective, parallel.objective.model, batch.parts[0]
    calls: list[Callable[[], Any]] = []
    if objective.is_compiled:  # a hook would be compiled into it
        calls.append(lambda: objective.result(_nest.to_device(part.data, objective.device)))
        yield
    else:
        with model.register_forward_pre_hook(
            lambda _, args, kwargs: calls.append(_kept_call(model, args, kwargs)), with_kwargs=True
        ):
            yield
    cost: dict[str, Any] = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
    }
    with (
        parallel.scoring(),
        suppress(Exception),  # a figure for the eye must not cost a run
        warnings.catch_warnings(action="ignore"),
        torch.compiler.set_stance("force_eager"),
        _seeding.preserved(objective.device),
        objective.evaluating(),
        objective.leaving_no_trace(),
        _keeping_attributes(objective),
        objective.autocast(),
    ):
        with _unfused(), FlopCounterMode(display=False) as counter:
            calls[0]()
        cost["flops"] = counter.get_total_flops() // part.samples
        if not objective.is_compiled:
            cost["latency_s"] = _latency(calls[0], part.samples)
    processes = f" in {parallel.world.size} processes" if parallel.world.size > 1 else ""
    report(cost, f"{type(model).__name__} on {objective.device.type}{processes}: {_in_words(cost)}.")


def _kept_call(model: nn.Module, args: Any, kwargs: Any) -> Callable[[], Any]:
    """On copies, since a model may change its input in place."""
    args, kwargs = _nest.map_tensors(lambda own: own.detach().clone(), (args, kwargs))
    return partial(model.forward, *args, **kwargs)


@contextmanager
def _keeping_attributes(model: nn.Module) -> Iterator[None]:
    """A model may count its calls, or keep a hidden state between them."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [own for held in holders for own in held.values() if type(own) in (list, dict)]
    copies = [own.copy() for own in holders]
    try:
        yield
    finally:
        for own, before in zip(holders, copies, strict=True):
            own.clear()
            own.update(before) if isinstance(own, dict) else own.extend(before)


@contextmanager
def _unfused() -> Iterator[None]:
    """Torch cannot count within its fused kernels for transformer layers and LSTMs."""
    backends: Any = torch.backends
    before = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mha.set_fastpath_enabled(False)
    backends.mkldnn.enabled = backends.cudnn.enabled = False
    try:
        yield
    finally:
        backends.mha.set_fastpath_enabled(before[0])
        backends.mkldnn.enabled, backends.cudnn.enabled = before[1:]


def _latency(call: Any, samples: int) -> float:
    """Of the first sample alone."""
    args, kwargs = _nest.map_tensors(
        lambda own: own[:1] if own.ndim and len(own) == samples else own, (call.args, call.keywords)
    )

    def run() -> None:
        _nest.map_tensors(Tensor.cpu, _nest.leaves(call.func(*args, **kwargs))[:1])  # waits for a GPU

    return latencies([run], seconds=0)[0]


def _in_words(cost: dict[str, Any]) -> str:
    text = f"{amount(cost['parameters'])} parameters"
    if cost["trained"] != cost["parameters"]:
        text += f" ({amount(cost['trained'])} trained)"
    return text + (f", {amount(cost['flops'])} FLOPs a sample" if cost.get("flops") else "")
