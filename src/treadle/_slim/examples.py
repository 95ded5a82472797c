"""A few of the training batches, for one process to study the model on."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._data.feeds import feed_for
from treadle._data.sampling.order import untouched
from treadle._data.streams.stream import rewinding
from treadle._distributed.world import World
from treadle._slim.structure import copy_of
from treadle._step.model_calls import Call, keeping_calls
from treadle._step.objective import Objective
from treadle.errors import SettingError

_SAMPLES, _NUMBERS = 256, 25_000_000


class Examples:
    def __init__(
        self, loader: Any, objective: Callable, device: torch.device, seed: int, micro_batch: int | None
    ) -> None:
        self._loader, self._objective, self._device = loader, objective, device
        self._seed, self._micro_batch = seed, micro_batch
        self.calls: list[Call] = []
        """The model's arguments in the last `backward_passes`."""

    def first(self, model: nn.Module) -> tuple[Call, int]:
        """The model's arguments for the first batch, and its number of samples."""
        model = copy_of(model).eval()
        model.training = True
        with closing(self._parts()) as parts, torch.no_grad():
            part = next(parts)
            return self._loss(model, part)[1], part.samples

    def backward_passes(self, model: nn.Module) -> Iterator[None]:
        self.calls, samples, numbers = [], 0, 0
        with closing(self._parts()) as parts:
            for part in parts:
                loss, call = self._loss(model, part)
                if loss.requires_grad:
                    (loss * part.samples).backward()
                yield
                self.calls.append(call)
                samples += part.samples
                numbers += sum(own.numel() for own in _nest.leaves(call) if isinstance(own, Tensor))
                if samples >= _SAMPLES or numbers >= _NUMBERS:
                    return

    def _loss(self, model: nn.Module, part: MicroBatch) -> tuple[Tensor, Call]:
        calls: list[Call] = []
        data = _nest.map_tensors(Tensor.clone, part.data)  # a list of batches is read again
        objective = Objective(model, model, None, self._objective, "fp32", self._device)
        with keeping_calls(model, calls.append):
            terms = objective(_nest.to_device(data, self._device), part.samples).terms
        if not calls:
            raise SettingError(
                f"{type(model).__name__} cannot be slimmed: the objective never calls the model itself, as model(x)."
            )
        return sum(terms.values(), torch.zeros(())), calls[0]

    def _parts(self) -> Any:
        feed = feed_for(untouched(self._loader), self._seed, World(), self._device, training=True)
        feed.micro_batch = self._micro_batch
        with rewinding(feed), closing(feed.epochs(0, 0)) as batches:
            for batch in batches:
                for part in (part for part in batch.parts if not part.is_empty):
                    _seeding.reseed((self._seed, "slim", batch.number, part.offset), self._device)
                    yield part
