"""A slimmed run's folder, and the last phase that pruning and distilling share: the narrow model learns from the wide.

The run's folder is that of this fine-tuning. The phases before it keep their files in `slimming/`.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import nn

from treadle import _codec, _seeding
from treadle._checkpoint import tensorfile
from treadle._checkpoint.sources import read_weights
from treadle._checkpoint.store import CheckpointStore
from treadle._checkpoint.weights import plain_state_dict, unwrap_model
from treadle._distributed.devices import join_world
from treadle._engine import determinism
from treadle._engine.plan import FitOptions
from treadle._logging.run_logger import RunLogger
from treadle._logging.terminal import text_table
from treadle._report.live import LiveReport
from treadle._report.pruning_comparison import comparison_rows
from treadle._run.files import make_folder, to_json
from treadle._run.guards import require_still_ours
from treadle._run.inventory import inventory_of
from treadle._run.lock import RunLock, require_room_for_run
from treadle._run.metadata import RunMetadata, read_metadata
from treadle._run.names import is_run, refuse_to_overwrite
from treadle._slim import comparison
from treadle._slim.calibration import CalibrationData
from treadle._slim.distillation import DistillationObjective, DistillationSpec
from treadle._slim.loss_objective import LossObjective, ObjectiveFunction
from treadle._slim.model_copy import copy_model
from treadle._slim.plan import (
    PRUNED_WEIGHTS_FILE,
    SPARSE_RUN_FOLDER,
    WIDE_WEIGHTS_FILE,
    SlimPlan,
    StudentPlan,
    require_same_plan,
    slimming_has_begun,
)
from treadle._slim.tracing import Axis
from treadle._trainer import Trainer
from treadle.callbacks import Callback
from treadle.errors import SettingError, did_you_mean, require_whole_number

OptimizerFactory = Callable[[nn.Module], Any]
"""A function from a model to its optimizer, or to a list or dict of them."""
Validation = Iterable[Any] | Mapping[str, Iterable[Any]]
"""A loader, or several by name."""

P = TypeVar("P", bound=SlimPlan | StudentPlan)

_EVALUATION_OPTIONS = (
    "val_objective",
    "metrics",
    "seed",
    "device",
    "precision",
    "deterministic",
    "micro_batch",
    "quiet",
)


class Slimming(ABC, Generic[P]):
    """One slimmed run in its folder. The arguments are those of `slim`. A subclass makes the narrow model."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerFactory,
        train: Iterable[Any],
        folder: Path,
        plan: P,
        options: Mapping[str, Any],
    ) -> None:
        _validate_arguments(optimizer, train, options)
        self._optimizer = optimizer
        self._train = train
        self._plan: P = plan
        self._folder = folder
        self._pruned_file = folder / PRUNED_WEIGHTS_FILE
        self._sparse_folder = folder / SPARSE_RUN_FOLDER

        self._fit_options = {key: value for key, value in options.items() if key in FitOptions.__annotations__}
        self._trainer_options = {key: value for key, value in options.items() if key not in self._fit_options}
        self._trainer_options["info"] = {**(options.get("info") or {}), "slim": asdict(plan)}
        loss = self._trainer_options.pop("loss", None)
        objective = self._trainer_options.pop("objective", None)
        self._objective = LossObjective(loss) if objective is None else objective

        self.wide = copy_model(unwrap_model(model)).eval()
        """A copy of the model before slimming, and the teacher.

        Earlier phases run copies of it. A call may change its attributes, and a resume skips those phases.
        """
        trainer = self.evaluator_for(self.wide)  # moves it to the device
        self._print = trainer.print
        self._device = trainer.device
        self._world = join_world(trainer.device)
        self._calibration = CalibrationData(
            train,
            self._objective,
            self._device,
            options.get("seed", 0),
            options.get("micro_batch"),
            options.get("precision", "fp32"),
        )

    @abstractmethod
    def _require_possible(self) -> None:
        """Raise a `SettingError` if the plan cannot work. Nothing has been written yet."""

    @abstractmethod
    def _store_narrow_start(self, val: Validation) -> None:
        """Make the narrow model's first weights, and store them with `_write_start`. Every process calls this."""

    @abstractmethod
    def _narrow_model(self, weights: Mapping[str, Any], source: Path) -> nn.Module:
        """Return a new narrow model with these weights."""

    @abstractmethod
    def _begin_fine_tuning(self, epochs: int) -> None:
        """Say that the last phase begins, and remove what only the earlier ones needed."""

    @abstractmethod
    def _changed_shapes(self, narrow: nn.Module) -> dict[str, str]:
        """Return the `widths` of `slim.json`."""

    def evaluator_for(self, model: nn.Module) -> Trainer:
        """Return a Trainer that evaluates `model`, and has no optimizer or folder."""
        options = {key: self._trainer_options[key] for key in _EVALUATION_OPTIONS if key in self._trainer_options}
        return Trainer(model, objective=self._objective, **options)

    @contextmanager
    def run(self, val: Validation | None, epochs: int, also_writes: Sequence[str] = ()) -> Iterator[nn.Module]:
        """Run the phases that are not yet done, and yield the narrow model.

        The folder stays locked within the context, where the caller may write the files named in `also_writes`.
        """
        if val is None:
            raise SettingError("slim needs validation data, to choose the best weights and to show what was lost.")
        require_whole_number("epochs", epochs, 1)
        with ExitStack() as stack:
            needs_start = self._world.on_main(lambda: self._open_folder(stack, ["slim.json", *also_writes]))
            if needs_start:
                self._store_narrow_start(val)
            self._begin_fine_tuning(epochs)
            self._fine_tune(val, epochs)
            yield self._narrow_model(read_weights(self._folder, None), self._folder)

    def compare(
        self, split: str, scores: Sequence[Mapping[str, Any]], narrow: nn.Module, metric_names: Sequence[str] = ()
    ) -> None:
        """Print a table of the scores and costs before and after, and write it to `slim.json`.

        Args:
            split: the name of the data that was scored.
            scores: those of the wide model, and those of the narrow one.
            narrow: the slimmed model.
            metric_names: the scores to show. By default, every float without a slash in its name.
        """
        self._world.on_main(lambda: self._write_comparison(split, scores, narrow, metric_names))

    def _write_comparison(
        self, split: str, scores: Sequence[Mapping[str, Any]], narrow: nn.Module, metric_names: Sequence[str]
    ) -> None:
        with self._reproducibly():
            call, num_samples = self._calibration.first_call(self.wide)
            wide_costs, narrow_costs = comparison.costs([self.wide, narrow], call, num_samples)
        wide_scores, narrow_scores = scores
        if not metric_names:
            metric_names = [name for name, value in wide_scores.items() if isinstance(value, float) and "/" not in name]
        before = {name: wide_scores[name] for name in metric_names} | wide_costs
        after = {name: narrow_scores[name] for name in metric_names} | narrow_costs
        table = text_table([split, "before", "after", "change"], comparison_rows(before, after))
        self._print(f"\n{table}")
        summary = {"split": split, "before": before, "after": after, "widths": self._changed_shapes(narrow)}
        content = to_json(summary, indent=2).encode() + b"\n"
        inventory_of(self._folder).write_result(self._folder / "slim.json", content)
        LiveReport(self._folder, RunLogger(None)).write()

    def _open_folder(self, stack: ExitStack, also_writes: Sequence[str]) -> bool:
        """Refuse what cannot work before anything is written, then lock the folder.

        Return whether the narrow model's first weights are yet to be made.
        """
        folder = self._folder
        metadata = read_metadata(folder)
        if metadata and "slim" not in metadata["info"]:
            raise SettingError(f"{folder} is another run. Name a new folder for the slimmed one.")
        require_room_for_run(folder, also_writes)
        require_room_for_run(self._sparse_folder)
        if not is_run(folder):
            refuse_to_overwrite(
                folder, filter(Path.exists, [folder / WIDE_WEIGHTS_FILE, self._pruned_file, self._sparse_folder])
            )
        has_lost_metadata = metadata is None and CheckpointStore(folder).newest() is not None
        if has_lost_metadata and not (folder / WIDE_WEIGHTS_FILE).exists():
            raise SettingError(f"{folder} is another run. Name a new folder for the slimmed one.")
        is_resuming = metadata is not None and slimming_has_begun(folder)
        if metadata and is_resuming:
            require_same_plan(self._plan, metadata["info"]["slim"], folder)
        if is_resuming or has_lost_metadata:
            self._require_same_weights()
        if not (is_resuming and self._pruned_file.exists()):
            self._require_possible()

        stack.callback(RunLock(folder, also_writes=also_writes, around_fit=True).release)
        make_folder(folder / "slimming")
        if not is_resuming:
            self._start_afresh()
        if not (metadata and metadata["attempts"]):  # from the fine-tuning on, the Trainer keeps it
            RunMetadata(folder).update(status="slimming", settings={}, info=self._trainer_options["info"])
        return not self._pruned_file.exists()

    def _require_same_weights(self) -> None:
        if _codec.digest(tensorfile.read(self._folder / WIDE_WEIGHTS_FILE)) != _codec.digest(
            plain_state_dict(self.wide)
        ):
            raise SettingError(f"{self._folder} was slimmed from other weights than these. Name another folder.")

    def _start_afresh(self) -> None:
        """Remove what an earlier start left of the first two phases, and store the wide weights."""
        require_still_ours(self._pruned_file)
        self._pruned_file.unlink(missing_ok=True)
        CheckpointStore(self._sparse_folder).remove_all()
        (self._sparse_folder / "run.json").unlink(missing_ok=True)
        tensorfile.write(self._folder / WIDE_WEIGHTS_FILE, plain_state_dict(self.wide))

    def _write_start(self, narrow: nn.Module, spec: DistillationSpec, prunable_axes: Sequence[Axis]) -> None:
        content = {"weights": plain_state_dict(narrow), "lesson": spec._asdict(), "inner": prunable_axes}
        tensorfile.write(self._pruned_file, content)

    def _fine_tune(self, val: Validation, epochs: int) -> None:
        """Train the narrow model, with knowledge distillation from the wide one."""
        start = tensorfile.read(self._pruned_file)
        narrow = self._narrow_model(start["weights"], self._pruned_file)
        objective = self._objective
        if self._plan.distil:
            spec = DistillationSpec(**start["lesson"])
            objective = DistillationObjective(objective, self.wide, spec, self._plan.distil)
        trainer = self._make_trainer(narrow, objective, run_dir=self._folder)
        trainer.fit(self._train, val, epochs=epochs, **self._fit_options)

    def _make_trainer(self, model: nn.Module, objective: ObjectiveFunction, **overrides: object) -> Trainer:
        """Return a Trainer of all the model's parameters, with the user's options except for the `overrides`."""
        options: dict[str, Any] = {**self._trainer_options, **overrides}
        options["callbacks"] = [*options.get("callbacks", ()), *self._own_callbacks()]
        return Trainer(model.requires_grad_(), self._optimizer, objective=objective, **options)

    def _own_callbacks(self) -> list[Callback]:
        """Return the callbacks that every training has, beside the user's."""
        return []

    @contextmanager
    def _reproducibly(self) -> Iterator[None]:
        """Choose kernels as training does, and leave the random generators as they were."""
        with (
            _seeding.preserving_rng(self._device),
            determinism.using_kernels(deterministic=self._trainer_options.get("deterministic", True)),
        ):
            yield


def _validate_arguments(optimizer: object, train: object, options: Mapping[str, object]) -> None:
    if not callable(optimizer):
        raise SettingError("slim makes new models, so it needs a function from a model to its optimizer.")
    has_loss = options.get("loss") is not None
    has_objective = options.get("objective") is not None
    if "update" in options or has_loss == has_objective:
        raise SettingError("slim needs either loss= or objective=, and cannot take update=.")
    if options.get("max_time") is not None:
        raise SettingError("slim cannot pause at a time limit, so leave max_time out. It resumes after a signal.")
    if options.get("from_checkpoint") is not None:
        raise SettingError("slim starts from the model that it is given, so leave from_checkpoint out.")
    known = {*inspect.signature(Trainer).parameters, *FitOptions.__annotations__} - {"steps"}
    for name in options:
        if name not in known:
            raise SettingError(f"slim has no argument {name!r}.{did_you_mean(name, known)}")
    if isinstance(train, Iterator):
        raise SettingError("slim reads the training data several times. Pass a DataLoader or a list of batches.")
