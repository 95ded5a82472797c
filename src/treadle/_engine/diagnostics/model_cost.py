"""What a model costs: its number of parameters, and the FLOPs and the latency of its forward pass."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import NotRequired, TypedDict

import torch

from treadle import _nest, _seeding
from treadle._data.batch import Batch, MicroBatch
from treadle._engine.diagnostics.tokens import contains_embedding, num_tokens
from treadle._engine.run_record import RunRecord
from treadle._run.text import format_amount
from treadle._step.model_calls import (
    Model,
    ModelCall,
    count_flops,
    per_sample_latencies,
    recording_calls,
    restoring_attributes,
)
from treadle._step.strategy import Strategy

_MANY_PARAMETERS = 5_000_000


class ModelCost(TypedDict):
    """The entry `model` of `run.json`. FLOPs and latency are for one sample, and absent if measuring failed."""

    parameters: int
    trained: int
    flops: NotRequired[int]
    latency_s: NotRequired[float]
    tokens: NotRequired[float]
    """The length of the sample that was measured, if the batch holds tokens."""
    flops_of_all_calls: NotRequired[int]
    """Only if the objective calls the model more than once, as for two views of an image."""


@contextmanager
def measuring_model_cost(strategy: Strategy, batch: Batch, record: RunRecord) -> Iterator[None]:
    """Watch a real step, and then measure and record the model's cost.

    It repeats the step's first call of the model, so that the objective runs no extra time.
    """
    objective = strategy.objective
    model = objective.model
    calls: list[ModelCall] = []
    with nullcontext() if objective.is_compiled else recording_calls(model, calls.append):  # it would compile the hook
        yield
    cost: ModelCost = {
        "parameters": sum(param.numel() for param in model.parameters()),
        "trained": sum(param.numel() for param in model.parameters() if param.requires_grad),
    }
    micro_batch = batch.micro_batches[0]
    if micro_batch.samples and (tokens := num_tokens(micro_batch.data, has_embedding=contains_embedding(model))):
        cost["tokens"] = tokens / micro_batch.samples
    _measure_forward_pass(cost, strategy, micro_batch, calls[: max(len(calls) // len(batch.micro_batches), 1)])
    processes = f" in {strategy.world.size} processes" if strategy.world.size > 1 else ""
    record.note_model_cost(cost, f"{type(model).__name__} on {objective.device.type}{processes}: {_summary(cost)}.")


def _measure_forward_pass(cost: ModelCost, strategy: Strategy, micro_batch: MicroBatch, calls: list[ModelCall]) -> None:
    """Add the FLOPs and the latency to `cost`, as far as they can be measured, and leave no trace in the run.

    `calls` are the model's calls for `micro_batch`.
    """
    objective = strategy.objective
    forward = objective.model.forward
    with (
        strategy.evaluation_context(),
        suppress(Exception),  # a number that is only for reading must not cost a run
        warnings.catch_warnings(action="ignore"),
        torch.compiler.set_stance("force_eager"),
        _seeding.preserving_rng(objective.device),
        objective.evaluating(),
        objective.no_grad_restoring_buffers(),
        restoring_attributes(objective),
        objective.autocast(),
    ):
        if objective.is_compiled:
            flops = count_flops(
                lambda: objective.call_model_and_loss(_nest.to_device(micro_batch.data, objective.device))
            )
            cost["flops"] = flops // micro_batch.samples
        else:
            cost["flops"] = _flops_of_a_sample(forward, calls[0], micro_batch.samples, cost["parameters"])
            if not strategy.is_sharded:  # it would be the time of the gathers
                cost["latency_s"] = per_sample_latencies([forward], calls[0], micro_batch.samples, seconds=0)[0]
            if len(calls) > 1:
                flops = sum(count_flops(partial(call.run_on, forward)) for call in calls)
                cost["flops_of_all_calls"] = flops // micro_batch.samples


def _flops_of_a_sample(forward: Model, call: ModelCall, samples: int, num_parameters: int) -> int:
    """A large model is run on one sample if it can be, since counting is slow."""
    if num_parameters >= _MANY_PARAMETERS and call.num_rows() == samples:
        with suppress(Exception):
            return count_flops(partial(call.with_num_rows(1).run_on, forward))
    return count_flops(partial(call.run_on, forward)) // samples


def _summary(cost: ModelCost) -> str:
    text = f"{format_amount(cost['parameters'])} parameters"
    if cost["trained"] != cost["parameters"]:
        text += f" ({format_amount(cost['trained'])} trained)"
    if cost.get("flops"):
        text += f", {format_amount(cost['flops'])} FLOPs a sample"
    return text
