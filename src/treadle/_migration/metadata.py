"""Migration of `run.json` and `sweep.json`.

The content keeps its format number until a resume rewrites all of it, so a migration must do no harm a second time.
What is damaged is left as it is, for the code that uses it to refuse.
"""

from contextlib import suppress
from typing import Any

from treadle._migration.settings import migrate_settings
from treadle._migration.timeseries import migrate_timeseries_facts

_IMAGE_RECIPES = ("classify", "segment", "keypoints", "reid", "handpose")
_LARGEST_MASK_VALUE = 65535
_CODE_OF_LOWEST_MASK_VALUE = 2**24 - 2


def migrate_run_json(metadata: dict[str, Any]) -> None:
    """Bring the validated content of a `run.json` to today's format, in place."""
    if metadata["format"] != 1:
        return
    metadata.setdefault("diverged", str(metadata.get("reason")).startswith("NonFiniteError"))
    _migrate_recipe_info(metadata["info"])


def migrate_sweep_json(sweep: dict[str, Any]) -> None:
    """Bring the validated content of a `sweep.json` to today's format, in place. Format 1 stored no number there."""
    if sweep.get("format", 1) == 1:
        for trial in sweep["trials"]:
            trial["settings"] = migrate_settings(trial["recipe"], trial["settings"])


def _migrate_recipe_info(info: dict[str, Any]) -> None:
    recipe = info.get("recipe")
    facts = info.get("facts")
    if not (isinstance(recipe, str) and isinstance(info.get("settings"), dict) and isinstance(facts, dict)):
        return  # a script's run
    info["settings"] = migrate_settings(recipe, info["settings"])
    if recipe in _IMAGE_RECIPES:
        facts.setdefault("shrinking", "filtered")
    if recipe == "keypoints" and "category" in facts:
        facts.setdefault("categories", [facts["category"]])
        facts.setdefault("several_in_an_image", False)
    if recipe == "segment":
        facts.setdefault("one_bit", False)
        facts.setdefault("input_size", 0)
        facts.setdefault("usual_sides", None)
        with suppress(KeyError, TypeError, ValueError):
            _migrate_legend(facts["legend"])
    if recipe == "timeseries":
        migrate_timeseries_facts(facts, info["settings"])


def _migrate_legend(legend: dict[str, Any]) -> None:
    """In format 1, a mask's largest value also stood for every negative one."""
    if "no_data" in legend:
        return
    for _, last, class_index in list(legend["spans"]):
        if last == _LARGEST_MASK_VALUE:
            legend["spans"] = [*legend["spans"], [last, _CODE_OF_LOWEST_MASK_VALUE, class_index]]
    legend["no_data"] = None
