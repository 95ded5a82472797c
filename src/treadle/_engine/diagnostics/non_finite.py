"""After a step that was not finite: run it again, and name the samples and the module at fault."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._checkpoint.sources import read_weights
from treadle._checkpoint.weights import load_weights
from treadle._data.batch import Batch, MicroBatch
from treadle._data.map_style import MapStyleFeed
from treadle._engine.session import FitSession
from treadle._step.objective import Objective
from treadle.errors import NonFiniteError

_MOST_SAMPLES, _NAMED = 512, 8


@contextmanager
def diagnosing_non_finite(objective: Objective, session: FitSession, seed: int, *, is_main: bool) -> Iterator[None]:
    try:
        yield
    except NonFiniteError as error:
        is_whole = not any(hasattr(parameter, "to_local") for parameter in objective.parameters())
        if error.step and is_main and is_whole and objective.function is not None:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):  # nothing may hide the error itself
                error.args = (f"{error}\n{_findings(objective, session, seed, error.step)}",)
        raise


def _findings(objective: Objective, session: FitSession, seed: int, step: int) -> str:
    feed, weights = session.plan.train, "Run again"
    batch = feed.batch_at(step, feed.micro_batch) if isinstance(feed, MapStyleFeed) else session.latest[step]
    if not _is_finite(list(objective.model.parameters())):  # where steps are checked late, the weights are lost by now
        session.checkpoint_writer.wait()
        load_weights(objective.model, read_weights("last", session.folder), session.folder)
        weights = "Run again with the last checkpoint's weights"
    run = partial(_first_fault, objective, (seed, "step", step))
    fault = next(filter(None, map(run, batch.parts)), None)
    if fault is None:
        return f"{weights}, the batch is finite. So its samples are not at fault: the rate or a callback may be."
    samples = list(_singly(batch))[:_MOST_SAMPLES]
    guilty = [part.offset for part in samples if run(part)]
    if len(guilty) == len(samples):  # a loss may not bear two of the same
        guilty = [part.offset for part in samples if not _is_finite(part.data)] or guilty
    if not guilty or len(guilty) == len(samples) > 1:
        blame = "Every sample does it by itself." if guilty else "No sample does it by itself."
    else:
        has_names = isinstance(feed, MapStyleFeed) and len(batch.indices) > max(guilty)
        names = [feed.name_sample(batch.indices[n]) if has_names else f"row {n}" for n in guilty[:_NAMED]]
        blame = f"The sample(s) that cause it: {', '.join(names)}{' and more' * (len(guilty) > _NAMED)}."
    return f"{weights}, {fault}. {blame}"


def _singly(batch: Batch) -> Iterator[MicroBatch]:
    """Each sample twice over, since BatchNorm cannot train on one."""
    for part in batch.parts:
        for row in range(part.samples):
            place = part.places()[row] if part.kept else part.offset + row
            yield MicroBatch(_nest.take(part.data, [row, row], part.samples), place, 2)


def _first_fault(objective: Objective, key: _seeding.Key, part: MicroBatch) -> str | None:
    forward: list[str] = []
    backward: list[str] = []

    def look(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        where = f"{name or 'the model itself'} ({type(layer).__name__})"
        if _is_finite(output) and layer is objective.model:  # then what came before was meant, such as a mask
            forward.clear()
        elif not _is_finite(output):
            cause = "" if _is_finite(inputs) else ", whose input already was not"
            forward.append(f"the first output that is not finite is that of {where}{cause}")
        fault = f"the gradient is first not finite at the output of {where}, so look at what comes after that"
        for own in _nest.leaves(output):
            if isinstance(own, Tensor) and own.requires_grad:
                own.register_hook(partial(_note_unless_finite, backward.append, fault))

    with ExitStack() as stack:
        stack.callback(objective.copy_buffers())
        for name, layer in objective.model.named_modules():
            stack.enter_context(layer.register_forward_hook(partial(look, name)))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        _seeding.reseed((*key, part.offset), objective.device)
        outcome = objective(_nest.to_device(_nest.map_tensors(Tensor.clone, part.data), objective.device), part.samples)
        terms = [term for name, term in outcome.terms.items() if outcome.weights[name]]
        if not _is_finite(terms):
            return forward[0] if forward else "the model's outputs are finite, and the loss is not"
        trained = {name: own for name, own in objective.model.named_parameters() if own.requires_grad}
        gradients = torch.autograd.grad(terms, list(trained.values()), allow_unused=True) if terms else ()
    spoilt = [name for name, own in zip(trained, gradients, strict=False) if not _is_finite(own)]
    return [*forward, *backward, f"the gradient of {spoilt[-1]} is not finite"][0] if spoilt else None


def _note_unless_finite(note: Callable[[str], None], text: str, gradient: Tensor) -> None:
    if not _is_finite(gradient):
        note(text)


def _is_finite(nest: Any) -> bool:
    tensors = (own for own in _nest.leaves(nest) if isinstance(own, Tensor) and own.is_floating_point())
    return all((own.coalesce().values() if own.is_sparse else own).isfinite().all() for own in tensors)
