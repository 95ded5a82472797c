"""The settings of `classify`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle._recipes.settings import Settings, setting

_FOR_DIGITS = {"model": "small", "image_size": 16, "epochs": 15, "batch_size": 32, "lr": 5e-3}
_FOR_DIGITS |= {"crop": 0.8, "rotate": 10, "flip": False, "colour": 0}


def is_digits(data: str) -> bool:
    """Whether this names the built-in digits, and no file or folder of the user's."""
    return data == "digits" and not Path(data).exists()


class ClassifySettings(Settings):
    image_size: int = setting(160, "The side of the square that the model sees, in pixels.", "fixed", ge=8, le=4096)
    crop: float = setting(0.35, "The smallest share of an image's area in a training crop.", gt=0, le=1)
    rotate: float = setting(0.0, "Rotate by up to this many degrees either way.", ge=0, le=180)
    flip: bool = setting(True, "Mirror half of the training images.")
    colour: float = setting(0.2, "Vary brightness, contrast and saturation by up to this share.", ge=0, le=1)
    label_smoothing: float = setting(0.1, "The share of each label that is spread over all classes.", ge=0, lt=1)
    skip_bad: bool = setting(False, "Leave out, and count, images that cannot be read.", "free")
    cache_mb: int = setting(4096, "Memory for decoded images.", "free", ge=0)

    @classmethod
    def defaults_for(cls, data: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        preset = _FOR_DIGITS if is_digits(data) else {}
        return {**super().defaults_for(data, {**preset, **given}), **preset}


SETTINGS = ClassifySettings
