"""`BatchLosses`: what the logs, the history and `trainer.loss` keep of a forward pass."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from treadle._data.batch import MicroBatch
from treadle._step.result import ForwardOutput

TensorReader = Callable[[Tensor], Any]
"""Returns a tensor's values as `Tensor.tolist` does."""


class BatchLosses(NamedTuple):
    """One micro-batch's losses and logs. They may be tensors on the device until `on_host` makes them numbers."""

    samples: int
    terms: dict[str, tuple[Any, Any]]
    """Each loss term's (value, weight)."""
    logs: dict[str, tuple[Any, Any]]
    """Each log's (value, weight). The value is a scalar or a vector."""
    positions: Sequence[int]
    """Each sample's position in the whole batch, or empty if those are not known."""
    per_sample: Any
    """Each sample's loss, or None."""

    def tensors(self) -> Iterator[Tensor]:
        """Yield the tensors that `on_host` reads."""
        for pair in (*self.terms.values(), *self.logs.values()):
            yield from (value for value in pair if isinstance(value, Tensor))
        if self.per_sample is not None:
            yield self.per_sample

    def on_host(self, read: TensorReader = Tensor.tolist) -> "BatchLosses":
        """Return the same in Python numbers, with a vector's elements named one by one.

        By default this waits for the device.
        """
        terms = {}
        for name, (value, weight) in self.terms.items():
            terms[name] = (to_number(value, read), to_number(weight, read))
        logs = {}
        for name, (value, weight) in self.logs.items():
            numbers = read(value) if value.ndim else [read(value)]
            for index, number in enumerate(numbers):
                logs[f"{name}/{index}" if value.ndim else name] = (number, to_number(weight, read))
        per_sample = None if self.per_sample is None else read(self.per_sample)
        return BatchLosses(self.samples, terms, logs, self.positions, per_sample)


def batch_losses(micro_batch: MicroBatch, forward_output: ForwardOutput, *, is_sum: bool) -> BatchLosses:
    """Return a forward pass's losses and logs, without waiting for a GPU. `is_sum` says that the loss is no mean."""
    weights = forward_output.weights
    terms = {}
    for name, term in forward_output.terms.items():
        if is_sum:  # recorded per sample, so that it does not depend on the batch size
            term = term.detach() / micro_batch.samples
        terms[name] = (term.item() if term.is_cpu else term.detach(), weights[name])
    logs = {}
    for name, value in forward_output.logs.items():
        logs[name] = (value.flatten() if value.ndim > 1 else value, weights[name])
    return BatchLosses(micro_batch.samples, terms, logs, micro_batch.sample_positions(), forward_output.per_sample)


def to_number(value: Tensor | float, read: TensorReader = Tensor.tolist) -> float:
    """Return a number, or the one that a tensor holds."""
    if isinstance(value, (int, float)) or not isinstance(value, Tensor):  # the first test is the faster one
        return value
    number = read(value)
    while isinstance(number, list):  # a learning rate may have the shape (1,)
        (number,) = number
    return number
