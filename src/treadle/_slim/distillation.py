"""Fine-tuning the narrow model towards the wide one: its outputs, and the features that its last layer reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from treadle import _nest
from treadle._slim.structure import Structure
from treadle._slim.tracing import Axis
from treadle._step.loss_weights import LossWeighting
from treadle._step.model_calls import Call, keeping_calls
from treadle._step.objective import Result

_TERM = "loss/distil"


class Lesson(NamedTuple):
    last_layer: str | None
    kept: Tensor | None
    """Which of that layer's inputs the narrow model has."""
    variances: Sequence[float] = ()
    """Of each thing that is compared, so that the term does not depend on its unit."""

    @classmethod
    def of(cls, teacher: nn.Module, structure: Structure, places: Mapping[Axis, np.ndarray], call: Call) -> "Lesson":
        last = structure.products[-1]
        name, kept = last.weight.removesuffix(".weight"), places.get((last.weight, int(last.reads != 0)))
        is_layer = isinstance(dict(teacher.named_modules()).get(name), (nn.Linear, _ConvNd)) and last.reads is not None
        lesson = cls(name, None if kept is None else torch.from_numpy(kept)) if is_layer else cls(None, None)
        return lesson._replace(
            variances=[own.float().var(correction=0).item() for own in lesson.taught_by(teacher, call)]
        )

    @torch.no_grad()
    def taught_by(self, teacher: nn.Module, call: Call) -> list[Tensor]:
        with self.watching(teacher) as seen:
            call.on(teacher)
        values = seen[0][1]
        if self.last_layer is not None and self.kept is not None:
            dim = 1 - teacher.get_parameter(f"{self.last_layer}.weight").ndim
            values[0] = values[0].index_select(dim, self.kept.to(values[0].device))
        return values

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[list[tuple[Call, list[Tensor]]]]:
        """Gathers each call of the model, with the tensors to compare."""
        seen: list[tuple[Call, list[Tensor]]] = []
        features: list[Tensor] = []
        calls: list[Call] = []

        def note(_: nn.Module, args: Any, output: Any) -> None:
            outputs = [own for own in _nest.leaves(output) if isinstance(own, Tensor) and own.is_floating_point()]
            seen.append((calls.pop(), features[-1:] + outputs))

        with ExitStack() as hooks:
            if self.last_layer is not None:
                last = model.get_submodule(self.last_layer)
                hooks.enter_context(last.register_forward_pre_hook(lambda _, args: features.append(args[0])))
            hooks.enter_context(keeping_calls(model, calls.append))
            hooks.enter_context(model.register_forward_hook(note))
            yield seen


class Distilling(nn.Module):
    """An objective with one more term in training. The teacher is no child of it, and so is in no checkpoint."""

    def __init__(self, objective: Callable[[Any, Any], Any], teacher: nn.Module, lesson: Lesson, weight: float) -> None:
        super().__init__()
        self.objective, self._teacher, self._lesson, self._weight = objective, [teacher.eval()], lesson, weight

    def forward(self, model: nn.Module, batch: Any) -> Any:
        if not model.training:
            return self.objective(model, batch)
        with self._lesson.watching(model) as seen:
            result = self.objective(model, batch)
        result, (call, ours) = result if isinstance(result, Result) else Result(result), seen[0]
        errors = [
            (own.float() - theirs.float()).square().mean() / variance
            for own, theirs, variance in zip(
                ours, self._lesson.taught_by(self._teacher[0], call), self._lesson.variances, strict=False
            )
            if own.shape == theirs.shape and 0 < variance < torch.inf
        ]
        terms: dict[str, Any] = dict(result.loss) if isinstance(result.loss, Mapping) else {"": result.loss}
        weight: Any = result.weight
        if weight is not None and not isinstance(weight, Mapping):  # the new term is a mean over the samples
            weight = dict.fromkeys(terms, weight)
        terms[_TERM] = self._weight * sum(errors)
        return replace(result, loss=terms, weight=weight)


class AsObjective(nn.Module):
    """The Trainer's `loss=`, as an objective."""

    def __init__(self, loss: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.loss, self._rule = loss, LossWeighting(loss)

    def forward(self, model: nn.Module, batch: Any) -> Result:
        output, target = model(batch[0]), batch[1]
        loss = self.loss(output, target) / (len(target) if self._rule.is_sum else 1)
        each = self._rule.per_sample(output, target, len(output) if isinstance(output, Tensor) else 0)
        return Result(loss, output, target, self._rule.weight(output, target), per_sample=each)
