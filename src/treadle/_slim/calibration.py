"""Calibration data: a few training batches, on which one process scores, refits or quantises a model."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from typing import Any

import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._data.feeds import feed_for
from treadle._data.sampling.samplers import with_copied_samplers
from treadle._distributed.world import World
from treadle._slim.loss_objective import ObjectiveFunction
from treadle._slim.model_copy import copy_model
from treadle._step import mixed_precision
from treadle._step.model_calls import ModelCall, recording_calls
from treadle._step.objective import Objective
from treadle.errors import SettingError

_MAX_SAMPLES = 256
_MAX_INPUT_ELEMENTS = 25_000_000
_MAX_OUTPUT_ELEMENTS = 250_000_000
"""Refitting runs all samples as one batch, and a segmenter's output grows with its classes."""


class _HasCalledModel(Exception):
    """Ends an objective as soon as the model's arguments are known."""


class CalibrationData:
    """Runs the objective on the first training batches, which are the same at every use."""

    def __init__(
        self,
        loader: Iterable[Any],
        objective: ObjectiveFunction,
        device: torch.device,
        seed: int,
        micro_batch: int | None,
        precision: str = "fp32",
    ) -> None:
        self._loader = loader
        self._objective = objective
        self._device = device
        self._seed = seed
        self._micro_batch = micro_batch
        self._precision = "bf16" if precision == "bf16" else "fp32"  # fp16 would need its loss scaled
        self.calls: list[ModelCall] = []
        """The model's arguments in the last `backward_passes`."""

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context in which the model computes as it does in these passes. Its weights may change there."""
        return mixed_precision.autocast(self._precision, self._device, cache=False)

    def first_call(self, model: nn.Module) -> tuple[ModelCall, int]:
        """Run a copy of the model on the first batch. Return the model's arguments, and the number of samples."""
        model = copy_model(model).eval()
        model.training = True  # for the objective alone: the layers stay in evaluation mode
        with closing(self._micro_batches()) as micro_batches, torch.no_grad():
            micro_batch = next(micro_batches)
            _, call = self._forward(model, micro_batch)
            return call, micro_batch.samples

    def model_calls(self, model: nn.Module, max_samples: int) -> list[ModelCall]:
        """Return the model's arguments in the first micro-batches, without running it."""
        calls: list[ModelCall] = []

        def record(call: ModelCall) -> None:
            calls.append(call)
            raise _HasCalledModel

        model = copy_model(model).train()
        num_samples = 0
        with closing(self._micro_batches()) as micro_batches, recording_calls(model, record):
            for micro_batch in micro_batches:
                with suppress(_HasCalledModel):
                    self._forward(model, micro_batch)
                num_samples += micro_batch.samples
                if num_samples >= max_samples or sum(map(_num_elements, calls)) >= _MAX_INPUT_ELEMENTS:
                    break
        return calls

    def backward_passes(self, model: nn.Module) -> Iterator[None]:
        """Run a forward and a backward pass on each micro-batch, and yield after each."""
        self.calls = []
        num_samples = 0
        num_elements = 0
        output_sizes: list[int] = []
        with (
            closing(self._micro_batches()) as micro_batches,
            model.register_forward_hook(lambda _, args, output: output_sizes.append(_num_elements(output))),
        ):
            for micro_batch in micro_batches:
                loss, call = self._forward(model, micro_batch)
                if loss.requires_grad:
                    (loss * micro_batch.samples).backward()
                yield
                self.calls.append(call)
                num_samples += micro_batch.samples
                num_elements += _num_elements(call)
                is_large = num_elements >= _MAX_INPUT_ELEMENTS or sum(output_sizes) >= _MAX_OUTPUT_ELEMENTS
                if num_samples >= _MAX_SAMPLES or is_large:
                    return

    def _forward(self, model: nn.Module, micro_batch: MicroBatch) -> tuple[Tensor, ModelCall]:
        """Return the loss, and the arguments of the objective's first call of the model."""
        calls: list[ModelCall] = []
        data = _nest.map_tensors(Tensor.clone, micro_batch.data)  # a list of batches is read again
        objective = Objective(model, model, None, self._objective, self._precision, self._device)
        with recording_calls(model, calls.append):
            terms = objective(_nest.to_device(data, self._device), micro_batch.samples).terms
        if not calls:
            raise SettingError(
                f"{type(model).__name__} cannot be slimmed: the objective never calls the model itself, as model(x)."
            )
        return sum(terms.values(), torch.zeros(())), calls[0]

    def _micro_batches(self) -> Generator[MicroBatch, None, None]:
        feed = feed_for(with_copied_samplers(self._loader), self._seed, World(), self._device, training=True)
        feed.micro_batch = self._micro_batch
        with feed.rewinding(), closing(feed.training_batches(0, 0)) as batches:
            for batch in batches:
                for micro_batch in batch.micro_batches:
                    if not micro_batch.is_empty:
                        _seeding.reseed((self._seed, "slim", batch.number, micro_batch.offset), self._device)
                        yield micro_batch


def _num_elements(nest: object) -> int:
    return sum(leaf.numel() for leaf in _nest.leaves(nest) if isinstance(leaf, Tensor))
