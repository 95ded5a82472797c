"""Calling a model outside of training: on kept arguments, to count its FLOPs or to time it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from treadle import _nest
from treadle._latency import latencies

Model = Callable[..., Any]


class Call(NamedTuple):
    """A model's arguments for one batch."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def on(self, model: Model) -> Any:
        own = self.copy()
        return model(*own.args, **own.kwargs)

    def copy(self) -> "Call":
        """A model may change its input in place."""
        return _nest.map_tensors(lambda own: own.detach().clone(), self)

    def rows(self, count: int) -> "Call":
        """With so many rows in each tensor that has as many as the first."""
        size = self.num_rows()
        return _nest.map_tensors(lambda t: t[torch.arange(count) % size] if t.ndim and len(t) == size else t, self)

    def num_rows(self) -> int:
        """The first tensor's length. It is not the samples if they are packed, or if time comes first."""
        return next((len(leaf) for leaf in _nest.leaves(self) if isinstance(leaf, Tensor) and leaf.ndim), 1)

    def or_fewer(self, count: int, model: Model) -> tuple["Call", bool]:
        """With `count` samples if the model takes that, and else as it is."""
        with suppress(Exception), torch.no_grad():
            self.rows(count).on(model)
            return self.rows(count), True
        return self, False


def keeping_calls(model: nn.Module, keep: Callable[[Call], Any]) -> Any:
    """Within this context, each call of the model is handed to `keep` before it runs."""

    def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
        keep(Call(args, kwargs).copy())

    return model.register_forward_pre_hook(hook, with_kwargs=True)


@contextmanager
def keeping_attributes(model: nn.Module) -> Iterator[None]:
    """A model may count its calls, or keep a hidden state between them. Each module's mode is put back too."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [own for held in holders for own in held.values() if type(own) in (list, dict)]
    copies = [own.copy() for own in holders]
    try:
        yield
    finally:
        for own, before in zip(holders, copies, strict=True):
            own.clear()
            own.update(before) if isinstance(own, dict) else own.extend(before)


def flops_of(run: Callable[[], Any]) -> int:
    """Torch's counter has no rule for attention on the CPU, and would count it as free."""
    rules = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with _unfused(), FlopCounterMode(display=False, custom_mapping=rules) as counter:
        run()
    return counter.get_total_flops()


def sample_latencies(models: Sequence[Model], batch: Call, samples: int, seconds: float = 3.0) -> list[float]:
    """Each model's for one sample; or if they cannot take one alone, its share of a batch's."""

    def run(call: Call, model: Model) -> None:
        _nest.map_tensors(Tensor.cpu, _nest.leaves(call.on(model))[:1])  # waits for a GPU

    with suppress(Exception):
        if batch.num_rows() == samples:
            return latencies([partial(run, batch.rows(1), model) for model in models], seconds)
    return [own / samples for own in latencies([partial(run, batch, model) for model in models], seconds)]


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    """The shapes are (batch, heads, places, width)."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


@contextmanager
def _unfused() -> Iterator[None]:
    """Torch cannot count within its fused kernels for transformer layers and LSTMs."""
    backends: Any = torch.backends
    before = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mha.set_fastpath_enabled(False)
    backends.mkldnn.enabled = backends.cudnn.enabled = False
    try:
        yield
    finally:
        backends.mha.set_fastpath_enabled(before[0])
        backends.mkldnn.enabled, backends.cudnn.enabled = before[1:]
