"""The settings that the image recipes share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from treadle._recipes.core.settings import Settings, setting

_FALSE = ("false", "f", "no", "n", "off", "0")


class TableSettings(BaseModel):
    """The settings `tables` and `group`, for a recipe that reads tables of labels.

    Name it before the other base class, as in `class MySettings(TableSettings, ImageSettings)`. Or take its
    settings one by one with `inherited`, and call `check_group` in a validator.
    """

    model_config = ConfigDict(defer_build=True)

    tables: Literal["full", "basic"] = setting(
        "full", "basic knows only the commonest headings, and passes over tables that lie beside the images.", "fixed"
    )
    group: str = setting(
        "auto", "The table's column of patients, sites or the like, which are held out whole; or none.", "fixed"
    )

    @staticmethod
    def check_group(tables: str, group: str) -> None:
        """Raise `ValueError`, as a pydantic validator does, if `group` would have no effect.

        Args:
            tables: the value of that setting.
            group: the value of that setting.
        """
        if tables == "basic" and group.lower() != "auto":
            raise ValueError("tables=basic finds the groups by their heading, so it does not go with group")

    @model_validator(mode="after")
    def _check_tables(self) -> Self:
        self.check_group(self.tables, self.group)
        return self


class FileSettings(Settings):
    """The settings of the recipes whose samples are image files."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # a subject or a joint may be called 3

    skip_bad: bool = setting(False, "Leave out, and count, files that cannot be used.", "free")
    cache_mb: int = setting(4096, "Memory for decoded images.", "free", ge=0)
    cache_disk_mb: int = setting(20480, "Disk space for those that do not fit there.", "free", ge=0)
    cache_dir: str | None = setting(None, "The folder of that disk cache; by default ~/.cache/treadle/images.", "free")


class ImageSettings(FileSettings):
    """The settings of the image recipes that fine-tune a backbone."""

    FROM_SCRATCH: ClassVar[Mapping[str, object]] = {
        "epochs": 30,
        "lr": 2e-3,
        "backbone_lr_factor": 1.0,
        "freeze": 0.0,
        "freeze_bn": False,
    }
    """The defaults that differ when there are no pretrained weights to protect."""

    model: str = setting("resnet18", "A timm model's name, or 'small' for a small network of Treadle's.", "fixed")
    pretrained: bool = setting(True, "Start from the model's pretrained weights.", "fixed")
    freeze: float = setting(0.5, "The share of the backbone's layers, from the input on, to freeze.", ge=0, le=1)
    freeze_bn: bool = setting(True, "Freeze all of the backbone's BatchNorm layers.")
    freeze_epochs: int | None = setting(None, "Unfreeze after this many epochs.", ge=0)
    backbone_lr_factor: float = setting(0.1, "The backbone's learning rate, as a share of lr.", ge=0)
    image_size: int = setting(160, "The longer side of what the model sees, in pixels.", "fixed", ge=8, le=4096)
    check_range: bool = setting(True, "Refuse an image whose values are unlike those of the training images.", "free")
    rotate: float = setting(0.0, "Rotate by up to this many degrees either way.", ge=0, le=180)
    flip: bool = setting(True, "Mirror half of the training images.")
    colour: float = setting(0.2, "Vary brightness, contrast and saturation by up to this share.", ge=0, le=1)

    @classmethod
    def defaults_for(cls, data: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        is_untrained = given.get("model") == "small" or str(given.get("pretrained")).lower() in _FALSE
        if is_untrained and not given.get("init_from"):
            return {"pretrained": False, **cls.FROM_SCRATCH}
        return {}


class MapSettings(ImageSettings):
    """The settings of the recipes whose models predict maps: masks or heatmaps."""

    image_size: int = setting(256, "The longer side of a training crop, in pixels.", "fixed", ge=32, le=4096)
    width: int = setting(64, "The channels of the light decoder.", "fixed", ge=8, le=1024, multiple_of=8)
    zoom: float = setting(1.25, "Enlarge or shrink by up to this factor.", ge=1, le=8)
    flip_test: bool = setting(False, "Test-time augmentation: average over an image and its mirror image.")
    test_share: float = setting(0.0, "The share held out to test, if the data has no such split.", "fixed", ge=0, lt=1)
    named_splits: bool = setting(True, "Take train, val or test in a folder's or file's name for its split.", "fixed")
    group_by: Literal["folder", "image"] = setting("folder", "What is held out whole, as one source.", "fixed")

    @field_validator("image_size")
    @classmethod
    def _fits_the_strides(cls, size: int) -> int:
        if size % 32:
            raise ValueError(f"Give a multiple of 32, such as {max(1, round(size / 32)) * 32}")
        return size
