"""The data of a new branch: its parent's splits, or other data that is split so that nothing of the parent's leaks."""

from collections.abc import Callable
from pathlib import Path

from treadle._checkpoint.paths import is_checkpoint
from treadle._checkpoint.store import CheckpointStore
from treadle._commands.branch_config import open_parent, require_fit, weights_alone
from treadle._commands.config import Config
from treadle._commands.run_data import read_if_data_of
from treadle._commands.stored import BranchRecord, StoredRun
from treadle._commands.trainer_setup import make_loader
from treadle._data.fingerprints.content import content_fingerprint, same_content
from treadle._engine.parent_run import require_ended
from treadle._engine.stored_state import peek_state
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import CustomSplits
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.settings import Settings, shaping_settings
from treadle._recipes.image.settings import ImageSettings
from treadle._remote import reading
from treadle._remote.location import local_path
from treadle.errors import DataError, SettingError


def read_branch_data(config: Config, say: Callable[[str], None]) -> tuple[Job, dict[str, SizedDataset], BranchRecord]:
    """Return the job of a branch that is about to start, its data sets, and what it keeps of its parent."""
    source = config.settings.from_checkpoint
    assert source is not None
    parent = open_parent(source, config.recipe)
    require_fit(config, parent)
    _require_end_or_checkpoint(local_path(source))

    same_data = _read_as_parent_did(parent, config, local_path(source), say)
    if same_data:
        job, datasets = same_data
    else:
        say(f"{config.data} is not the data of {parent.folder}. What that run was trained on will not be scored.")
        job = parent.make_job(config, say)
        try:
            datasets = job.read_for_branch(config.data)
        except (DataError, SettingError) as error:
            advice = f"A branch keeps its parent's classes, scales and splits. {weights_alone(source)}"
            raise type(error)(f"{error}\n{advice}") from None

    parent_has_scores = parent.branch is None or parent.branch.has_untrained_scores
    has_untrained_scores = bool(same_data) and parent_has_scores and _scores_alike(parent.config.settings, job.settings)
    inherited = dict(config.inherited) or config.settings.model_dump(exclude={"extend", "max_time"})
    return job, datasets, BranchRecord(inherited, has_untrained_scores)


def _require_end_or_checkpoint(source: Path) -> None:
    """`fit` refuses an unfinished parent too, but only after the data is read, which may take minutes."""
    with reading.fetched(source, reading.STATE) as local_source:
        if not is_checkpoint(local_source):
            require_ended(local_source, CheckpointStore(local_source).list_checkpoints()[-1])


def _read_as_parent_did(
    parent: StoredRun, config: Config, source: Path, say: Callable[[str], None]
) -> tuple[Job, dict[str, SizedDataset]] | None:
    """Return the job and its data sets, if they are the parent's. Nothing is said of a reading that is given up."""
    lines: list[str] = []
    show: Callable[[str], None] = lines.append
    same_data = read_if_data_of(parent, config, lambda line: show(line))
    if same_data is None or not _has_parents_validation_samples(*same_data, source, parent.config.settings.seed):
        return None
    show = say
    for line in lines:
        say(line)
    return same_data


def _has_parents_validation_samples(job: Job, datasets: dict[str, SizedDataset], source: Path, seed: int) -> bool:
    """Of a recipe's own split without a fingerprint, only the lengths have been compared so far."""
    if not isinstance(job.recipe, CustomSplits) or hasattr(datasets["val"], "fingerprint"):
        return True
    saved = peek_state(source, "content")
    return not saved or same_content(saved[-1].get("val"), content_fingerprint(make_loader(job, datasets["val"]), seed))


def _scores_alike(old: Settings, new: Settings) -> bool:
    """Return whether a model gets the same scores under both. A setting of the recipe's own may change the loss."""
    shared = ImageSettings if isinstance(new, ImageSettings) else Settings
    old_values = shaping_settings(old)
    return all(key in shared.model_fields or value == old_values[key] for key, value in shaping_settings(new).items())
