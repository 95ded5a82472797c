"""Knowledge distillation: fine-tuning the pruned model (the student) to imitate the wide one (the teacher).

The student learns the teacher's outputs, and the features that the teacher's last layer reads.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from treadle import _nest
from treadle._slim.channel_groups import ChannelGroups, KeptIndices
from treadle._slim.loss_objective import ObjectiveFunction
from treadle._step.model_calls import ModelCall, recording_calls
from treadle._step.objective import Result

_LOSS_NAME = "loss/distil"


class RecordedCall(NamedTuple):
    """One call of a model."""

    call: ModelCall
    activations: list[Tensor]
    """What is distilled: the last layer's input, if there is such a layer, and then the floating-point outputs."""


class DistillationSpec(NamedTuple):
    """Which activations of the student and the teacher are compared. A run stores the fields by name."""

    last_layer: str | None
    """The name of the last linear layer or convolution, whose input is compared. With None, only the outputs are."""
    kept: Tensor | None
    """The indices of that layer's input channels that the student has. None if it has them all."""
    variances: Sequence[float] = ()
    """The variance of each of the teacher's activations. Dividing by it makes the loss independent of their scale."""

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
        variances = [target.float().var(correction=0).item() for target in spec.targets(teacher, call)]
        return spec._replace(variances=variances)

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
        calls: list[ModelCall] = []

        def record(_: nn.Module, args: object, output: object) -> None:
            outputs = [leaf for leaf in _nest.leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
            recorded.append(RecordedCall(calls.pop(), features[-1:] + outputs))

        with ExitStack() as hooks:
            if self.last_layer is not None:
                layer = model.get_submodule(self.last_layer)
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: features.append(args[0])))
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
        distillation_loss = self._distillation_loss(recorded[0])
        terms: dict[str, Any] = dict(result.loss) if isinstance(result.loss, Mapping) else {"": result.loss}
        weight: Any = result.weight
        if weight is not None and not isinstance(weight, Mapping):  # the new term is a mean over the samples
            weight = dict.fromkeys(terms, weight)
        terms[_LOSS_NAME] = self._weight * distillation_loss
        return replace(result, loss=terms, weight=weight)

    def _distillation_loss(self, student: RecordedCall) -> Tensor | int:
        """Return the sum of the activations' mean squared errors, each divided by its target's variance."""
        targets = self._spec.targets(self._teacher[0], student.call)
        errors = []
        for activation, target, variance in zip(student.activations, targets, self._spec.variances, strict=False):
            if activation.shape == target.shape and 0 < variance < torch.inf:
                errors.append((activation.float() - target.float()).square().mean() / variance)
        return sum(errors)
