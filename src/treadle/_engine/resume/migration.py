"""Migration of checkpoints: reading their state in today's format, whichever release wrote it."""

from typing import Any, cast

from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import Checkpoint
from treadle._data.feeds import Feed
from treadle._data.map_style import MapStyleFeed
from treadle._engine.checkpoint_state import CheckpointState
from treadle._scoring.hardest_samples import HardestSamples


def read_state(checkpoint: Checkpoint, train: Feed) -> CheckpointState:
    """Return the content of the checkpoint's `state.safetensors`. `train` is the feed that is to resume from it."""
    state = tensorfile.read(checkpoint.path / "state.safetensors")
    if checkpoint.manifest["format"] == 1:
        state = _from_format_1(state, checkpoint, train)
    return cast(CheckpointState, state)


def _from_format_1(state: dict[str, Any], checkpoint: Checkpoint, train: Feed) -> dict[str, Any]:
    """Format 1 knew nothing of what a run changes beside its weights, and its EMA covered the model alone."""
    ema_state = _ema_state_of_format_1(state["identity"]["tensors"])
    has_ema = "ema.safetensors" in checkpoint.manifest["files"]
    state["running"].setdefault("hardest", HardestSamples().state_dict())
    fixed = state["identity"]["fixed"]
    if isinstance(train, MapStyleFeed) and train.has_order(fixed.get("order", "")):
        fixed["order"] = train.describe()["order"]
    return state | {
        "script seed": None,
        "content": [],
        "validation data": {},
        "variables": None,
        "structure": {},
        "unsaved": [],
        "groups": None,
        "outside": {},
        "training weights": {},
        "averaged": ema_state if has_ema else None,
    }


def _ema_state_of_format_1(tensors: dict[str, str]) -> dict[str, None]:
    """Return the names of what its EMA averaged: the model's parameters, and BatchNorm's statistics."""
    names = []
    for key, shape in tensors.items():
        name = key.removeprefix("model tensor ")
        is_parameter = shape != "present"
        if is_parameter or name.endswith(("running_mean", "running_var")):
            names.append(f"model.{name}")
    return dict.fromkeys(names)
