"""What a model costs: its parameters, and the FLOPs of its forward pass."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from treadle import _seeding
from treadle._data.batch import Batch
from treadle._engine.objective import Objective
from treadle._run.text import amount


@contextmanager
def measuring(objective: Objective, batch: Batch, report: Callable[[dict[str, Any], str], None]) -> Iterator[None]:
    """Around a real step. The model's first call is repeated afterwards; the objective runs no extra time."""
    model, calls = objective.model, []
    cost: dict[str, Any] = {}
    hook = model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True, prepend=True)
    try:
        yield
    finally:
        hook.remove()
    cost["parameters"] = sum(parameter.numel() for parameter in model.parameters())
    cost["trained"] = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    for args, kwargs in calls[:1]:
        with (
            suppress(Exception),  # a figure for the eye must not cost a run
            warnings.catch_warnings(action="ignore"),
            torch.compiler.set_stance("force_eager"),
            _seeding.preserved(objective.device),
            objective.evaluating(),
            objective.leaving_no_trace(),
            objective.autocast(),
            FlopCounterMode(display=False) as counter,
        ):
            model.forward(*args, **kwargs)
            cost["flops"] = counter.get_total_flops() // batch.parts[0].samples
    report(cost, f"{type(model).__name__} on {objective.device}: {_in_words(cost)}.")


def _in_words(cost: dict[str, Any]) -> str:
    text = f"{amount(cost['parameters'])} parameters"
    if cost["trained"] != cost["parameters"]:
        text += f" ({amount(cost['trained'])} trained)"
    return text + (f", {amount(cost['flops'])} FLOPs a sample" if cost.get("flops") else "")
