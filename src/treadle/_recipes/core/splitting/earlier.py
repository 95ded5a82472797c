"""The run that `from_checkpoint` or `init_from` names, whose held-out samples must stay held out."""

from pathlib import Path
from typing import Any

from treadle._recipes.core.settings import Settings
from treadle._remote import reading
from treadle._remote.location import local_path
from treadle._run.folds import refuse_cross_validation
from treadle._run.metadata import read_metadata
from treadle._run.names import is_run, possible_runs_of


def facts_of_earlier_run(settings: Settings) -> dict[str, Any]:
    """Return the facts of the run in `from_checkpoint` or else `init_from`, which may also name a path within it.

    They are empty unless it is a run that held samples out.

    Args:
        settings: The new run's settings.
    """
    source = settings.from_checkpoint or settings.init_from
    if not source:
        return {}
    with reading.fetched(local_path(source), reading.METADATA) as path:
        refuse_cross_validation(path, "a run that starts from it")
        return _facts_of_run_at(path)


def _facts_of_run_at(source: Path) -> dict[str, Any]:
    for folder in possible_runs_of(source):
        metadata = read_metadata(folder) if folder.is_dir() and is_run(folder) else None
        facts = metadata["info"].get("facts") if metadata else None
        if isinstance(facts, dict) and isinstance(facts.get("held_out"), dict):
            return facts
    return {}
