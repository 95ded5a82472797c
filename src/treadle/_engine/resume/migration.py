"""Reading a checkpoint's state in today's format, whichever release wrote it."""

from typing import Any

from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import Checkpoint
from treadle._data.feeds import Feed
from treadle._data.map_style import MapStyleFeed
from treadle._scoring.hardest_samples import HardestSamples


def read_state(checkpoint: Checkpoint, train: Feed) -> dict[str, Any]:
    state = tensorfile.read(checkpoint.path / "state.safetensors")
    return _from_format_1(state, checkpoint, train) if checkpoint.manifest["format"] == 1 else state


def _from_format_1(state: dict[str, Any], checkpoint: Checkpoint, train: Feed) -> dict[str, Any]:
    """It knew nothing of what a run changes beside its weights, and its EMA covered the model alone."""
    tensors = {name.removeprefix("model tensor "): shape for name, shape in state["identity"]["tensors"].items()}
    averaged = [
        name for name in tensors if tensors[name] != "present" or name.endswith(("running_mean", "running_var"))
    ]
    has_average = "ema.safetensors" in checkpoint.manifest["files"]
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
        "averaged": dict.fromkeys(f"model.{name}" for name in averaged) if has_average else None,
    }
