"""`treadle.load`: a run's trained model, for inference in the user's own program."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor, nn

import treadle
from treadle._checkpoint import tensorfile
from treadle._checkpoint.sources import read_weights_and_extras
from treadle._checkpoint.weights import unwrap_model
from treadle._checkpoint.widths import load_pruned_weights
from treadle._commands import calibrating
from treadle._commands.best_weights import best_model
from treadle._commands.folds.ensemble import FoldEnsemble
from treadle._commands.folds.members import average
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import make_loader
from treadle._engine.kept_weights import load_stored_weights
from treadle._formats.tables import text_encoding
from treadle._migration.checkpoint import migrate_pruned_weights
from treadle._recipes.core.decisions.mixin import as_classifier
from treadle._recipes.core.export_spec import ExportedModel, export_metadata
from treadle._recipes.core.job import Job
from treadle._remote import reading
from treadle._remote.location import local_path
from treadle._run.files import require_local
from treadle._run.folds import refuse_cross_validation
from treadle._run.metadata import not_a_run_error, read_metadata
from treadle._slim.plan import PRUNED_WEIGHTS_FILE
from treadle.errors import SettingError, warn


class Predictor(ExportedModel):
    """A trained model, as `treadle.load` returns it.

    Called on tensors, it is what `treadle export` writes. `about` is that file's metadata. A classifier gives
    its probabilities alone, and `decide` predicts the classes from those.

    Args:
        model: the model, with its trained weights.
        job: the run's recipe, with its settings and facts.
        recipe: the recipe's name.
    """

    def __init__(self, model: nn.Module, job: Job, recipe: str) -> None:
        spec = job.export_spec()
        super().__init__(model, spec)
        self.about: dict[str, Any] = {"recipe": recipe, **export_metadata(spec)}
        self._job = job
        classifier = as_classifier(job.recipe)
        self._rule = classifier.decision_rule() if classifier else None

    def forward(self, *inputs: Tensor) -> Any:
        outputs = super().forward(*inputs)
        return outputs[0] if self._rule and isinstance(outputs, tuple) else outputs

    def decide(self, probabilities: Tensor | np.ndarray) -> Any:
        """Return the name of the class that the run's decision rule predicts, or for several labels a list of names.

        Args:
            probabilities: one sample's. For a batch of them, the result is a list with an item for each sample.
        """
        if self._rule is None:
            raise SettingError(f"This {self.about['recipe']} run predicts no classes, so there is nothing to decide.")
        rows = torch.as_tensor(probabilities, dtype=torch.float32)
        predict = self._rule.labels if self._rule.task.multilabel else self._rule.names
        return predict(rows) if rows.ndim > 1 else predict(rows[None])[0]

    def predict(self, *inputs: str | os.PathLike[str]) -> list[tuple[str, np.ndarray]]:
        """Return each sample's name and prediction.

        Args:
            inputs: files and folders, as `treadle predict` takes them.
        """
        if not inputs or not all(isinstance(path, (str, os.PathLike)) for path in inputs):
            raise SettingError("predict takes files or folders, as in predict('a.jpg', 'more/'). For a list: *paths.")
        for path in inputs:
            require_local(path, "An input")
        with text_encoding(self._job.settings.encoding):
            dataset, forward = self._job.unlabelled([os.fspath(path) for path in inputs])
            trainer = treadle.Trainer(self.model, device=next(self.parameters()).device)
            predictions = trainer.predict(make_loader(self._job, dataset), forward)
        return [(dataset.sample_name(index), prediction.numpy()) for index, prediction in enumerate(predictions)]


class _MeanPredictor(Predictor):
    """The mean of the predictions of a cross-validation's folds. Its `model` is the list of their predictors."""

    def __init__(self, folds: Sequence[Predictor]) -> None:
        super().__init__(nn.ModuleList(folds), folds[0]._job, folds[0].about["recipe"])
        self._folds = folds

    def forward(self, *inputs: Tensor) -> Any:
        for key in ("inputs", "preprocessing"):
            if any(fold.about[key] != self.about[key] for fold in self._folds):
                raise SettingError(
                    "Each fold has learnt a preprocessing of its own, so no tensor suits them all. Use predict(files), "
                    "or load one fold."
                )
        return average([fold(*inputs) for fold in self._folds], self._job)

    def predict(self, *inputs: str | os.PathLike[str]) -> list[tuple[str, np.ndarray]]:
        means = []
        for of_sample in zip(*(fold.predict(*inputs) for fold in self._folds), strict=True):
            predictions = [torch.from_numpy(prediction) for _, prediction in of_sample]
            means.append((of_sample[0][0], average(predictions, self._job).numpy()))
        return means


@overload
def load(
    run: str | Path, *, weights: str | None = None, scale: float | None = None, long_side: int | None = None
) -> Predictor: ...
@overload
def load(run: str | Path, model: nn.Module, *, weights: str | None = None) -> nn.Module: ...


def load(
    run: str | Path,
    model: nn.Module | None = None,
    *,
    weights: str | None = None,
    scale: float | None = None,
    long_side: int | None = None,
) -> nn.Module:
    """Return a run's best model, in evaluation mode. That of a cross-validation is its folds' ensemble.

    Args:
        run: the run's folder or URL.
        model: for a run of your own script, a model that is built as it was there. It gets the weights, and for a
            slimmed run the pruned layers. The runs of the `treadle` command need none.
        weights: other weights than the best, such as `"last"` or `"best:val/f1"`.
        scale: for a `detect` or `segment` run, the factor by which `predict` resizes every image, as for a mosaic.
        long_side: for such a run, the longer side to which `predict` resizes every image, as for photos.
    """
    resizing = {} if scale is None and long_side is None else {"scale": scale, "long_side": long_side}
    if resizing and model is not None:
        raise SettingError("scale and long_side are for predict, which your own model lacks. Leave out the model.")
    needs = reading.ALL_WEIGHTS if weights and model is None else reading.weights(weights)
    with reading.fetched(local_path(run), needs) as folder:
        return _load(folder, model, weights, resizing)


def _load(
    folder: Path, model: nn.Module | None, weights: str | None, resizing: Mapping[str, float | None]
) -> nn.Module:
    metadata = read_metadata(folder)
    if metadata is None:
        raise not_a_run_error(folder)
    if model is not None:
        refuse_cross_validation(folder, "loading into your own model")
        _load_into(unwrap_model(model), folder, weights, is_slimmed="slim" in metadata["info"])
        return model.eval()
    if "recipe" not in metadata["info"]:
        raise SettingError(f"{folder} was made by a script, so pass its model too: treadle.load(run, model).")
    stored = StoredRun.open(folder)
    if not resizing.keys() <= stored.config.settings.FOR_SCORING:
        raise SettingError(f"{folder} is a {stored.config.recipe} run, which takes neither scale nor long_side here.")
    config = stored.overridden({"device": "cpu", "workers": 0, **resizing}, trains=False)
    if stored.num_folds:
        return _load_folds(FoldEnsemble(stored, config, weights, warn), config.recipe)
    job = stored.make_job(config, warn)
    model, _ = best_model(stored, job)
    if weights:
        load_stored_weights(model, read_weights_and_extras(weights, folder), folder)
        calibrating.restore(stored, job, model)
    return Predictor(model, job, stored.config.recipe)


def _load_folds(ensemble: FoldEnsemble, recipe: str) -> Predictor:
    predictors = [Predictor(model, job, recipe) for job, model in ensemble.members]
    return predictors[0] if len(predictors) == 1 else _MeanPredictor(predictors)


def _load_into(model: nn.Module, folder: Path, weights: str | None, *, is_slimmed: bool) -> None:
    stored_weights = read_weights_and_extras(weights or folder, folder)
    if is_slimmed:
        pruned = migrate_pruned_weights(tensorfile.read(folder / PRUNED_WEIGHTS_FILE))
        load_pruned_weights(model, stored_weights.weights, folder, pruned["inner"])
    else:
        load_stored_weights(model, stored_weights, folder)
