"""The dry run: a real `fit` in a temporary folder, stopped after a few steps and then undone."""

import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from treadle._checkpoint.store import CheckpointStore
from treadle._distributed.world import World
from treadle._engine.plan import FitOptions, FitPlan
from treadle._engine.progress import Row
from treadle._engine.session import FitSession
from treadle._run.files import reporting_write_errors
from treadle._run.text import format_number
from treadle.errors import SettingError

_STEPS = 3
_VALIDATION_STEPS = 2
_NOMINAL_LENGTH = 1009
"""The steps that the schedules are laid over if no length is given. No torch scheduler is that long by chance."""


def dry_run_options(options: FitOptions) -> FitOptions:
    """Return the options of `fit` for a dry run of a run that has these."""
    trial_options = options.copy()
    trial_options["max_time"] = None
    trial_options["validate_every"] = "1epoch"  # or a stop at an epoch's end would find a row without validation
    trial_options["validation_steps"] = min(options.get("validation_steps") or _VALIDATION_STEPS, _VALIDATION_STEPS)
    if options.get("epochs") is None and options.get("steps") is None:
        if options.get("from_checkpoint") is not None:
            raise SettingError("A dry run of a branch needs the branch's length, as epochs= or steps=.")
        trial_options["steps"] = _NOMINAL_LENGTH
    return trial_options


@contextmanager
def temporary_run_folder(run_dir: Path | None, world: World) -> Iterator[Path]:
    """Yield a folder on the disk that the run would be on, which every rank can reach. It is deleted afterwards."""

    def make_folder() -> Path:
        wanted = (run_dir or Path("runs", "unnamed")).absolute()
        parent = next(folder for folder in wanted.parents if folder.exists())
        with reporting_write_errors(parent):
            return Path(tempfile.mkdtemp(prefix=".treadle-dry-run-", dir=parent))

    folder = world.on_main(make_folder)
    try:
        yield folder
    finally:
        if world.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def run_few_steps(plan: FitPlan, loop: Generator[FitSession, None, None]) -> None:
    """Run the loop for a few steps and stop it, so that it validates and saves. Then put the data back as it was."""
    if isinstance(plan.train.loader, Iterator):
        raise SettingError("A dry run would use up batches of this generator. Give it a list of a few batches.")
    with ExitStack() as stack:
        for feed in plan.feeds.values():
            stack.enter_context(feed.leaving_no_trace())
        for num_steps, session in enumerate(stack.enter_context(closing(loop)), 1):
            if num_steps == _STEPS:
                session.trainer.stop("the dry run is over")


def describe_dry_run(folder: Path, row: Row) -> str:
    """Verify the checkpoint that the dry run has saved, and return what was tried, with the scores."""
    tried = "A few steps and a validation" if any(_is_validation_score(name) for name in row) else "A few steps"
    if CheckpointStore(folder).newest():
        tried += " ran, and a checkpoint was saved and verified"
    else:
        tried += " ran"
    names = [name for name in row if name.count("/") == 1 and not name.endswith("/samples")]
    scores = ", ".join(f"{name} {format_number(row[name])}" for name in names)
    return f"The dry run passed. {tried}: {scores}. No file or weight has changed."


def _is_validation_score(name: str) -> bool:
    return name.endswith("/samples") and name != "train/samples"
