"""`treadle train` with `folds=K`: training the folds one after the other, and scoring them together."""

import copy
import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from treadle import _recipes
from treadle._commands import time_limit, training
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.folds import classes, results
from treadle._commands.folds.runs import config_of_fold, find_folds, is_done
from treadle._commands.run_data import read_if_data_of
from treadle._commands.stored import StoredRun, to_store
from treadle._commands.untrusted_settings import resume_command
from treadle._distributed.devices import find_device, join_world
from treadle._distributed.world import World
from treadle._engine.command_context import run_by_command
from treadle._logging.run_logger import RunLogger
from treadle._logging.terminal import Terminal
from treadle._recipes.core.cross_validating import CrossValidating
from treadle._recipes.core.decisions.settings import DecisionSettings
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import CustomSplits
from treadle._recipes.image.recipe import ImageRecipe
from treadle._report.live import LiveReport
from treadle._run import names
from treadle._run.files import read_optional_json
from treadle._run.folds import fold_folders
from treadle._run.inventory import inventory_of
from treadle._run.lock import RunLock, require_room_for_run
from treadle._run.metadata import RunMetadata, default_folder
from treadle.errors import SettingError, TreadleError

_WRITTEN_AT_THE_END = (*names.RESULTS, names.SAMPLES_TABLE)


@run_by_command()
def cross_validate(config: Config, folder: Path | None, stored: StoredRun | None, *, accept_changes: bool) -> None:
    """Train each fold that is not done yet, and write the out-of-fold results. The arguments are those of `train`."""
    if stored:
        config = stored.keeping_disk_cache_off(config)
    world = join_world(find_device(config.settings.device))
    training.check_before_reading(config, folder)
    config = classes.with_one_positive_class(config, _job_of_first_fold(config, folder))
    if folder is None:
        folder = world.on_main(lambda: default_folder(config.recipe))
        say(f"This run is saved in {folder}. To resume it: {resume_command(folder, config.settings)}")

    with ExitStack() as stack:
        world.on_main(lambda: _claim(folder, config, stack, accept_changes=accept_changes))
        with _recording(folder, config, world) as metadata:
            if not _train_folds(config, folder, world, accept_changes=accept_changes):
                if metadata:
                    metadata.end(
                        "paused", f"max_time={config.settings.max_time} is up", _steps_of_folds(folder, config)
                    )
                say(f"\nThe cross-validation is paused. To go on: {resume_command(folder, config.settings)}")
                return
            facts = results.score_and_save(world.on_main(partial(StoredRun.open, folder)), config, world)
            if metadata:
                metadata.end("finished", "", _steps_of_folds(folder, config), info=to_store(config, facts))


def _job_of_first_fold(config: Config, folder: Path | None) -> Job:
    """Return it with its facts. If it has not begun, the data is split now, so that a refusal leaves no folder."""
    first_config = config_of_fold(config, 1)
    run = find_folds(folder, 1)[0] if folder else None
    if run and run.is_under_way and run.config.recipe == config.recipe:
        return run.make_job(first_config, lambda _: None)
    recipe = _recipes.recipe_class(config.recipe)
    if issubclass(recipe, CustomSplits) and not issubclass(recipe, (ImageRecipe, CrossValidating)):
        raise SettingError(
            f"{recipe.__name__} makes its own splits. To take folds, it must make them with split_items, and subclass "
            "recipes.CrossValidating."
        )
    job = _recipes.make_job(config.recipe, first_config.settings, None, lambda _: None)
    if "test" not in job.read(config.data):
        raise SettingError(f"For folds, {recipe.__name__}.read must give the fold that split_items holds out as test.")
    if config.user_values.get("test_share"):
        say("With folds every sample is held out once, so test_share has no effect.")
    return job


def _claim(folder: Path, config: Config, stack: ExitStack, *, accept_changes: bool) -> None:
    """Lock the folder until the stack is closed. Refuse now what would stop a later fold."""
    num_folds = config.settings.folds or 0
    folders = fold_folders(folder, num_folds)
    names.refuse_to_overwrite(folder, [path for path in folders if path.is_file()])
    for number, (path, run) in enumerate(zip(folders, find_folds(folder, num_folds), strict=True), 1):
        require_room_for_run(path, [names.SCORES, names.CALIBRATION])
        if run and run.is_under_way:
            run.require_resumable(config_of_fold(config, number), accept_changes=accept_changes)
    stack.callback(RunLock(folder, also_writes=_WRITTEN_AT_THE_END).release)


@contextmanager
def _recording(folder: Path, config: Config, world: World) -> Iterator[RunMetadata | None]:
    """Note an attempt in the cross-validation's own `run.json`, and write its report. Only one process gets the file.

    An attempt that is refused before any fold has gone on is forgotten, and so are its settings.
    """
    if not world.is_main:
        yield None
        return

    metadata = RunMetadata(folder)
    before = copy.deepcopy(metadata.data)
    folds_before = _metadata_of_folds(folder, config)
    metadata.begin(_steps_of_folds(folder, config), {}, [], settings={}, info=to_store(config, {}))
    try:
        yield metadata
    except (KeyboardInterrupt, SystemExit):
        metadata.end("interrupted", "stopped by a signal", _steps_of_folds(folder, config))
        raise
    except Exception as error:
        is_refusal = isinstance(error, TreadleError) and _metadata_of_folds(folder, config) == folds_before
        if is_refusal and before["attempts"]:
            metadata.data = before
            metadata.update()
        else:
            metadata.end("failed", str(error), _steps_of_folds(folder, config))
        raise
    finally:
        LiveReport(folder, RunLogger(Terminal())).write()


def _metadata_of_folds(folder: Path, config: Config) -> list[dict[str, Any]]:
    return [read_optional_json(path / names.METADATA) for path in fold_folders(folder, config.settings.folds or 0)]


def _steps_of_folds(folder: Path, config: Config) -> int:
    steps = [metadata.get("step") for metadata in _metadata_of_folds(folder, config)]
    return sum(step for step in steps if isinstance(step, int))


def _train_folds(config: Config, folder: Path, world: World, *, accept_changes: bool) -> bool:
    """Return whether all folds have ended, and none was paused by the time limit."""
    folders = fold_folders(folder, config.settings.folds or 0)
    has_trained = False
    for number, path in enumerate(folders, 1):
        fold_config = config_of_fold(config, number)
        run = world.on_main(partial(StoredRun.find, path))
        # With other data than it had, a fold is resumed, which names the difference.
        if run and world.on_main(partial(_is_done_on_this_data, run, fold_config)):
            say(f"Fold {number} of {len(folders)} was done before.")
            training.catch_up_trackers(fold_config, path, run, world)
            continue
        if has_trained and world.on_main(partial(time_limit.is_up, config.settings)):
            return False
        say(f"\nFold {number} of {len(folders)}")
        has_trained = True
        outdated = [path / names.SCORES, *(folder / name for name in _WRITTEN_AT_THE_END)]
        with _without_results(outdated if world.is_main else [], path):
            if not training.train(fold_config, path, run, accept_changes=accept_changes):
                return False
        gc.collect()
    return True


@contextmanager
def _without_results(results: Sequence[Path], fold: Path) -> Iterator[None]:
    """Remove the results that going on with a fold makes stale. They come back if it refuses to begin.

    After a kill, a fold's earlier scores would else pass for those of its new settings.
    """
    contents = {path: path.read_bytes() for path in results if path.is_file() and inventory_of(path.parent).owns(path)}
    metadata = read_optional_json(fold / names.METADATA)
    for path in contents:
        inventory_of(path.parent).remove(path)
    try:
        yield
    except TreadleError:
        if read_optional_json(fold / names.METADATA) == metadata:
            for path, content in contents.items():
                inventory_of(path.parent).write_result(path, content)
        raise


def _is_done_on_this_data(run: StoredRun, config: Config) -> bool:
    """With another threshold or positive class, a fold has to be scored again."""
    keys = {*DecisionSettings.model_fields, "confidence"}
    decides_as_before = run.config.settings.model_dump(include=keys) == config.settings.model_dump(include=keys)
    return decides_as_before and is_done(run, config) and read_if_data_of(run, config, lambda _: None) is not None
