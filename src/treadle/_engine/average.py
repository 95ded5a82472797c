"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from treadle._checkpoint.weights import local, shaped_like, weights_of
from treadle.errors import SettingError


class Average:
    """Step n of N counts `decay ** (N - n)`, and the counts add up to 1, so the untrained weights play no part."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        if not 0 < decay < 1:
            raise SettingError(f"ema={decay} is a decay, and must lie between 0 and 1, as 0.999 does.")
        self._model, self.decay = model, decay
        self._means: dict[str, Tensor] = {}

    def restart(self) -> None:
        """Begin at the model's weights. Counters, and masks that hold infinities, are not averaged."""
        saved = {id(value) for value in self._model.state_dict(keep_vars=True).values()}
        self._means = {
            name: tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            for name, tensor in self._live().items()
            if id(tensor) in saved and tensor.is_floating_point()
            if isinstance(tensor, nn.Parameter) or tensor.isfinite().all()
        }

    @torch.no_grad()
    def update(self, step: int, skipped: Tensor | None) -> None:
        live, means = self._live(), [local(mean) for mean in self._means.values()]
        tensors = [local(live[name]).to(mean.dtype) for name, mean in self._means.items()]
        weight = (1 - self.decay) / (1 - self.decay**step)
        if skipped is None:
            torch._foreach_lerp_(means, tensors, weight)
        else:
            unless_skipped = ~skipped * weight
            for mean, tensor in zip(means, tensors, strict=True):
                mean.lerp_(tensor, unless_skipped)

    def weights(self) -> dict[str, Any]:
        """The model's `state_dict`, with the averages in it."""
        live = self._live()
        means = {id(live[name]): mean for name, mean in self._means.items()}
        return {name: means.get(id(value), value) for name, value in weights_of(self._model, keep_vars=True).items()}

    def load(self, weights: Mapping[str, Any]) -> None:
        for name, mean in self.weights().items():
            if any(mean is own for own in self._means.values()):
                mean.copy_(shaped_like(mean, weights[name]))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average for a while."""
        live = self._live()
        own = {name: live[name].detach().clone() for name in self._means}
        try:
            self._put(self._means)
            yield
        finally:
            self._put(own)

    @torch.no_grad()
    def _put(self, tensors: Mapping[str, Tensor]) -> None:
        live = self._live()
        for name, tensor in tensors.items():
            live[name].copy_(tensor)

    def _live(self) -> dict[str, Tensor]:
        return dict(chain(self._model.named_parameters(), self._model.named_buffers()))
