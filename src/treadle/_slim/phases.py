"""`treadle.slim`, structured pruning from end to end: train with sparsity, prune, and fine-tune. Each phase resumes."""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from treadle._checkpoint.sources import read_weights
from treadle._checkpoint.store import CheckpointStore
from treadle._checkpoint.weights import load_weights
from treadle._checkpoint.widths import load_pruned_weights
from treadle._data.feeds import feed_for
from treadle._data.sampling.samplers import with_copied_samplers
from treadle._run.files import reporting_write_errors, require_local
from treadle._run.metadata import read_metadata
from treadle._slim import channel_importance, comparison, pruning, refitting
from treadle._slim.channel_groups import ChannelGroups
from treadle._slim.distillation import DistillationSpec
from treadle._slim.model_copy import copy_model
from treadle._slim.plan import (
    SlimPlan,
    parse_budget,
)
from treadle._slim.slimmed_run import OptimizerFactory, Slimming, Validation
from treadle._slim.transformer_blocks import TokenWeights
from treadle.callbacks import Callback, Loop, Sparsity

_SPARSE_CHECKPOINT_EVERY = "1min"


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
    """Prune a trained model's channels and attention heads, and fine-tune the result with knowledge distillation.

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
    slimming = Pruning(model, optimizer, train, Path(run_dir).expanduser(), plan, options)
    with slimming.run(val, epochs) as narrow:
        split, loader = next(iter(val.items())) if isinstance(val, Mapping) else ("val", val)
        wide_scores = slimming.evaluator_for(slimming.wide).evaluate(loader)
        narrow_scores = slimming.evaluator_for(narrow).evaluate(loader)
        slimming.compare(split, [wide_scores, narrow_scores], narrow)
    return narrow


class Pruning(Slimming[SlimPlan]):
    """A slimmed run whose narrow model is cut from the wide one."""

    def _require_possible(self) -> None:
        self._prunable_channels(copy_model(self.wide))

    def _store_narrow_start(self, val: Validation) -> None:
        is_sparse = self._train_sparse(val)
        self._world.on_main(lambda: self._prune(is_sparse=is_sparse))

    def _narrow_model(self, weights: Mapping[str, Any], source: Path) -> nn.Module:
        narrow = copy_model(self.wide)
        load_pruned_weights(narrow, weights, source)
        return narrow

    def _begin_fine_tuning(self, epochs: int) -> None:
        self._world.on_main(CheckpointStore(self._sparse_folder).remove_all)  # only that run's logs are still of use
        self._print(f"Phase 3 of 3: fine-tuning for {epochs} epoch(s).")

    def _changed_shapes(self, narrow: nn.Module) -> dict[str, str]:
        return comparison.changed_shapes(self.wide, narrow)

    def _own_callbacks(self) -> list[Callback]:
        return [_FreezeStatistics()] if self._plan.freeze_statistics else []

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
            token_weights = TokenWeights()
            backward_passes = partial(token_weights.recording, self._calibration.backward_passes)
            importance = channel_importance.taylor_importance(model, channels, backward_passes)
            keep_mask = pruning.choose_units(channels, importance, self._plan)
            kept_indices = channels.kept_indices(keep_mask)
            narrow = pruning.pruned_copy(model, kept_indices)
            scratch = self._pruned_file.parent
            with self._calibration.autocast(), reporting_write_errors(scratch):
                refitting.refit(narrow, model, kept_indices, self._calibration.calls, token_weights, scratch)
            teacher = copy_model(self.wide)
            spec = DistillationSpec.for_teacher(teacher, channels, kept_indices, self._calibration.calls[0])
        self._calibration.calls = []  # frees their memory
        self._write_start(narrow, spec, channels.prunable_axes)

    def _prunable_channels(self, model: nn.Module) -> ChannelGroups:
        with self._reproducibly():
            batch, _ = self._calibration.first_call(model)
            call, _ = batch.resized_if_accepted(2, model)
            return pruning.prunable_channels(model, call, self._plan, self._calibration.first_call)


class _FreezeStatistics(Callback):
    """Keep every BatchNorm's running statistics, while its parameters train. Checkpoints store this class's name."""

    def on_batch(self, trainer: Loop) -> None:
        for layer in trainer.model.modules():
            if isinstance(layer, _BatchNorm):
                layer.training = False
