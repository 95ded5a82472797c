"""The settings of `classify`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from treadle._recipes.image_settings import ImageSettings
from treadle._recipes.settings import setting

_FOR_DIGITS = {"model": "small", "image_size": 16, "epochs": 15, "batch_size": 32, "lr": 5e-3}
_FOR_DIGITS |= {"crop": 0.8, "rotate": 10, "flip": False, "colour": 0}


def is_digits(data: str) -> bool:
    """Whether this names the built-in digits, and no file or folder of the user's."""
    return data == "digits" and not Path(data).exists()


class ClassifySettings(ImageSettings):
    FORMER_VALUES: ClassVar[Mapping[str, Any]] = {**ImageSettings.FORMER_VALUES, "group": None}

    group: str | None = setting(
        "auto", "The table's column of patients, sites or the like, which are held out whole; or none.", "fixed"
    )
    crop: float = setting(0.35, "The smallest share of an image's area in a training crop.", gt=0, le=1)
    label_smoothing: float = setting(0.1, "The share of each label that is spread over all classes.", ge=0, lt=1)

    @classmethod
    def defaults_for(cls, data: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        preset = _FOR_DIGITS if is_digits(data) else {}
        return {**super().defaults_for(data, {**preset, **given}), **preset}


SETTINGS = ClassifySettings
