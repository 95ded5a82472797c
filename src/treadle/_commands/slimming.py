"""`treadle slim`, and `treadle resume` of its run."""

from functools import partial
from pathlib import Path

from torch import nn

from treadle._checkpoint import tensorfile
from treadle._checkpoint.widths import take_widths
from treadle._commands import parts
from treadle._commands.config import Config
from treadle._commands.stored import StoredRun
from treadle._engine.command_context import run_by_command
from treadle._recipes.core import training
from treadle._recipes.core.job import Job
from treadle._run.lock import require_room_for_run
from treadle._run.names import RESULTS
from treadle._slim.phases import Slimming
from treadle._slim.plan import WIDE, SlimPlan
from treadle.errors import SettingError


def slim(source: StoredRun, config: Config, folder: Path, plan: SlimPlan) -> None:
    require_room_for_run(folder, RESULTS)  # before the data is read
    job = parts.job_for(source, config)
    _slim(job, parts.best_model(source, job)[0], config, folder, plan, accept_changes=False)


def resume(run: StoredRun, config: Config) -> None:
    assert run.slim is not None
    job = parts.job_for(run, config)
    wide = job.model(pretrained=False)
    take_widths(wide, tensorfile.read(run.folder / WIDE), run.folder / WIDE)
    _slim(job, wide, config, run.folder, run.slim, accept_changes=True)


@run_by_command()
def _slim(job: Job, wide: nn.Module, config: Config, folder: Path, plan: SlimPlan, *, accept_changes: bool) -> None:
    if not any(isinstance(layer, nn.Conv2d) for layer in wide.modules()):
        raise SettingError(
            f"A {config.recipe} model cannot be slimmed: it has no convolutions, whose channels slimming removes. "
            "For a smaller one, train with a lower width or fewer members."
        )
    settings, loader, trained_on = config.settings, partial(parts.loader, job), job.facts.get("data")
    sets = job.read(config.data)
    if job.facts.get("data") != trained_on:
        raise SettingError(
            f"{config.data} does not hold the files that the run was trained on, so what was held out then could be "
            "trained on now. Give data=PATH of the data as it was."
        )
    options = parts.for_training(job, config) | parts.for_fit(settings, accept_changes=accept_changes)
    options["callbacks"] = training.run_callbacks(wide, job.fine_tuning.head(wide), settings)
    options["callbacks"] += job.monitoring.callbacks(sets["val"], loader)
    slimming = Slimming(
        wide,
        lambda model: training.optimizer(model, job.fine_tuning.head(model), settings),
        loader(sets["train"], training=True),
        folder,
        plan,
        options,
    )
    with slimming.run(loader(sets["val"]), settings.epochs, [parts.SCORES]) as narrow:
        split = "test" if "test" in sets else "val"
        which = parts.which_weights(folder)
        before, after = (parts.scores_of(job, slimming.judge(each), sets[split]) for each in (slimming.wide, narrow))
        name, trivial = job.reporting.trivial_baseline(sets[split])
        parts.show(job, split, {which: after, "before slimming": before, name: trivial})
        slimming.compare(split, [before, after], narrow, parts.headline_of(job, after))
        parts.keep_scores(job, folder, split, which, after, unslimmed=before, trivial=trivial)
