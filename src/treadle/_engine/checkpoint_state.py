"""What a checkpoint's `state.safetensors` holds. The keys are stored in runs, and so must not change."""

from typing import Any, TypedDict

from torch import Tensor

from treadle._engine.changes.model_structure import Entry
from treadle._engine.changes.param_groups import GroupLayout
from treadle._engine.changes.variable_records import Changes, VariableKey
from treadle._engine.resume.data_signature import ContentBySet
from treadle._engine.resume.signature import StoredSignature

SHAPED_LIKE_PARAMETERS = ("objective", "optimizers", "training weights", "averaged")
"""Under FSDP these entries are read as `StoredTensor`s, so that each rank can take its own rows of them."""

CheckpointState = TypedDict(
    "CheckpointState",
    {
        # What a resume is compared with.
        "identity": StoredSignature,
        "script seed": int | None,  # the value of `treadle.seed` that the run was started after
        "content": list[ContentBySet],  # samples of the data: of each earlier stage, then of the present one
        # How far the run has come.
        "progress": dict[str, Any],  # the fields of `Progress`
        "best": dict[str, dict[str, Any]],  # the best value, epoch and step of each monitored name
        "terms": set[str],  # the names of the loss's terms
        # What the run has changed beside the model's weights. `RunChangeTracker` gives all but the first.
        "objective": dict[str, Any],  # the weights of the loss module, and other parameters outside the model
        "variables": list[Changes],  # by rank, if they were recorded
        "structure": dict[Entry, str | None],
        "unsaved": list[str],
        "groups": GroupLayout | None,
        "outside": dict[str, VariableKey],
        # The update.
        "optimizers": list[dict[str, Any]],
        "training weights": dict[str, Tensor],  # of a schedule-free optimizer, which evaluates with other weights
        "scaler": dict[str, Any],  # fp16's loss scale
        "averaged": dict[str, Tensor | None] | None,  # the EMA's state beside `ema.safetensors`
        # The data's position, and the training metrics since the last row of the history.
        "streams": list[Any],
        "validation data": dict[str, list[Any]],
        "running": dict[str, Any],
        # The callbacks and schedules, by rank.
        "callbacks": list[dict[str, Any]],
        # What `load("last")` and `load("ema")` restore beside the weights.
        "extras of last": dict[str, Any],
        "extras of ema": dict[str, Any],
    },
)
