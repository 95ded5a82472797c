"""Diagnosing a NaN or infinite loss or gradient: run the step again, and name the module and the samples at fault."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._checkpoint.sources import read_weights
from treadle._checkpoint.weights import load_weights
from treadle._data.batch import Batch, MicroBatch
from treadle._data.feeds import Feed
from treadle._data.map_style import MapStyleFeed
from treadle._engine.session import FitSession
from treadle._logging.name_lists import first_names
from treadle._step.objective import Objective
from treadle.errors import NonFiniteError

_MAX_SAMPLES_TRIED = 512
_MAX_SAMPLES_NAMED = 8


@contextmanager
def diagnosing_non_finite(session: FitSession) -> Iterator[None]:
    """Add a diagnosis to the message of a `NonFiniteError` that is raised within."""
    try:
        yield
    except NonFiniteError as error:
        strategy = session.state.strategy
        if (
            error.step
            and strategy.world.is_main
            and not strategy.is_sharded
            and strategy.objective.function is not None
        ):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):  # nothing may hide the error itself
                error.args = (f"{error}\n{_diagnose(session, error.step)}",)
        raise


def _diagnose(session: FitSession, step: int) -> str:
    objective = session.state.strategy.objective
    feed = session.plan.train
    if isinstance(feed, MapStyleFeed):
        batch = feed.batch_at(session.state.progress.loader_step(step), feed.micro_batch)
    elif session.current_step.number == step and session.current_step.loaded:
        batch = session.current_step.loaded
    else:
        return "A stream cannot give that batch again, so it was not looked into."
    opening = "Run again"
    if not _is_finite(list(objective.model.parameters())):  # where steps are checked late, the weights are lost by now
        folder = session.record.folder
        session.checkpoint_writer.wait()
        load_weights(objective.model, read_weights("last", folder), folder)
        opening = "Run again with the last checkpoint's weights"
    find_fault = partial(_first_fault, objective, (session.state.seed.value, "step", step))
    for micro_batch in batch.micro_batches:
        if fault := find_fault(micro_batch):
            return f"{opening}, {fault}. {_name_faulty_samples(feed, batch, find_fault)}"
    return f"{opening}, the batch is finite. So its samples are not at fault: the learning rate or a callback may be."


def _name_faulty_samples(feed: Feed, batch: Batch, find_fault: Callable[[MicroBatch], str | None]) -> str:
    """Try each sample by itself, and return a sentence on those that fail."""
    samples = list(_single_samples(batch))[:_MAX_SAMPLES_TRIED]
    faulty_rows = [sample.offset for sample in samples if find_fault(sample)]
    if len(faulty_rows) == len(samples):  # the loss may just fail on two copies of one sample
        faulty_rows = [sample.offset for sample in samples if not _is_finite(sample.data)] or faulty_rows
    if not faulty_rows:
        return "No sample does it by itself."
    if len(faulty_rows) == len(samples) and len(samples) > 1:
        return "Every sample does it by itself."
    if isinstance(feed, MapStyleFeed) and len(batch.indices) > max(faulty_rows):
        names = [feed.name_sample(batch.indices[row]) for row in faulty_rows]
    else:
        names = [f"row {row}" for row in faulty_rows]
    return f"The sample(s) that cause it: {first_names(names, _MAX_SAMPLES_NAMED)}."


def _single_samples(batch: Batch) -> Iterator[MicroBatch]:
    """Yield a micro-batch for each sample. It holds the sample twice, since BatchNorm cannot train on one."""
    for micro_batch in batch.micro_batches:
        for row in range(micro_batch.samples):
            row_in_batch = micro_batch.sample_positions()[row] if micro_batch.kept else micro_batch.offset + row
            yield MicroBatch(_nest.take_samples(micro_batch.data, [row, row], micro_batch.samples), row_in_batch, 2)


def _first_fault(objective: Objective, seed_key: _seeding.Key, micro_batch: MicroBatch) -> str | None:
    """Run the forward and the backward pass. Return where they first go wrong, or None if all is finite."""
    model = objective.model
    forward_faults: list[str] = []
    backward_faults: list[str] = []

    def check_gradient(layer_name: str, gradient: Tensor) -> None:
        if not _is_finite(gradient):
            backward_faults.append(
                f"the gradient is first not finite at the output of {layer_name}, so look at what comes after that"
            )

    def check_output(name: str, layer: nn.Module, inputs: object, output: object) -> None:
        layer_name = f"{name or 'the model itself'} ({type(layer).__name__})"
        if not _is_finite(output):
            cause = "" if _is_finite(inputs) else ", whose input already was not"
            forward_faults.append(f"the first output that is not finite is that of {layer_name}{cause}")
        elif layer is model:  # then the infinities within were meant, as in an attention mask
            forward_faults.clear()
        for leaf in _nest.leaves(output):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(partial(check_gradient, layer_name))

    with ExitStack() as stack:
        stack.callback(objective.snapshot_buffers())
        for name, layer in model.named_modules():
            stack.enter_context(layer.register_forward_hook(partial(check_output, name)))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        _seeding.reseed((*seed_key, micro_batch.offset), objective.device)
        data = _nest.to_device(_nest.map_tensors(Tensor.clone, micro_batch.data), objective.device)
        output = objective(data, micro_batch.samples)
        terms = [term for name, term in output.terms.items() if output.weights[name]]
        if not _is_finite(terms):
            return forward_faults[0] if forward_faults else "the model's outputs are finite, and the loss is not"
        trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
        gradients = torch.autograd.grad(terms, list(trained.values()), allow_unused=True) if terms else ()

    faulty_params = [name for name, gradient in zip(trained, gradients, strict=False) if not _is_finite(gradient)]
    if not faulty_params:
        return None
    faults = forward_faults + backward_faults
    return faults[0] if faults else f"the gradient of {faulty_params[-1]} is not finite"


def _is_finite(nest: object) -> bool:
    """Return whether every floating-point tensor within `nest` is finite."""
    for leaf in _nest.leaves(nest):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            values = leaf.coalesce().values() if leaf.is_sparse else leaf
            if not values.isfinite().all():
                return False
    return True
