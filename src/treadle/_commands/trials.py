"""`treadle sweep`: training the trials of a hyperparameter search one after the other, and ranking them."""

import gc
import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from treadle._commands import time_limit, training
from treadle._commands.config import Config, as_written
from treadle._commands.console import say
from treadle._commands.final_scores import SCORES_FILE
from treadle._commands.reporting import runs_table
from treadle._commands.run_data import read_if_data_of
from treadle._commands.stored import StoredRun
from treadle._commands.sweeping import Sweep
from treadle._commands.untrusted_settings import resume_command
from treadle._distributed.devices import find_device, join_world
from treadle._report import compare_runs
from treadle._report.folder import RunFolder
from treadle._report.page import write_page
from treadle._run import names
from treadle._run.confinement import require_confined, require_no_links
from treadle._run.lock import RunLock, require_room_for_run
from treadle._run.metadata import read_metadata
from treadle.errors import NonFiniteError, SettingError


class _TrialState(NamedTuple):
    is_done: bool
    """Whether it has its final scores, or has diverged."""
    stored: StoredRun | None


def run_sweep(sweep: Sweep, configs: Mapping[str, Config], folder: Path) -> None:
    """Train each trial that is not done yet. `configs` has them by the names of their folders."""
    first_config = next(iter(configs.values()))
    world = join_world(find_device(first_config.settings.device))
    with ExitStack() as stack:

        def claim_folder() -> None:
            _require_room(configs, folder)
            stack.callback(RunLock(folder, for_run=False).release)
            _require_same_data(configs, folder)
            sweep.save(folder)

        world.on_main(claim_folder)
        has_trained = False
        for number, (name, config) in enumerate(configs.items(), 1):
            is_done, stored = world.on_main(partial(_state_of, folder / name))
            if has_trained and not is_done and world.on_main(partial(time_limit.is_up, config.settings)):
                _say_paused(folder, config)
                return
            values = {"data": config.data, **config.settings.model_dump()}
            varied = " ".join(f"{key}={as_written(values[key])}" for key in sweep.keys)
            note = ", done before" if is_done else ""
            say(f"\nRun {number} of {len(configs)}{note}: {varied}")
            if is_done:
                training.catch_up_trackers(config, folder / name, stored, world)
            else:
                has_trained = True
                if not _train_trial(config, folder / name, stored):
                    _say_paused(folder, config)
                    return
            if world.is_main and (not is_done or number == len(configs)):
                runs = [RunFolder(folder / trial) for trial in configs if (folder / trial / names.METADATA).exists()]
                write_page(folder / names.REPORT, compare_runs.page_of(runs), follows=True)
    if world.is_main:
        _print_ranking(sweep, runs, folder)


def _train_trial(config: Config, folder: Path, stored: StoredRun | None) -> bool:
    """Return whether the trial has ended, and was not paused by the time limit."""
    has_ended = True
    try:
        has_ended = training.train(config, folder, stored, accept_changes=False)
    except NonFiniteError as error:  # an answer about those settings, and no reason to give up the others
        say(f"It failed: {error}")
    gc.collect()
    return has_ended


def _say_paused(folder: Path, config: Config) -> None:
    say(
        f"The sweep is paused, since max_time={config.settings.max_time} is up. To go on, give the same command again, "
        f"or: {resume_command(folder, config.settings)}"
    )


def _print_ranking(sweep: Sweep, runs: list[RunFolder], folder: Path) -> None:
    ranked = sorted(runs, key=_best_first)
    say(f"\n{runs_table(ranked, sweep.keys, with_final=False)}\n")
    if not ranked[0].best:
        raise NonFiniteError(f"Every run of {folder} failed before its first validation.")
    if len({repr(run.data_info.get("held_out")) for run in ranked}) > 1:
        say("These runs held out different samples, so their validation scores do not compare exactly.")
    say(f"The best by its validation score is {ranked[0].path}. The report of all is {folder / names.REPORT}")


def _best_first(run: RunFolder) -> float:
    """Return a sort key from the run's best validation score."""
    for metric, best in run.best.items():
        if best["value"] is not None:
            is_higher_better = run.metadata.get("higher_is_better", {}).get(metric)
            return -best["value"] if is_higher_better else best["value"]
    return math.inf


def _state_of(folder: Path) -> _TrialState:
    metadata = read_metadata(folder) or {}
    status = metadata.get("status")
    has_diverged = status == "failed" and bool(metadata.get("diverged"))
    is_scored = status in ("finished", "stopped") and (folder / SCORES_FILE).exists()
    return _TrialState(has_diverged or is_scored, StoredRun.find(folder))


def _require_room(configs: Mapping[str, Config], folder: Path) -> None:
    """Refuse a folder in which the sweep would write over somebody's files, or take other runs for its own."""
    require_confined(folder)
    require_no_links((folder / name for name in configs), enter=False)
    in_the_way = [folder / name for name in configs if (folder / name).is_file()]
    if names.is_foreign_page(folder / names.REPORT):
        in_the_way.append(folder / names.REPORT)
    names.refuse_to_overwrite(folder, in_the_way)
    stored_sweep = Sweep.find(folder)
    num_planned_before = len(stored_sweep.trials) if stored_sweep else 0
    for number, (name, config) in enumerate(configs.items(), 1):
        is_done, stored = _state_of(folder / name)
        if not is_done:
            require_room_for_run(folder / name, [SCORES_FILE, names.CALIBRATION])
        if stored and number > num_planned_before:
            stored.require_resumable(config, accept_changes=False)


def _require_same_data(configs: Mapping[str, Config], folder: Path) -> None:
    """Refuse other data than the finished trials had. They are passed over, so they would never notice."""
    checked = set()
    for name, config in configs.items():
        is_done, stored = _state_of(folder / name)
        if not (is_done and stored) or (config.data, stored.config.data) in checked:
            continue
        checked.add((config.data, stored.config.data))
        if read_if_data_of(stored, config, lambda _: None) is None:
            raise SettingError(
                f"{config.data} does not hold the data that {stored.folder} was trained on, which was in "
                f"{stored.config.data}. Give that data, or start a sweep in another --out."
            )
