"""The inputs, outputs and preprocessing of an exported time-series model."""

import torch
from torch import Tensor, nn

from treadle.recipes import ExportInput, ExportSpec

from .dataset import Series
from .encoding import channel_names
from .facts import Encodings, TimeseriesFacts
from .identifiers import has_personal_heading
from .objective import Objective
from .settings import TimeseriesSettings

_MAX_UNCHECKED_LEVELS = 16
_USUAL_NUM_STEPS = 50


def build_export_spec(settings: TimeseriesSettings, facts: TimeseriesFacts) -> ExportSpec:
    """Return what an export holds, and all that another program needs in order to feed it.

    For classes, the recipe adds the calibration and the decision rule, which replace the output.
    """
    channels = channel_names(facts["variables"], static=False)
    static_channels = channel_names(facts["variables"], static=True)
    inputs = {
        "ages": ExportInput(torch.float32, ("batch", "steps"), "(the assessment's time - the step's) / clock.gap."),
        "values": ExportInput(torch.float32, ("batch", "steps", len(channels)), "The channels; NaN if not observed."),
        "static": ExportInput(
            torch.float32,
            ("batch", len(static_channels) + 1),
            "The static channels or NaN, then (the assessment's time - clock.mean) / clock.spread, within 8 of 0.",
        ),
    }
    names = {"labels": facts["label"]}
    outputs = {"predictions": "(batch, labels)."}
    preprocessing = {
        "steps": "A step is a time at which anything was observed. A variable with a line is interpolated from its "
        "first list to its second; one with levels has a channel for each, 1 for the level seen and else 0. The "
        "assessment is at cutoff, or else at the last step. Pad with an age of 0 and NaN values.",
        "channels": channels,
        "static_channels": static_channels,
        "variables": _encodings_to_export(facts),
        "clock": facts["clock"],
        "cutoff": facts["cutoff"],
        "time_unit": facts["times"]["unit"] if facts["times"] else None,
        "start": settings.start,
        "units": facts["units"],
    }
    objective = Objective(facts)

    def predict(model: nn.Module, ages: Tensor, values: Tensor, static: Tensor) -> Tensor:
        return objective.predict(model, Series(ages, values, static, target=ages))  # the target is not read

    return ExportSpec(predict, inputs, outputs, names, preprocessing, typical_sizes={"steps": _USUAL_NUM_STEPS})


def _encodings_to_export(facts: TimeseriesFacts) -> Encodings:
    """Return the encodings, without levels that may identify people. Those stay in the run's `run.json`."""
    encodings = dict(facts["variables"])
    if facts["levels_are_shared"]:
        return encodings
    for key, encoding in facts["variables"].items():
        levels = encoding.get("levels", ())
        if len(levels) > _MAX_UNCHECKED_LEVELS or (levels and has_personal_heading(encoding["name"])):
            encodings[key] = {**encoding, "levels": [f"withheld {index}" for index in range(len(levels))]}
    return encodings
