"""A run's best model, in the user's own program."""

import os
from pathlib import Path
from typing import Any, overload

import numpy as np
from torch import nn

import treadle
from treadle._checkpoint import tensorfile
from treadle._checkpoint.sources import read_stored
from treadle._checkpoint.weights import unwrapped
from treadle._checkpoint.widths import take_widths
from treadle._commands import parts
from treadle._commands.stored import StoredRun
from treadle._engine.kept_weights import load_stored
from treadle._formats.tables import text_encoding
from treadle._recipes.core.export_spec import ExportedModel
from treadle._recipes.core.job import Job
from treadle._run.metadata import not_a_run, read_metadata
from treadle._slim.plan import CUT
from treadle.errors import SettingError, warn


class Predictor(ExportedModel):
    """Called on tensors, it is what `treadle export` writes. `about` is that file's metadata."""

    def __init__(self, model: nn.Module, job: Job, recipe: str) -> None:
        interface = job.export_spec()
        super().__init__(model, interface)
        self.about: dict[str, Any] = {"recipe": recipe, **interface.about()}
        self._job = job

    def predict(self, *inputs: str | os.PathLike[str]) -> list[tuple[str, np.ndarray]]:
        """Each sample's name and answer, for the files and folders that `treadle predict` takes."""
        if not inputs or not all(isinstance(own, (str, os.PathLike)) for own in inputs):
            raise SettingError("predict takes files or folders, as in predict('a.jpg', 'more/'). For a list: *paths.")
        with text_encoding(self._job.settings.encoding):
            dataset, forward = self._job.unlabelled([os.fspath(own) for own in inputs])
            trainer = treadle.Trainer(self.model, device=next(self.parameters()).device)
            answers = trainer.predict(parts.loader(self._job, dataset), forward)
        return [(dataset.sample_name(index), own.numpy()) for index, own in enumerate(answers)]


@overload
def load(run: str | Path, *, weights: str | None = None) -> Predictor: ...
@overload
def load(run: str | Path, model: nn.Module, *, weights: str | None = None) -> nn.Module: ...


def load(run: str | Path, model: nn.Module | None = None, *, weights: str | None = None) -> nn.Module:
    """A run's best model, or that with other `weights`, such as `"last"` or `"best:val/f1"`, in evaluation mode.

    The command's runs need no more. For a run of your own script, pass a `model` built as it was there: it gets the
    weights, and for a slimmed run the narrow layers.
    """
    folder = Path(run).expanduser()
    record = read_metadata(folder)
    if record is None:
        raise not_a_run(folder)
    if model is not None:
        kept = read_stored(weights or folder, folder)
        if "slim" in record["info"]:
            take_widths(unwrapped(model), kept.weights, folder, tensorfile.read(folder / CUT).get("inner"))
        else:
            load_stored(unwrapped(model), kept, folder)
        return model.eval()
    if "recipe" not in record["info"]:
        raise SettingError(f"{folder} was made by a script, so pass its model too: treadle.load(run, model).")
    stored = StoredRun.open(folder)
    job = parts.job_for(stored, stored.overridden({"device": "cpu", "workers": 0}, trains=False), warn)
    model = parts.best_model(stored, job)[0]
    if weights:
        load_stored(model, read_stored(weights, folder), folder)
    return Predictor(model, job, stored.config.recipe)
