"""Calling a recipe's loss, objective or `val_objective` on a batch, as a Trainer would when it evaluates."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import treadle
from treadle._recipes.core.job import Job
from treadle._step.loss_weights import LossWeighting


class ScoringFunction:
    """One job's way from a model and a batch to a `Result`. It is fit to be a Trainer's `val_objective`."""

    def __init__(self, job: Job, device: torch.device) -> None:
        scoring = job.scoring()
        self._is_val_objective = scoring.get("val_objective") is not None
        self._function = scoring.get("val_objective") or scoring.get("objective")
        self._loss = None if self._function else LossWeighting(scoring["loss"])
        for function in (self._function, scoring.get("loss")):
            if isinstance(function, nn.Module):
                function.to(device).eval()

    def __call__(self, model: nn.Module, batch: Any) -> treadle.Result:
        if self._function is None:
            inputs, target = batch
            return self.of_output(model(inputs), target)
        returned = self._function(model, batch)
        if isinstance(returned, treadle.Result):
            return returned
        if self._is_val_objective and isinstance(returned, Mapping):  # scores, where an objective's are loss terms
            logs = {name: value for name, value in returned.items() if name != "loss"}
            return treadle.Result(returned.get("loss"), logs=logs)
        return treadle.Result(returned)

    def of_output(self, output: Any, target: Any) -> treadle.Result:
        """Return the result of an output that is known already. Only a recipe with a plain `loss` gives it a loss."""
        if self._loss is None:
            return treadle.Result(None, output, target)
        loss: Tensor = self._loss.call(output, target)
        if self._loss.is_sum:  # which is reported for each sample
            return treadle.Result(loss / len(target), output, target)
        return treadle.Result(loss, output, target, self._loss.weight(output, target))
