"""`treadle.slim`, channel pruning from end to end: train with sparsity, prune, and fine-tune. Each phase resumes.

The run's folder is that of the fine-tuning. The phases before it keep their files in `slimming/`.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from treadle import _codec, _seeding
from treadle._checkpoint import tensorfile
from treadle._checkpoint.sources import read_weights
from treadle._checkpoint.store import CheckpointStore
from treadle._checkpoint.weights import load_weights, plain_state_dict, unwrap_model
from treadle._checkpoint.widths import load_pruned_weights
from treadle._data.feeds import feed_for
from treadle._data.sampling.samplers import with_copied_samplers
from treadle._distributed.devices import join_world
from treadle._engine import determinism
from treadle._engine.plan import FitOptions
from treadle._logging.run_logger import RunLogger
from treadle._logging.terminal import text_table
from treadle._report.live import LiveReport
from treadle._report.pruning_comparison import comparison_rows
from treadle._run.files import make_folder, require_local, to_json
from treadle._run.guards import require_still_ours
from treadle._run.inventory import inventory_of
from treadle._run.lock import RunLock, require_room_for_run
from treadle._run.metadata import RunMetadata, read_metadata
from treadle._run.names import is_run, refuse_to_overwrite
from treadle._slim import channel_importance, comparison, pruning, refitting
from treadle._slim.calibration import CalibrationData
from treadle._slim.channel_groups import ChannelGroups
from treadle._slim.distillation import DistillationObjective, DistillationSpec
from treadle._slim.loss_objective import LossObjective, ObjectiveFunction
from treadle._slim.model_copy import copy_model
from treadle._slim.plan import (
    PRUNED_WEIGHTS_FILE,
    SPARSE_RUN_FOLDER,
    WIDE_WEIGHTS_FILE,
    SlimPlan,
    parse_budget,
    slimming_has_begun,
)
from treadle._trainer import Trainer
from treadle.callbacks import Callback, Loop, Sparsity
from treadle.errors import SettingError, did_you_mean, require_whole_number

OptimizerFactory = Callable[[nn.Module], Any]
"""A function from a model to its optimizer, or to a list or dict of them."""
Validation = Iterable[Any] | Mapping[str, Iterable[Any]]
"""A loader, or several by name."""

_SPARSE_CHECKPOINT_EVERY = "1min"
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


def slim(
    model: nn.Module,
    optimizer: OptimizerFactory,
    train: Any,
    val: Any,
    *,
    run_dir: str | Path,
    epochs: int,
    flops: float | None = None,
    parameters: float | None = None,
    channels: float | None = None,
    sparse_epochs: int = 1,
    sparsity: float = 1e-4,
    distil: float = 1.0,
    freeze_statistics: bool = False,
    **options: Any,
) -> nn.Module:
    """Prune whole channels of a trained model, and fine-tune the result with knowledge distillation.

    Give one budget: `flops`, `parameters` or `channels`. Run it again on the same `run_dir`, and it resumes.

    Args:
        model: the trained model. It is left as it is.
        optimizer: a function from a model to its optimizer.
        train: the training data, as a `DataLoader` or a list of batches. It is read several times.
        val: the validation loader, or a dict of them. The first gives the scores before and after.
        run_dir: the folder of the new run.
        epochs: the length of the fine-tuning.
        flops: the fraction of the FLOPs to keep, between 0 and 1.
        parameters: the fraction of the parameters to keep.
        channels: the fraction of the channels to keep.
        sparse_epochs: the length of the training with `Sparsity` before the pruning. With 0 there is none.
        sparsity: the strength of that L1 penalty on BatchNorm's scales.
        distil: the weight of the distillation loss, for differing from `model`. With 0 there is none.
        freeze_statistics: keep BatchNorm's running statistics as they are, as small batches need.
        options: arguments of the `Trainer`, such as `loss`, `metrics` and `schedule`, and of `fit`. It takes none
            of `update`, `steps`, `max_time` and `from_checkpoint`.

    Returns:
        A narrower copy of the model, with the best weights of the fine-tuning.
    """
    measure, share = parse_budget(flops, parameters, channels)
    plan = SlimPlan(measure, share, sparse_epochs, sparsity, distil, freeze_statistics)
    require_local(run_dir, "A slimmed run's folder")
    slimming = Slimming(model, optimizer, train, Path(run_dir).expanduser(), plan, options)
    with slimming.run(val, epochs) as narrow:
        split, loader = next(iter(val.items())) if isinstance(val, Mapping) else ("val", val)
        wide_scores = slimming.evaluator_for(slimming.wide).evaluate(loader)
        narrow_scores = slimming.evaluator_for(narrow).evaluate(loader)
        slimming.compare(split, [wide_scores, narrow_scores], narrow)
    return narrow


class Slimming:
    """One pruning run in its folder. The arguments are those of `slim`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerFactory,
        train: Iterable[Any],
        folder: Path,
        plan: SlimPlan,
        options: Mapping[str, Any],
    ) -> None:
        _validate_arguments(optimizer, train, options)
        self._optimizer = optimizer
        self._train = train
        self._plan = plan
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
        """A copy of the model before pruning."""
        trainer = self.evaluator_for(self.wide)  # moves it to the device
        self._print = trainer.print
        self._device = trainer.device
        self._world = join_world(trainer.device)
        self._calibration = CalibrationData(
            train, self._objective, self._device, options.get("seed", 0), options.get("micro_batch")
        )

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
            needs_pruning = self._world.on_main(lambda: self._open_folder(stack, ["slim.json", *also_writes]))
            if needs_pruning:
                is_sparse = self._train_sparse(val)
                self._world.on_main(lambda: self._prune(is_sparse=is_sparse))
            self._world.on_main(self._remove_sparse_checkpoints)
            self._fine_tune(val, epochs)
            narrow = copy_model(self.wide)
            load_pruned_weights(narrow, read_weights(self._folder, None), self._folder)
            yield narrow

    def compare(
        self, split: str, scores: Sequence[Mapping[str, Any]], narrow: nn.Module, metric_names: Sequence[str] = ()
    ) -> None:
        """Print a table of the scores and costs before and after, and write it to `slim.json`.

        Args:
            split: the name of the data that was scored.
            scores: those of the wide model, and those of the narrow one.
            narrow: the pruned model.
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
        widths = comparison.changed_shapes(self.wide, narrow)
        summary = {"split": split, "before": before, "after": after, "widths": widths}
        content = to_json(summary, indent=2).encode() + b"\n"
        inventory_of(self._folder).write_result(self._folder / "slim.json", content)
        LiveReport(self._folder, RunLogger(None)).write()

    def _open_folder(self, stack: ExitStack, also_writes: Sequence[str]) -> bool:
        """Refuse what cannot work before anything is written, then lock the folder. Return whether to prune."""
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
            self._plan.require_same(metadata["info"]["slim"], folder)
        if is_resuming or has_lost_metadata:
            self._require_same_weights()
        if not (is_resuming and self._pruned_file.exists()):
            self._prunable_channels(self.wide)  # refuses a model that cannot be pruned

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

    def _train_sparse(self, val: Validation) -> bool:
        """Phase 1: train with an L1 penalty on BatchNorm's scales. Return whether there are such weights to prune."""
        if not self._plan.sparse_epochs:
            return False
        if not any(isinstance(layer, _BatchNorm) and layer.affine for layer in self.wide.modules()):
            self._print("The model has no BatchNorm scales to make sparse, so it is cut as it is.")
            return False
        sparse_metadata = read_metadata(self._sparse_folder) or {}
        if sparse_metadata.get("status") in ("finished", "stopped"):
            return True
        self._print(f"Phase 1 of 3: training with sparsity for {self._plan.sparse_epochs} epoch(s).")
        feed = feed_for(with_copied_samplers(self._train), 0, self._world, self._device, training=True)
        sparsity = Sparsity(self._plan.sparsity, shares=[0.5] if feed.batches_per_epoch else [])
        objective = self._objective
        if isinstance(objective, nn.Module):  # a resume that skips this phase would miss what it learnt
            objective = copy.deepcopy(objective)
        trainer = self._make_trainer(
            copy_model(self.wide),
            objective,
            run_dir=self._sparse_folder,
            callbacks=[sparsity],
            info=None,
            settings=None,
            # The pruning reads this run's last checkpoint, and then deletes them all.
            checkpoint_every=self._trainer_options.get("checkpoint_every") or _SPARSE_CHECKPOINT_EVERY,
            pin_every=None,
        )
        with feed.rewinding():  # to where such a resume finds it
            trainer.fit(with_copied_samplers(self._train), val, epochs=self._plan.sparse_epochs, **self._fit_options)
        return True

    def _prune(self, *, is_sparse: bool) -> None:
        """Phase 2: score the channels, remove the least important, refit the layers, and store the result."""
        self._print("Phase 2 of 3: choosing the channels to remove, and refitting the layers that read them.")
        model = copy_model(self.wide)
        if is_sparse:
            load_weights(model, read_weights("last", self._sparse_folder), self._sparse_folder)
        channels = self._prunable_channels(model)
        with self._reproducibly():
            importance = channel_importance.taylor_importance(model, channels, self._calibration.backward_passes)
            keep_mask = pruning.choose_units(channels, importance, self._plan)
            kept_indices = channels.kept_indices(keep_mask)
            narrow = pruning.pruned_copy(model, kept_indices)
            refitting.refit(narrow, model, kept_indices, self._calibration.calls)
            spec = DistillationSpec.for_teacher(self.wide, channels, kept_indices, self._calibration.calls[0])
        self._calibration.calls = []  # frees their memory
        pruned = {"weights": plain_state_dict(narrow), "lesson": spec._asdict(), "inner": channels.prunable_axes}
        tensorfile.write(self._pruned_file, pruned)

    def _remove_sparse_checkpoints(self) -> None:
        """Once the model is pruned, only the sparse run's logs are of use."""
        CheckpointStore(self._sparse_folder).remove_all()

    def _fine_tune(self, val: Validation, epochs: int) -> None:
        """Phase 3: train the pruned model, with knowledge distillation from the wide one."""
        self._print(f"Phase 3 of 3: fine-tuning for {epochs} epoch(s).")
        pruned = tensorfile.read(self._pruned_file)
        narrow = copy_model(self.wide)
        load_pruned_weights(narrow, pruned["weights"], self._pruned_file)
        objective = self._objective
        if self._plan.distil:
            spec = DistillationSpec(**pruned["lesson"])
            objective = DistillationObjective(objective, self.wide, spec, self._plan.distil)
        trainer = self._make_trainer(narrow, objective, run_dir=self._folder)
        trainer.fit(self._train, val, epochs=epochs, **self._fit_options)

    def _make_trainer(self, model: nn.Module, objective: ObjectiveFunction, **overrides: object) -> Trainer:
        """Return a Trainer of all the model's parameters, with the user's options except for the `overrides`."""
        options: dict[str, Any] = {**self._trainer_options, **overrides}
        options["callbacks"] = list(options.get("callbacks", ()))
        if self._plan.freeze_statistics:
            options["callbacks"].append(_FreezeStatistics())
        return Trainer(model.requires_grad_(), self._optimizer, objective=objective, **options)

    def _prunable_channels(self, model: nn.Module) -> ChannelGroups:
        with self._reproducibly():
            batch, _ = self._calibration.first_call(model)
            call, _ = batch.resized_if_accepted(2, model)
            return pruning.prunable_channels(model, call, self._plan, self._calibration.first_call)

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


class _FreezeStatistics(Callback):
    """Keep every BatchNorm's running statistics, while its parameters train. Checkpoints store this class's name."""

    def on_batch(self, trainer: Loop) -> None:
        for layer in trainer.model.modules():
            if isinstance(layer, _BatchNorm):
                layer.training = False
