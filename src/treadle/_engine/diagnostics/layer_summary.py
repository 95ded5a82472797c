"""A table of a model's layers: their parameters and, from one forward pass, their output shapes and FLOPs."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.flop_counter import FlopCounterMode

from treadle import _nest, _seeding
from treadle._checkpoint.weights import plain_name, unsharded_class
from treadle._data.batch import MicroBatch
from treadle._data.feeds import feed_for
from treadle._data.sampling.samplers import with_copied_samplers
from treadle._distributed.world import World
from treadle._engine.changes.scopes import ScopeSearch
from treadle._engine.changes.variables import VariableTracker
from treadle._engine.resume.signature import refuse_lazy_layers
from treadle._logging.terminal import text_table
from treadle._run.text import format_amount
from treadle._scoring.default_forward import DefaultForward
from treadle._step.model_calls import counting_flops, restoring_attributes
from treadle._step.strategy import Strategy
from treadle.errors import DataError, SettingError, require_whole_number

Forward = Callable[[nn.Module, Any], Any]

_MAX_SHAPES_SHOWN = 3


@dataclass
class Layer:
    """One row of a `ModelSummary`. Its numbers include those of the layers within it."""

    class_name: str
    parameters: int = 0
    """A parameter that several layers hold counts for the first of them."""
    trained: int = 0
    """Those of `parameters` that require a gradient."""
    shared: int = 0
    """The parameters that it holds, and that count for an earlier layer outside it."""
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    """The shape of each tensor that its first call returned."""
    flops: int | None = None
    """Those of the forward pass for one sample, over all its calls. None without data."""


@dataclass
class ModelSummary:
    """What `Trainer.summary` returns. Its `str` is the table."""

    total: Layer
    """The whole model."""
    layers: dict[str, Layer] = field(repr=False)
    """The layers by their names, in the order of `named_modules`."""

    def __str__(self) -> str:
        header = ["layer", "class", "parameters", "trained"]
        if self.total.flops is not None:
            header += ["output", "FLOPs a sample"]
        rows = [["  " * name.count(".") + name, *_cells(layer)] for name, layer in self.layers.items()]
        return text_table(header, rows, ["total", *_cells(self.total)])


def summarize(
    strategy: Strategy,
    data: Iterable[Any] | None,
    forward: Forward | None,
    *,
    depth: int | None,
    micro_batch_size: int | None,
) -> ModelSummary:
    """Return the model's layers down to `depth`, measured on the first micro-batch of `data` if there is any."""
    if depth is not None:
        require_whole_number("depth", depth, 0)
    model = strategy.objective.model
    refuse_lazy_layers(model)
    names = {module: plain_name(name) for name, module in model.named_modules()}
    layers = {
        name: Layer(unsharded_class(module).__name__) for module, name in names.items()
    }  # a layer replaces its wrapper
    _count_parameters(model, layers)
    if data is not None:
        micro_batch = _first_micro_batch(data, micro_batch_size)
        recorder = _run_forward_pass(strategy, micro_batch, forward, names)
        for name, layer in layers.items():
            layer.output_shapes = recorder.output_shapes.get(name, [])
            layer.flops = recorder.flops[name] // micro_batch.samples
    total = layers.pop("")
    shown = {name: layer for name, layer in layers.items() if depth is None or name.count(".") < depth}
    return ModelSummary(total, shown)


def _count_parameters(model: nn.Module, layers: dict[str, Layer]) -> None:
    holders: dict[Tensor, set[str]] = {}
    for param_name, param in model.named_parameters(remove_duplicate=False):
        is_first_use = param not in holders
        seen = holders.setdefault(param, set())
        for name in _with_parents(plain_name(param_name).rpartition(".")[0]):
            if name in seen or name not in layers:  # a module that is registered twice has one row
                continue
            seen.add(name)
            if is_first_use:
                layers[name].parameters += param.numel()
                layers[name].trained += param.numel() * param.requires_grad
            else:
                layers[name].shared += param.numel()


def _first_micro_batch(data: Iterable[Any], size: int | None) -> MicroBatch:
    """Every process reads the same one by itself."""
    if isinstance(data, Iterator):
        raise SettingError("summary would use up a batch of this iterator. Give it a loader, or a list of one batch.")
    with (
        _seeding.preserving_rng(),
        closing(feed_for(with_copied_samplers(data), 0, World(), torch.device("cpu"), training=False)) as feed,
        feed.rewinding(),
    ):
        micro_batch = feed.first_micro_batch(size)
    if micro_batch is None or micro_batch.is_empty:
        raise DataError("summary needs a first batch with samples in it, and the data gave none.")
    return micro_batch


class _LayerRecorder:
    """Forward hooks that note each layer's first output, and give each operation to the innermost running layer."""

    def __init__(self, names: dict[nn.Module, str], counter: FlopCounterMode) -> None:
        self.output_shapes: dict[str, list[tuple[int, ...]]] = {}
        self.flops: Counter[str] = Counter()
        self._names = names
        self._counter = counter
        self._running: list[str] = []
        self._flops_so_far = 0

    def before_forward(self, module: nn.Module, args: object) -> None:
        if module in self._names:
            self._assign_new_flops()
            self._running.append(self._names[module])

    def after_forward(self, module: nn.Module, args: object, output: object) -> None:
        if module in self._names:
            self._assign_new_flops()
            name = self._running.pop()
            if not self.output_shapes.get(name):
                tensors = [leaf for leaf in _nest.leaves(output) if isinstance(leaf, Tensor) and not leaf.is_nested]
                self.output_shapes[name] = [tuple(tensor.shape) for tensor in tensors]

    def _assign_new_flops(self) -> None:
        """What runs outside of the model, such as the loss or a teacher, counts for no layer."""
        total = self._counter.get_total_flops()
        if self._running:
            for name in _with_parents(self._running[-1]):
                self.flops[name] += total - self._flops_so_far
        self._flops_so_far = total


def _run_forward_pass(
    strategy: Strategy, micro_batch: MicroBatch, forward: Forward | None, names: dict[nn.Module, str]
) -> _LayerRecorder:
    objective = strategy.objective
    if forward is None:
        forward = objective.function if objective.takes_batches else DefaultForward(objective.device)
    batch = _nest.to_device(_nest.map_tensors(Tensor.clone, micro_batch.data), objective.device)
    with _leaving_no_trace(strategy, forward), objective.autocast(), counting_flops() as counter:
        recorder = _LayerRecorder(names, counter)
        with (  # global hooks, since a TorchScript layer takes none of its own
            register_module_forward_pre_hook(recorder.before_forward),
            register_module_forward_hook(recorder.after_forward, always_call=True),
        ):
            forward(objective.model, batch)
    return recorder


@contextmanager
def _leaving_no_trace(strategy: Strategy, forward: Forward) -> Iterator[None]:
    """Run in evaluation mode, then put back the buffers, the user's variables and the random generators."""
    objective = strategy.objective

    def search() -> ScopeSearch:
        found = ScopeSearch()
        found.add_model(objective.model)
        found.add("forward", forward)
        return found

    with (
        _seeding.preserving_rng(objective.device),
        VariableTracker(search, objective.device).preserved(),
        objective.evaluating(),
        objective.no_grad_restoring_buffers(),
        strategy.evaluation_context() if strategy.is_sharded else nullcontext(),  # else no other rank takes part
        restoring_attributes(objective),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*global hooks on modules")  # of a compiled part
        yield


def _with_parents(name: str) -> list[str]:
    """Return `["", "a", "a.b"]` for `"a.b"`. The empty name is the model's."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _cells(layer: Layer) -> list[str]:
    parameters = f"{layer.parameters:,}"
    if layer.shared:
        parameters += f" (+{layer.shared:,} shared)"
    cells = [layer.class_name, parameters, f"{layer.trained:,}"]
    if layer.flops is None:
        return cells
    shapes = [str(list(shape)) for shape in layer.output_shapes[:_MAX_SHAPES_SHOWN]]
    if len(layer.output_shapes) > _MAX_SHAPES_SHOWN:
        shapes.append(f"and {len(layer.output_shapes) - _MAX_SHAPES_SHOWN} more")
    return [*cells, " ".join(shapes), format_amount(layer.flops)]
