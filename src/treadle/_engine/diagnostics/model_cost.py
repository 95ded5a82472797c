"""What a model costs: its parameters, and the FLOPs of its forward pass."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from treadle import _nest, _seeding
from treadle._data.batch import Batch
from treadle._run.text import amount
from treadle._step.model_calls import Call, flops_of, keeping_attributes, keeping_calls, sample_latencies
from treadle._step.strategy import Strategy


@contextmanager
def measuring(strategy: Strategy, batch: Batch, report: Callable[[dict[str, Any], str], None]) -> Iterator[None]:
    """Around a real step. The model's first call is repeated afterwards, so the objective runs no extra time."""
    objective, model, part = strategy.objective, strategy.objective.model, batch.parts[0]
    calls: list[Call] = []
    with nullcontext() if objective.is_compiled else keeping_calls(model, calls.append):  # it would compile the hook
        yield
    cost: dict[str, Any] = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
    }
    with (
        strategy.scoring(),
        suppress(Exception),  # a figure for the eye must not cost a run
        warnings.catch_warnings(action="ignore"),
        torch.compiler.set_stance("force_eager"),
        _seeding.preserved(objective.device),
        objective.evaluating(),
        objective.leaving_no_trace(),
        keeping_attributes(objective),
        objective.autocast(),
    ):
        if objective.is_compiled:
            flops = flops_of(lambda: objective.result(_nest.to_device(part.data, objective.device)))
            cost["flops"] = flops // part.samples
        else:
            cost["flops"] = flops_of(lambda: calls[0].on(model.forward)) // part.samples
            cost["latency_s"] = sample_latencies([model.forward], calls[0], part.samples, seconds=0)[0]
    processes = f" in {strategy.world.size} processes" if strategy.world.size > 1 else ""
    report(cost, f"{type(model).__name__} on {objective.device.type}{processes}: {_in_words(cost)}.")


def _in_words(cost: dict[str, Any]) -> str:
    text = f"{amount(cost['parameters'])} parameters"
    if cost["trained"] != cost["parameters"]:
        text += f" ({amount(cost['trained'])} trained)"
    return text + (f", {amount(cost['flops'])} FLOPs a sample" if cost.get("flops") else "")
