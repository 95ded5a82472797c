"""Training a sweep's runs, one after the other."""

import gc
import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from treadle import _recipes
from treadle._commands import commands, parts
from treadle._commands.config import Config, as_written
from treadle._commands.reporting import runs_table
from treadle._commands.stored import StoredRun
from treadle._commands.sweeping import Sweep
from treadle._distributed.devices import find_device, join_world
from treadle._report import several
from treadle._report.folder import RunFolder
from treadle._report.page import NAME, write_page
from treadle._run.confinement import require_confined, require_plain
from treadle._run.lock import Lock, require_room_for_run
from treadle._run.metadata import read_metadata
from treadle._run.names import is_foreign_page, refuse_to_overwrite
from treadle.errors import NonFiniteError, SettingError


def run(sweep: Sweep, configs: Mapping[str, Config], folder: Path) -> None:
    world = join_world(find_device(next(iter(configs.values())).settings.device))
    with ExitStack() as stack:

        def claim() -> None:
            _require_room(configs, folder)
            stack.callback(Lock(folder, for_run=False).release)
            _require_same_data(configs, folder)
            sweep.keep(folder)

        world.on_main(claim)
        for number, (name, config) in enumerate(configs.items(), 1):
            values = {"data": config.data, **config.settings.model_dump()}
            own, path = " ".join(f"{key}={as_written(values[key])}" for key in sweep.keys), folder / name
            is_done, stored = world.on_main(partial(_state_of, path))
            parts.say(f"\nRun {number} of {len(configs)}{', done before' * is_done}: {own}")
            if not is_done:
                try:
                    commands.train(config, path, stored, accept_changes=False)
                except NonFiniteError as error:  # an answer about those settings, and no reason to give up the others
                    parts.say(f"It failed: {error}")
                gc.collect()
            if world.is_main and (not is_done or number == len(configs)):
                runs = [RunFolder(folder / own) for own in configs if (folder / own / "run.json").exists()]
                write_page(folder / NAME, several.page_of(runs), follows=True)
    if world.is_main:
        runs.sort(key=_rank)
        parts.say(f"\n{runs_table(runs, sweep.keys, with_final=False)}\n")
        if not runs[0].best:
            raise NonFiniteError(f"Every run of {folder} failed before its first validation.")
        if len({repr(run.record["info"].get("facts", {}).get("held_out")) for run in runs}) > 1:
            parts.say("These runs held out different samples, so their validation scores do not compare exactly.")
        parts.say(f"The best by its validation score is {runs[0].path}. The report of all is {folder / NAME}")


def _require_room(configs: Mapping[str, Config], folder: Path) -> None:
    """Refuse a folder in which the sweep would write over somebody's files, or take other runs for its own."""
    require_confined(folder)
    require_plain((folder / name for name in configs), enter=False)
    in_the_way = [folder / name for name in configs if (folder / name).is_file()]
    if is_foreign_page(folder / NAME):
        in_the_way.append(folder / NAME)
    refuse_to_overwrite(folder, in_the_way)
    planned_before = len(before.trials) if (before := Sweep.find(folder)) else 0
    for number, (name, config) in enumerate(configs.items(), 1):
        is_done, stored = _state_of(folder / name)
        if not is_done:
            require_room_for_run(folder / name, [parts.SCORES])
        if stored and number > planned_before:
            stored.check(config, on_request=False)


def _state_of(path: Path) -> tuple[bool, StoredRun | None]:
    """Whether a run of the sweep is done, and what it has stored."""
    record = read_metadata(path) or {}
    has_diverged = str(record.get("reason")).startswith(NonFiniteError.__name__)
    is_scored = record.get("status") in ("finished", "stopped") and (path / parts.SCORES).exists()
    stored = StoredRun.find(path)
    return bool(stored and (has_diverged or is_scored)), stored


def _require_same_data(configs: Mapping[str, Config], folder: Path) -> None:
    """A run that is done is passed over, so it would never notice. Data that has only moved is the same."""
    seen = set()
    for name, config in configs.items():
        is_done, stored = _state_of(folder / name)
        if is_done and stored and (config.data, stored.config.data) not in seen:
            seen.add((config.data, stored.config.data))
            job = _recipes.make_job(config.recipe, config.settings, None, lambda _: None)
            job.read(config.data)
            keys = {"data", "witnesses", "manifest"} & stored.facts.keys()
            if any(job.facts.get(key) != stored.facts[key] for key in keys):
                raise SettingError(
                    f"{config.data} does not hold the data that {stored.folder} was trained on, which was in "
                    f"{stored.config.data}. Give that data, or start a sweep in another --out."
                )


def _rank(run: RunFolder) -> float:
    for name, best in run.best.items():
        if best["value"] is not None:
            return best["value"] * (-1 if run.record.get("higher_is_better", {}).get(name) else 1)
    return math.inf
