"""`treadle replay`: rebuilding the batch of one training step, with its augmentation."""

from pathlib import Path

from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.stored import StoredRun
from treadle._commands.trainer_setup import make_loader
from treadle._data.feeds import replay_batch
from treadle._engine.stored_state import stored_progress
from treadle._run.outputs import require_replaceable
from treadle._vision.sheet import save_picture
from treadle.errors import SettingError


def replay(run: StoredRun, config: Config, step: int, out: Path | None) -> None:
    """Print the names of the step's samples, and picture them at `out` if the recipe can."""
    out = out or run.outputs / f"step-{step}.jpg"
    require_replaceable(out)
    progress = stored_progress(run.folder)
    if run.branch and progress.length is None:
        raise SettingError(f"{run.folder} is a branch without a checkpoint, so its place in the data is not known.")
    loader_step = progress.loader_step(step)
    job = run.make_job(config, say)
    dataset = job.read(config.data)["train"]
    if job.facts.get("data") != run.facts.get("data"):
        raise SettingError(f"The files of {config.data} have changed, so its batches are no longer those of the run.")
    replayed_step = replay_batch(make_loader(job, dataset, training=True), config.settings.seed, loader_step)
    heading = f"The {len(replayed_step.names)} samples of step {step:,}:"
    say("\n  ".join([heading, *replayed_step.names]))
    if sheet := job.monitoring.draw_batch(dataset, replayed_step.indices, replayed_step.batch):
        save_picture(sheet, out)
        say(f"As the model gets them: {out}")
