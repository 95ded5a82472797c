"""Recording a model's arguments, and calling it on them outside of training to count its FLOPs or time its latency."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.hooks import RemovableHandle

from treadle import _nest
from treadle._latency import measuring, median_latencies

Model = Callable[..., Any]


class ModelCall(NamedTuple):
    """A model's arguments for one batch."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def run_on(self, model: Model) -> Any:
        """Call the model on a copy of the arguments, since it may change its input in place."""
        copied = self.copy()
        return model(*copied.args, **copied.kwargs)

    def copy(self) -> "ModelCall":
        """Return the same arguments with each tensor detached and cloned."""
        return _nest.map_tensors(lambda tensor: tensor.detach().clone(), self)

    def num_rows(self) -> int:
        """Return the first tensor's length. That is not the batch size if samples are packed, or time comes first."""
        for leaf in _nest.leaves(self):
            if isinstance(leaf, Tensor) and leaf.ndim:
                return len(leaf)
        return 1

    def with_num_rows(self, count: int) -> "ModelCall":
        """Return the arguments with each tensor that is as long as the first cut, or repeated, to `count` rows."""
        num_rows = self.num_rows()

        def resize(tensor: Tensor) -> Tensor:
            if tensor.ndim and len(tensor) == num_rows:
                return tensor[torch.arange(count) % num_rows]
            return tensor

        return _nest.map_tensors(resize, self)

    def resized_if_accepted(self, count: int, model: Model) -> tuple["ModelCall", bool]:
        """Return (the arguments resized to `count` rows, True) if the model accepts those, and else (self, False)."""
        with suppress(Exception), torch.no_grad():
            resized = self.with_num_rows(count)
            resized.run_on(model)
            return resized, True
        return self, False


def recording_calls(model: nn.Module, record: Callable[[ModelCall], object]) -> RemovableHandle:
    """Return a context within which `record` receives a copy of the model's arguments before each forward pass."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        record(ModelCall(args, kwargs).copy())

    return model.register_forward_pre_hook(hook, with_kwargs=True)


def restoring_attributes(model: nn.Module) -> AbstractContextManager[None]:
    """Restore each module's attributes afterwards, with the contents of its lists and dicts, and its mode.

    A model may count its calls, or keep a hidden state between them.
    """
    return restoring_vars(model.modules(), (list, dict))


@contextmanager
def restoring_vars(objects: Iterable[object], container_types: Collection[type]) -> Iterator[None]:
    """Restore the objects' attributes afterwards, and the contents of those attributes that have one of the types."""
    restore = snapshot_vars(objects, container_types)
    try:
        yield
    finally:
        restore()


def snapshot_vars(objects: Iterable[object], container_types: Collection[type]) -> Callable[[], None]:
    """Return a function that restores what `restoring_vars` does."""
    attribute_dicts = [vars(instance) for instance in objects]
    containers: list[Any] = list(attribute_dicts)
    for attributes in attribute_dicts:
        containers += [value for value in attributes.values() if type(value) in container_types]
    snapshots = [container.copy() for container in containers]

    def restore() -> None:
        for container, snapshot in zip(containers, snapshots, strict=True):
            container.clear()
            if isinstance(container, list):
                container.extend(snapshot)
            else:
                container.update(snapshot)

    return restore


def count_flops(function: Callable[[], object]) -> int:
    """Return the number of floating point operations in a call of `function`."""
    with counting_flops() as counter:
        function()
    return counter.get_total_flops()


@contextmanager
def counting_flops() -> Iterator[FlopCounterMode]:
    """Yield a counter of the floating point operations within the context."""
    # Torch's counter has no rule for attention on the CPU, and would count it as free.
    rules = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with measuring(), _fused_kernels_disabled(), FlopCounterMode(display=False, custom_mapping=rules) as counter:
        yield counter


def per_sample_latencies(models: Sequence[Model], batch: ModelCall, samples: int, seconds: float = 3.0) -> list[float]:
    """Return each model's latency for one sample.

    If the models cannot take one sample alone, it is the latency of `batch` divided by its number of `samples`.
    """

    def run_and_wait(call: ModelCall, model: Model) -> None:
        with measuring():
            _nest.map_tensors(Tensor.cpu, _nest.leaves(call.run_on(model))[:1])  # waits for a GPU

    with suppress(Exception):
        if batch.num_rows() == samples:
            return median_latencies([partial(run_and_wait, batch.with_num_rows(1), model) for model in models], seconds)
    batch_latencies = median_latencies([partial(run_and_wait, batch, model) for model in models], seconds)
    return [latency / samples for latency in batch_latencies]


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object) -> int:
    """The shapes are (batch, heads, sequence, head dimension)."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


@contextmanager
def _fused_kernels_disabled() -> Iterator[None]:
    """Torch cannot count within its fused kernels for transformer layers and LSTMs."""
    backends: Any = torch.backends
    had_fastpath = backends.mha.get_fastpath_enabled()
    had_mkldnn = backends.mkldnn.enabled
    had_cpu_autocast = torch.is_autocast_enabled("cpu")
    had_cudnn = backends.cudnn.enabled
    backends.mha.set_fastpath_enabled(False)
    backends.mkldnn.enabled = False
    torch.set_autocast_enabled("cpu", False)  # without oneDNN, bf16 is many times slower
    backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", had_cpu_autocast)
        backends.mha.set_fastpath_enabled(had_fastpath)
        backends.mkldnn.enabled = had_mkldnn
        backends.cudnn.enabled = had_cudnn
