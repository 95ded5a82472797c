"""The model and its objective in one module: the thing that is wrapped for several processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._step.loss_weights import LossWeighting
from treadle._step.train_eval_modes import set_modes
from treadle.errors import DataError, SettingError

Weight = Tensor | float

_PRECISIONS = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Result:
    """What an objective returns when a bare loss is not enough."""

    loss: Tensor | Mapping[str, Tensor]
    """One loss, or named terms, which are summed."""
    output: Any = None
    target: Any = None
    """The metrics are given `output` and `target`."""
    weight: Weight | Mapping[str, Weight] | None = None
    """What the loss is a mean over, such as the valid pixels, or one such per term. By default the samples."""
    logs: Mapping[str, Tensor | float] | None = None
    """Other scalars or vectors, averaged over the samples, or by their entry in `weight`."""
    per_sample: Tensor | None = field(default=None, kw_only=True)
    """Each sample's loss, by which the report names the hardest. It is not trained on."""


class ForwardOutput(NamedTuple):
    """A `Result`, checked and filled in. A bare loss is the term whose name is empty."""

    terms: dict[str, Tensor]
    logs: dict[str, Any]
    weights: dict[str, Weight]
    """One for each term and log. It is a tensor only if it is on a GPU, where reading it would mean a wait."""
    weights_differ: bool
    output: Any
    target: Any
    per_sample: Tensor | None


class Objective(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        given: nn.Module,
        loss: Callable | None,
        objective: Callable | None,
        precision: str,
        device: torch.device,
    ) -> None:
        super().__init__()
        if loss is not None and objective is not None:
            raise SettingError("Give the Trainer loss= or objective=, not both.")
        if precision not in _PRECISIONS:
            raise SettingError(f"precision={precision!r} is unknown. Choose from {', '.join(_PRECISIONS)}.")
        self.model = model
        self._given = [given if hasattr(given, "_orig_mod") else model]  # in a list, so that it is no second child
        self.function: Any = loss if objective is None else objective  # a module here may have weights of its own
        self.rule = None if loss is None else LossWeighting(loss)
        self.is_sum = self.rule is not None and self.rule.is_sum
        self.precision, self.device = precision, device
        self.compiled: Callable[[Any], Any] | None = None
        self.has_graphs = False
        self.others = nn.Module()
        """What an optimizer trains outside the model and the objective's own module, such as a temperature."""
        self.outside = nn.ModuleList()
        """The layers that those belong to."""
        self.to(device)

    def add_other(self, parameter: Tensor) -> None:
        self.others._parameters[str(self.other_count)] = cast(nn.Parameter, parameter)  # it may be a plain tensor

    def forget_others(self, is_wanted: Callable[[str, Tensor | None], bool]) -> None:
        """Drop the latest ones that are not wanted, and their layers, when a run goes back to before they came."""
        others = self.others._parameters
        while others and not is_wanted(f"others.{len(others) - 1}", others[str(len(others) - 1)]):
            others.popitem()
        kept = set(self.others.parameters())
        self.outside = nn.ModuleList(layer for layer in self.outside if not kept.isdisjoint(layer.parameters()))

    @property
    def other_count(self) -> int:
        return len(self.others._parameters)

    def adopt_layers(self, modules: Iterable[nn.Module]) -> None:
        """Those with trained parameters follow the model into evaluation mode, and share their buffers as it does."""
        for module in modules:
            known, within = set(self.modules()), set(module.modules())
            if not known.isdisjoint(within):
                self.adopt_layers(child for child in module.children() if child not in known)
            elif not set(self.others.parameters()).isdisjoint(module.parameters()):
                self.outside.append(module)

    def compile_for_training(self, *, graphs: bool) -> None:
        """One program for each shape of batch. Torch's default swaps in a general one when it meets a second shape,
        and then a step's bits would depend on which batches this process had seen before."""
        self.has_graphs = graphs and self.device.type == "cuda"
        program = torch.compile(self.result, dynamic=False, mode="reduce-overhead" if self.has_graphs else None)
        program = torch._dynamo.config.patch(recompile_limit=64)(program)

        def replayed(batch: Any) -> Any:
            """A CUDA graph writes over its last results, which the logs and the metrics still need."""
            torch.compiler.cudagraph_mark_step_begin()
            return _nest.map_tensors(Tensor.clone, program(batch))

        self.compiled = replayed if self.has_graphs else program

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiled or self.callable_model is not self.model or self.model._compiled_call_impl)

    @property
    def callable_model(self) -> nn.Module:
        """The model, compiled if the user compiled it."""
        return self._given[0]

    def forward(self, batch: Any, samples: int) -> ForwardOutput:
        if self.function is None:
            raise SettingError("The Trainer needs loss= or objective= to train or evaluate.")
        try:
            with self.autocast():
                result = (self.compiled if self.compiled and torch.is_grad_enabled() else self.result)(batch)
                each = self.rule.per_sample(result.output, result.target, samples) if self.rule else None
        except ValueError as error:
            if "Expected more than 1 value per channel when training" not in str(error):
                raise
            raise DataError(
                "BatchNorm cannot train on a single sample, which is all that this batch, micro-batch or process "
                "was left with. Pass drop_last=True to the training DataLoader, or choose another batch size."
            ) from error
        if each is not None and type(result.weight) is int and result.weight and not result.loss.ndim:
            # The usual case of a torch loss, which needs none of the checks.
            return ForwardOutput(
                {"": result.loss}, {}, {"": result.weight}, False, result.output.detach(), result.target, each
            )
        outcome = self.outcome(result, samples)
        return outcome if each is None else outcome._replace(per_sample=each)

    def result(self, batch: Any) -> Any:
        if self.rule is None:
            return self.function(self.callable_model, batch)
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            found = f"{type(batch).__name__} of {len(batch)}" if hasattr(batch, "__len__") else type(batch).__name__
            raise SettingError(f"loss= needs (input, target) batches, not a {found}. For others, pass objective=.")
        output = self.callable_model(batch[0])
        return Result(self.rule.call(output, batch[1]), output, batch[1], self.rule.weight(output, batch[1]))

    def outcome(self, result: Any, samples: int) -> ForwardOutput:
        if isinstance(result, Mapping) and "loss" in result and len(result) > 1:
            raise SettingError(
                f"A dict's terms are summed, and this one has 'loss' among them: {', '.join(map(str, result))}. "
                "To train on it alone and record the others, return treadle.Result(loss, logs={...})."
            )
        result = result if isinstance(result, Result) else Result(result)
        given = result.loss if isinstance(result.loss, Mapping) else {"": result.loss}
        terms = {name: _checked_term(name, term) for name, term in given.items()}
        logs = {name: torch.as_tensor(value).detach().clone() for name, value in (result.logs or {}).items()}
        differ = isinstance(result.weight, Mapping)
        weights = result.weight if isinstance(result.weight, Mapping) else dict.fromkeys(terms, result.weight)
        names = [*terms, *logs]
        if not terms or len(set(names)) < len(names) or not weights.keys() <= set(names):
            raise SettingError(
                f"The objective gave the terms {list(terms)}, the logs {list(logs)} and weights for {list(weights)}. "
                "It needs a term, a different name for each, and weights only for those names."
            )
        filled = {name: _checked_weight(weights.get(name), samples) for name in names}
        if torch.is_grad_enabled():
            terms = self._safe_to_backward(terms, filled)
        output, each = _nest.map_tensors(Tensor.detach, result.output), _checked_per_sample(result, samples)
        return ForwardOutput(terms, logs, filled, differ, output, result.target, each)

    def autocast(self, *, cache: bool = True) -> AbstractContextManager:
        dtype = _PRECISIONS[self.precision]
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype, cache_enabled=cache)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self.in_evaluation_mode(), torch.no_grad():
            yield

    @contextmanager
    def in_evaluation_mode(self) -> Iterator[dict[nn.Module, bool]]:
        """And then in each module's own mode again: a frozen BatchNorm must stay frozen. Gives those modes."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield modes
        finally:
            set_modes(modes)
            for parent, mode in modes.items():  # a layer that was added meanwhile
                for child in parent.children():
                    if child not in modes and child.training != mode:
                        child.train(mode)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """For a forward pass that must not move BatchNorm's statistics."""
        put_back = self.copy_buffers()
        try:
            with torch.no_grad():
                yield
        finally:
            put_back()

    def copy_buffers(self) -> Callable[[], None]:
        """Gives a function that returns the buffers to what they are now."""
        slots = [(module._buffers, module._buffers.copy()) for module in self.modules() if module._buffers]
        saved = [(buffer, buffer.clone()) for buffer in self.buffers()]

        def put_back() -> None:
            for buffers, before in slots:  # a forward pass may replace a buffer
                buffers.update(before)
            for buffer, content in saved:
                if buffer.shape == content.shape:
                    buffer.data.copy_(content)  # `data` keeps a graph that is still to be differentiated valid
                else:  # or resize it, as a quantization observer's does
                    buffer.data = content

        return put_back

    def _safe_to_backward(self, terms: dict[str, Tensor], weights: dict[str, Weight]) -> dict[str, Tensor]:
        """A mean over nothing is 0/0, and its gradient is NaN even when multiplied by a weight of zero."""
        empty = [name for name in terms if not isinstance(weights[name], Tensor) and not weights[name]]
        if empty:
            others = backward_nodes(term for name, term in terms.items() if name not in empty)
            for node in backward_nodes(terms[name] for name in empty) - others:
                node.register_hook(lambda grads, _: _nest.map_tensors(_without_nan, grads))
        for name, term in terms.items():
            weight = weights[name]  # unread on a GPU, where we can only guard a final `sum / count`
            if isinstance(weight, Tensor) and term.grad_fn and term.grad_fn.name().startswith("Div"):
                term.grad_fn.register_hook(
                    lambda grads, _, w=weight: _nest.map_tensors(lambda g: g.where(w > 0, 0), grads)
                )
        if len(empty) == len(terms) and not terms[empty[0]].requires_grad:
            anchor = next((p for p in self.parameters() if p.requires_grad), torch.zeros(()))
            terms[empty[0]] = anchor.sum() * 0  # every process must run a backward pass
        return terms


def _checked_term(name: str, term: Any) -> Tensor:
    if isinstance(term, (int, float)):
        return torch.tensor(float(term))
    if not isinstance(term, Tensor) or term.numel() != 1:
        found = f"a tensor of shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
        raise SettingError(
            f"The loss{f' term {name!r}' if name else ''} is {found}, but must be a single number in a tensor. "
            "To return more, use treadle.Result(loss, output=..., target=...)."
        )
    return term.reshape(()) if term.ndim else term


def _checked_per_sample(result: Result, samples: int) -> Tensor | None:
    if result.per_sample is None or not samples:
        return None
    if not isinstance(result.per_sample, Tensor) or result.per_sample.shape != (samples,):
        raise SettingError(f"A Result's per_sample must be a tensor with one loss for each of the {samples} samples.")
    return result.per_sample.detach().clone()


def _checked_weight(weight: Any, samples: int) -> Weight:
    if weight is None or not samples:
        return samples
    if type(weight) is int and weight >= 0:
        return weight
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_cpu:
        return weight.detach().reshape(())
    number = weight.item() if hasattr(weight, "item") and not any(size > 1 for size in weight.shape) else weight
    if not isinstance(number, (int, float)) or not number >= 0:
        raise SettingError(f"A Result's weight is one number, 0 or more, such as mask.sum(). This one is {weight!r}.")
    return number


def backward_nodes(terms: Iterable[Tensor]) -> set[Any]:
    """The steps of the backward pass from some terms, but for the last ones, which outlive it."""
    found: set[Any] = set()
    pending: list[Any] = [term.grad_fn for term in terms]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and node.next_functions:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def _without_nan(gradient: Tensor) -> Tensor:
    return gradient if gradient.is_sparse else gradient.masked_fill(gradient.isnan(), 0)
