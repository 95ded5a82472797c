"""Knowledge distillation: training a narrow model (the student) to imitate a wide one (the teacher).

The student learns the teacher's outputs. A pruned one also learns the features that the teacher's last layer reads, and
in a transformer the last tokens.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from treadle import _nest
from treadle._slim.channel_groups import ChannelGroups, KeptIndices
from treadle._slim.distillation_losses import Comparison, distillation_loss
from treadle._slim.loss_objective import ObjectiveFunction
from treadle._step.model_calls import ModelCall, recording_calls
from treadle._step.objective import Result

_LOSS_NAME = "loss/distil"


class RecordedCall(NamedTuple):
    """One call of a model."""

    call: ModelCall
    activations: list[Tensor]
    """What is distilled: the last layer's input and the tokens, if there are any, then the floating-point outputs."""


class DistillationSpec(NamedTuple):
    """Which activations of the student and the teacher are compared. A run stores the fields by name."""

    last_layer: str | None
    """The name of the last linear layer or convolution, whose input is compared. With None, only the outputs are."""
    kept: Tensor | None
    """The indices of that layer's input channels that the student has. None if it has them all."""
    variances: Sequence[float] = ()
    """The variance of each of the teacher's activations. Dividing by it makes the loss independent of their scale."""
    token_layer: str | None = None
    """The name of a transformer's last LayerNorm, whose outputs are compared."""
    comparison: Comparison = "values"

    @classmethod
    def for_teacher(
        cls, teacher: nn.Module, channels: ChannelGroups, kept_indices: KeptIndices, call: ModelCall
    ) -> "DistillationSpec":
        """Find the teacher's last layer, and measure the variances on one call."""
        last_use = channels.weight_uses[-1]
        name = last_use.weight_name.removesuffix(".weight")
        layer = dict(teacher.named_modules()).get(name)
        if isinstance(layer, (nn.Linear, _ConvNd)) and last_use.input_dim is not None:
            indices = kept_indices.get(last_use.input_axis)
            spec = cls(name, None if indices is None else torch.from_numpy(indices))
        else:
            spec = cls(None, None)
        if channels.has_heads.any():
            spec = spec._replace(token_layer=_last_token_norm(teacher, call))
        return spec.with_variances(teacher, call)

    def with_variances(self, teacher: nn.Module, call: ModelCall) -> "DistillationSpec":
        """Return a copy with the variances of the teacher's activations on one call."""
        variances = [target.float().var(correction=0).item() for target in self.targets(teacher, call)]
        return self._replace(variances=variances)

    @torch.no_grad()
    def targets(self, teacher: nn.Module, call: ModelCall) -> list[Tensor]:
        """Return the teacher's activations, with only those channels of the features that the student has."""
        with self.recording(teacher) as recorded:
            call.run_on(teacher)
        targets = recorded[0].activations
        if self.last_layer is not None and self.kept is not None:
            channel_dim = 1 - teacher.get_parameter(f"{self.last_layer}.weight").ndim  # counted from the end
            targets[0] = targets[0].index_select(channel_dim, self.kept.to(targets[0].device))
        return targets

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[list[RecordedCall]]:
        """Yield a list that gains an entry at each call of the model."""
        recorded: list[RecordedCall] = []
        features: list[Tensor] = []
        tokens: list[Tensor] = []
        calls: list[ModelCall] = []

        def record(_: nn.Module, args: object, output: object) -> None:
            outputs = [leaf for leaf in _nest.leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
            recorded.append(RecordedCall(calls.pop(), features[-1:] + tokens + outputs))
            tokens.clear()

        with ExitStack() as hooks:
            if self.last_layer is not None:
                layer = model.get_submodule(self.last_layer)
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: features.append(args[0])))
            if self.token_layer is not None:
                norm = model.get_submodule(self.token_layer)
                hooks.enter_context(norm.register_forward_hook(lambda _, args, output: tokens.append(output)))
            hooks.enter_context(recording_calls(model, calls.append))
            hooks.enter_context(model.register_forward_hook(record))
            yield recorded


class DistillationObjective(nn.Module):
    """The user's objective, plus the distillation loss in training."""

    def __init__(self, objective: ObjectiveFunction, teacher: nn.Module, spec: DistillationSpec, weight: float) -> None:
        super().__init__()
        self.objective = objective  # checkpoints name an objective module's tensors after this attribute
        self._teacher = [teacher.eval()]  # in a list it is no submodule, and so is in no checkpoint
        self._spec = spec
        self._weight = weight

    def forward(self, model: nn.Module, batch: Any) -> Any:
        if not model.training:
            return self.objective(model, batch)
        with self._spec.recording(model) as recorded:
            result = self.objective(model, batch)
        if not isinstance(result, Result):
            result = Result(result)
        student = recorded[0]
        targets = self._spec.targets(self._teacher[0], student.call)
        loss = distillation_loss(self._spec.comparison, student.activations, targets, self._spec.variances)
        terms: dict[str, Any] = dict(result.loss) if isinstance(result.loss, Mapping) else {"": result.loss}
        weight: Any = result.weight
        if weight is not None and not isinstance(weight, Mapping):  # the new term is a mean over the samples
            weight = dict.fromkeys(terms, weight)
        terms[_LOSS_NAME] = self._weight * loss
        return replace(result, loss=terms, weight=weight)


@torch.no_grad()
def _last_token_norm(model: nn.Module, call: ModelCall) -> str | None:
    """Return the name of the last LayerNorm to give (samples, tokens, channels).

    Each token is a target of its own, so a few hundred images teach far more than their pooled features would.
    """
    names: list[str] = []

    def record(name: str, layer: nn.Module, args: object, output: Tensor) -> None:
        if output.ndim == 3:
            names.append(name)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.LayerNorm):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        call.run_on(model)
    return names[-1] if names else None
