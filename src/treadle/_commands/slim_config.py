"""The settings of a slimmed run, from those of the run that it is made from. It needs no torch."""

import math
from collections.abc import Mapping
from typing import Any

from treadle._commands.config import Config, for_training
from treadle._commands.stored import ANY_MACHINE, StoredRun, require_slimmable
from treadle._recipes.core.settings import Settings, on_resume_of
from treadle._recipes.image.settings import ImageSettings, fitted_to
from treadle._slim.plan import SlimPlan, StudentPlan
from treadle.errors import SettingError

_OF_ANY_SLIMMED_RUN = {
    "freeze_epochs": None,
    "views": None,
    "patience": None,
    "validate_every": 1,
    "profile": False,
    "from_checkpoint": None,
    "max_time": None,
    "pin_every": None,
    "invariant": False,
    **ANY_MACHINE,
}
_FREE_FOR_SLIMMING = {"data", "batch_size", "optimizer", "monitor", "steps_per_epoch"}
"""A resume may not change these, but a slimmed run is a new one."""
_OF_THE_NETWORK = {"model", "pretrained", "init", "classifier", "decoder", "width", "last_stride", "stages"}
"""A student has its own."""
_OF_ITS_TRAINING = {
    "epochs",
    "lr",
    "backbone_lr_factor",
    "freeze",
    "freeze_bn",
    "optimizer",
    "momentum",
    "weight_decay",
    "schedule",
    "warmup",
    "warmup_epochs",
}
"""What suited the teacher says nothing of these."""

_TRANSFORMER_OPTIMIZER = {"optimizer": "adamw", "lr": 1e-3, "backbone_lr_factor": 0.01}
"""At 15 times this rate, a pruned DINOv2 forgets what it knew."""
_TRANSFORMER_SAMPLES = 2000
"""How many samples a pruned transformer sees, over all epochs."""
_TRANSFORMER_EPOCHS = (2, 100)
_TRANSFORMER_BATCH_SIZE = 16


def for_pruning(source: StoredRun, overrides: Mapping[str, Any]) -> tuple[Config, bool]:
    """Return the config of a run that is pruned from `source`, and whether it freezes BatchNorm's statistics."""
    settings = source.config.settings
    defaults = _known_to(settings, {**_OF_ANY_SLIMMED_RUN, "freeze": 0, "freeze_bn": False})
    if isinstance(source.slim, SlimPlan):  # it has the settings for fine-tuning already
        return _config(source, defaults, overrides, _FREE_FOR_SLIMMING), source.slim.freeze_statistics
    defaults |= {"schedule": "cosine", "warmup": 0.1, "warmup_epochs": None}
    if has_transformer(settings, source.facts):
        defaults |= _transformer_defaults(source)
    else:
        defaults |= {"epochs": (settings.epochs + 2) // 3, "lr": float(f"{settings.lr / 10:.6g}")}
    freezes_statistics = isinstance(settings, ImageSettings) and bool(settings.freeze_bn or settings.freeze)
    return _config(source, defaults, overrides, _FREE_FOR_SLIMMING), freezes_statistics


def for_student(
    source: StoredRun, into: str, distil: float, overrides: Mapping[str, Any]
) -> tuple[Config, StudentPlan]:
    """Return the config of a run that trains the model `into` on the data of `source`, and its plan."""
    settings = source.config.settings
    recipe = source.config.recipe
    if not isinstance(settings, ImageSettings):
        raise SettingError(f"--into is for the recipes that take any of timm's models, which {recipe} does not.")
    if source.facts.get("per_pixel"):
        raise SettingError(
            f"{source.folder} classifies each pixel by its own bands, with no backbone that --into could replace. "
            "For a smaller model, prune it with --flops."
        )
    if "model" in overrides:
        raise SettingError("--into names the student, so leave model out.")
    network = {key: value for key, value in overrides.items() if key in _OF_THE_NETWORK} | {"model": into}
    usual = for_training(recipe, source.config.data, {**network, "effort": settings.effort}, "slim").settings
    if isinstance(usual, ImageSettings) and (train := source.facts.get("sets", {}).get("train")):
        usual = fitted_to(usual, train[0])  # an `auto` would take the teacher's number
    defaults = usual.model_dump(include=_OF_THE_NETWORK | _OF_ITS_TRAINING) | {"init_from": None}
    defaults |= _known_to(settings, _OF_ANY_SLIMMED_RUN)
    config = _config(source, defaults, overrides, _FREE_FOR_SLIMMING | _OF_THE_NETWORK)
    student = config.settings.model_dump()
    teacher = {key: old for key, old in settings.model_dump(include=_OF_THE_NETWORK).items() if old != student[key]}
    return config, StudentPlan(into, distil, teacher)


def has_transformer(settings: Settings, facts: Mapping[str, Any]) -> bool:
    """Return whether the model is a head or a decoder on a vision transformer."""
    return isinstance(settings, ImageSettings) and settings.uses_transformer() and not facts.get("per_pixel")


def _transformer_defaults(source: StoredRun) -> dict[str, object]:
    """The run's own length and rate are for a head on frozen features, and would not mend a pruned transformer."""
    settings = source.config.settings
    is_batch_composed = hasattr(settings, "per_identity")
    batch_size = settings.batch_size if is_batch_composed else min(settings.batch_size, _TRANSFORMER_BATCH_SIZE)
    num_samples, _ = source.facts["sets"]["train"]
    fewest, most = _TRANSFORMER_EPOCHS
    epochs = min(max(math.ceil(_TRANSFORMER_SAMPLES / num_samples), fewest), most)
    return {**_TRANSFORMER_OPTIMIZER, "epochs": epochs, "steps_per_epoch": None, "batch_size": batch_size}


def _known_to(settings: Settings, values: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if key in type(settings).model_fields}


def _config(source: StoredRun, defaults: Mapping[str, object], overrides: Mapping[str, Any], free: set[str]) -> Config:
    """Return the source's config with these changes. Of its fixed settings, the user may change only `free` ones."""
    settings = source.config.settings
    config = source.overridden({**defaults, **overrides}).keeping_choices_of(source.config)
    require_slimmable(config.settings)
    for key in overrides.keys() - free:
        if on_resume_of(settings, key) == "fixed" and getattr(config.settings, key) != getattr(settings, key):
            raise SettingError(f"{key} belongs to the model or the data of {source.folder}, and cannot be changed.")
    return config
