"""Distilling a trained model, the teacher, into a network of another architecture, the student."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from treadle._checkpoint.weights import load_weights
from treadle._slim.distillation import DistillationSpec
from treadle._slim.distillation_losses import Comparison, are_comparable
from treadle._slim.model_copy import copy_model
from treadle._slim.plan import StudentPlan
from treadle._slim.slimmed_run import OptimizerFactory, Slimming, Validation
from treadle.errors import SettingError


class Student(NamedTuple):
    """The network to train."""

    model: nn.Module
    """With its first weights. A run that has stored those does not read them here."""
    comparison: Comparison
    """How its outputs are compared with the teacher's."""


class Distilling(Slimming[StudentPlan]):
    """A slimmed run whose narrow model is a student. The other arguments are those of `Slimming`."""

    def __init__(
        self,
        teacher: nn.Module,
        student: Student,
        optimizer: OptimizerFactory,
        train: Iterable[Any],
        folder: Path,
        plan: StudentPlan,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(teacher, optimizer, train, folder, plan, options)
        self._student = student.model.to(self._device)
        self._spec = DistillationSpec(None, None, comparison=student.comparison)

    def _require_possible(self) -> None:
        teacher = copy_model(self.wide)
        with self._reproducibly(), torch.no_grad():
            batch, _ = self._calibration.first_call(teacher)
            call, _ = batch.resized_if_accepted(2, teacher)
            targets = self._spec.targets(teacher, call)
            try:
                outputs = self._spec.targets(copy_model(self._student).eval(), call)
            except Exception as error:  # the model's own code, which may raise anything
                raise SettingError(f"{self._plan.into} cannot take this run's inputs: {error}") from None
        if not are_comparable(self._spec.comparison, outputs, targets):
            raise SettingError(
                f"{self._plan.into} cannot learn this model's outputs. For two samples it gives the shapes "
                f"{[tuple(output.shape) for output in outputs]}, not {[tuple(target.shape) for target in targets]}."
            )

    def _store_narrow_start(self, val: Validation) -> None:
        self._world.on_main(self._store_student)

    def _store_student(self) -> None:
        with self._reproducibly():
            call, _ = self._calibration.first_call(self.wide)
            spec = self._spec.with_variances(copy_model(self.wide), call)
        self._write_start(self._student, spec, prunable_axes=[])

    def _narrow_model(self, weights: Mapping[str, Any], source: Path) -> nn.Module:
        student = copy_model(self._student)
        load_weights(student, weights, source)
        return student.eval()

    def _begin_fine_tuning(self, epochs: int) -> None:
        self._print(f"Distilling into {self._plan.into} for {epochs} epoch(s).")

    def _changed_shapes(self, narrow: nn.Module) -> dict[str, str]:
        return {}
