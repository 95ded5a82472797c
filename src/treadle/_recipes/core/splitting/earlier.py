"""The run that `init_from` names, whose held-out samples must stay held out."""

from pathlib import Path
from typing import Any

from treadle._recipes.core.settings import Settings
from treadle._run.metadata import read_metadata
from treadle._run.names import is_run


def facts_of_earlier_run(settings: Settings) -> dict[str, Any]:
    """Empty unless the initial weights are those of a run, or of a file within one, that held samples out."""
    if not settings.init_from:
        return {}
    source = Path(settings.init_from)
    is_within = source.parent.name in ("weights", "checkpoints") or source.parent.parent.name == "checkpoints"
    for folder in [source, *source.parents[1:3]] if is_within else [source]:
        record = read_metadata(folder) if folder.is_dir() and is_run(folder) else None
        facts = record["info"].get("facts") if record else None
        if isinstance(facts, dict) and isinstance(facts.get("held_out"), dict):
            return facts
    return {}
