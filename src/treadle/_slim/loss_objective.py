"""A loss function in the form of an objective, so that pruning and distillation deal with objectives only."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from treadle._step.loss_weights import LossWeighting
from treadle._step.objective import Result

ObjectiveFunction = Callable[[nn.Module, Any], Any]
"""The Trainer's `objective=`: a function of the model and a batch."""


class LossObjective(nn.Module):
    """The Trainer's `loss=`, as an objective."""

    def __init__(self, loss: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.loss = loss  # checkpoints name a loss module's tensors after this attribute
        self._weighting = LossWeighting(loss)

    def forward(self, model: nn.Module, batch: Any) -> Result:
        output = model(batch[0])
        target = batch[1]
        divisor = len(target) if self._weighting.is_sum else 1
        loss = self.loss(output, target) / divisor
        num_samples = len(output) if isinstance(output, Tensor) else 0
        per_sample = self._weighting.per_sample(output, target, num_samples)
        return Result(loss, output, target, self._weighting.weight(output, target), per_sample=per_sample)
