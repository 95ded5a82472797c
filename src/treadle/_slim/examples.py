"""A few of the training batches, for one process to study the model on."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._data.reading import feed_for
from treadle._engine.objective import Objective
from treadle._slim.structure import Call
from treadle._world import World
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

    def small_call(self, model: nn.Module) -> Call:
        """The model's arguments for two samples."""
        modes = model.training
        with closing(self._parts()) as parts, torch.no_grad():
            model.eval().training = True
            call = self._loss(model, next(parts))[1]
            model.train(modes)
        count = _nest.num_samples(list(_nest.leaves(call)))
        rows = torch.arange(2) % count
        return _nest.map_tensors(lambda own: own[rows] if own.ndim and len(own) == count else own, call)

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
        objective = Objective(model, model, None, self._objective, "fp32", self._device)
        with model.register_forward_pre_hook(lambda _, *given: calls.append(Call(*given)), with_kwargs=True):
            terms = objective(_nest.to_device(part.data, self._device), part.samples).terms
        if not calls:
            raise SettingError(
                f"{type(model).__name__} cannot be slimmed: the objective never calls the model itself, as model(x)."
            )
        return sum(terms.values(), torch.zeros(())), _nest.map_tensors(Tensor.detach, calls[0])

    def _parts(self) -> Any:
        feed = feed_for(self._loader, self._seed, World(), self._device, training=True)
        feed.micro_batch = self._micro_batch
        with closing(feed.epochs(0, 0)) as batches:
            for batch in batches:
                for part in batch.parts:
                    _seeding.reseed((self._seed, "slim", batch.number, part.offset), self._device)
                    yield part
