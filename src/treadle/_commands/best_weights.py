"""Rebuilding a stored run's model with its best weights."""

import shlex
from pathlib import Path

import torch
from torch import nn

from treadle._checkpoint.sources import read_from_folder
from treadle._checkpoint.store import CheckpointStore
from treadle._checkpoint.widths import load_pruned_weights
from treadle._commands import calibrating
from treadle._commands.stored import StoredRun
from treadle._engine.kept_weights import load_stored_weights
from treadle._recipes.core.job import Job
from treadle._run.metadata import read_metadata
from treadle.errors import RunError


def best_model(run: StoredRun, job: Job, label: str | None = None) -> tuple[nn.Module, str]:
    """Return the run's model, on the CPU and in evaluation mode, and a description of its weights.

    The job gets the calibration of that model.

    Args:
        label: other weights than the best, such as `last`.
    """
    description = f"{label!r} weights" if label else describe_weights(run.folder)
    stored = read_from_folder(run.folder, label)
    with torch.random.fork_rng(devices=[]):
        model = job.model(pretrained=False)
    if run.slim:
        load_pruned_weights(model, stored.weights, run.folder)
    else:
        load_stored_weights(model, stored, run.folder)
    calibrating.restore(run, job, model.eval())
    return model.eval(), description


def describe_weights(folder: Path) -> str:
    """Return which weights loading the folder gives: the best, or the last if none has been the best."""
    store = CheckpointStore(folder)
    manifest = store.weights.read_index()
    if manifest is None:
        checkpoint = store.newest()
        if checkpoint is None:
            raise RunError(f"{folder} has no checkpoint yet. Train it first: treadle resume {shlex.quote(str(folder))}")
        manifest = checkpoint.manifest
    if not manifest["best"]:
        return f"last weights (step {manifest['step']}{_why_none_is_best(folder)})"
    metric, best = next(iter(manifest["best"].items()))
    return f"best weights (epoch {best['epoch']}, by {metric})"


def _why_none_is_best(folder: Path) -> str:
    """Return the reason as a clause, or nothing for a run that monitors no value. A NaN is never the best."""
    metadata = read_metadata(folder) or {}
    monitored = next(iter(metadata.get("higher_is_better", {})), None)
    if monitored is None:
        return ""
    if metadata.get("status") in ("finished", "stopped"):
        return f"; {monitored} was never finite"
    return f"; no finite {monitored} yet"
