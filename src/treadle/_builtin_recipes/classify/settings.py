"""The settings of `classify`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from treadle.recipes import DecisionSettings, inherited, setting
from treadle.vision import Effort, ImageSettings, MapSettings, TableSettings

from .label_settings import LabelSettings

_FROZEN = {"freeze": 1.0, "image_size": 154, "batch_size": 32, "backbone_lr_factor": 0.01}
_FINE_TUNED = _FROZEN | {"freeze": 0.75, "image_size": 196, "batch_size": 16}
_DIGITS_DEFAULTS = {
    "model": "small",
    "image_size": 16,
    "epochs": 15,
    "batch_size": 32,
    "lr": 5e-3,
    "framing": "centre",
    "crop": 0.8,
    "rotate": 10,
    "flip": False,
    "colour": 0,
    "copies": "exact",  # at 8 x 8, one writer's digits look like near copies
}


def is_digits(data: str) -> bool:
    """Return whether this names the built-in digits, and no file or folder of the user's."""
    return data == "digits" and not Path(data).exists()


class ClassifySettings(DecisionSettings, LabelSettings, TableSettings, ImageSettings):
    """The settings of image classification. A resume cannot change those that are marked `"fixed"`."""

    FOR_SCORING: ClassVar[frozenset[str]] = ImageSettings.FOR_SCORING | {"tables", "label_separator", "label_columns"}
    FIRST_VIEW_IS_PLAIN: ClassVar[bool] = True
    EFFORTS: ClassVar[Mapping[str, Effort]] = {
        "quick": Effort(
            _FROZEN | {"image_size": 112}, total_views=400, views=(1, 4), total_samples=1000, epochs=(1, 8)
        ),
        "balanced": Effort(_FROZEN, total_views=700, views=(1, 8), total_samples=2000, epochs=(2, 16)),
        "best": Effort(_FINE_TUNED, total_views=3000, views=(4, 16), total_samples=6000, epochs=(6, 40)),
    }

    monitor: str = inherited(ImageSettings, "monitor", "auto")
    test_share: float = inherited(MapSettings, "test_share", 0.0)
    classifier: Literal["linear", "timm"] = setting(
        "linear", "On a transformer: a linear layer that starts from a closed-form fit, or timm's own.", "fixed"
    )
    reader: Literal["bands", "pillow"] = setting(
        "bands", "bands gives the set one scale; pillow takes any mix of files as RGB, each by its type.", "fixed"
    )
    framing: Literal["whole", "centre"] = setting(
        "whole", "The model sees the whole frame, resized, or only the square in its centre.", "fixed"
    )
    aspect: float | None = setting(
        None, "The input's width over its height; by default 1, unless the images are long.", "fixed", ge=0.01, le=100
    )
    crop: float = setting(1.0, "The smallest share of an image's area in a training crop; 1 cuts nothing.", gt=0, le=1)
    label_smoothing: float = setting(0.1, "The share of each label that is spread over all classes.", ge=0, lt=1)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.framing == "centre" and self.aspect not in (None, 1):
            raise ValueError("framing=centre gives a square, so it does not go with aspect")
        return self

    @classmethod
    def names_transformer(cls, values: Mapping[str, Any]) -> bool:
        return values.get("classifier") != "timm" and super().names_transformer(values)

    @classmethod
    def defaults_for(cls, data: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the defaults for the built-in digits and for `framing=centre`, over those of `ImageSettings`."""
        preset = _DIGITS_DEFAULTS if is_digits(data) else {}
        cropping = {"crop": 0.35} if given.get("framing") == "centre" else {}
        base_defaults = super().defaults_for(data, {**preset, **given})
        from_scratch = {"classifier": "timm"} if base_defaults.get("pretrained") is False else {}
        return {**base_defaults, **from_scratch, **cropping, **preset}
