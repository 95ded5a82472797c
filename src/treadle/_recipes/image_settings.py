"""The settings that the image recipes share."""

from typing import Literal

from pydantic import field_validator

from treadle._recipes.settings import Settings, setting


class ImageSettings(Settings):
    image_size: int = setting(160, "The longer side of what the model sees, in pixels.", "fixed", ge=8, le=4096)
    rotate: float = setting(0.0, "Rotate by up to this many degrees either way.", ge=0, le=180)
    flip: bool = setting(True, "Mirror half of the training images.")
    colour: float = setting(0.2, "Vary brightness, contrast and saturation by up to this share.", ge=0, le=1)
    skip_bad: bool = setting(False, "Leave out, and count, files that cannot be used.", "free")
    cache_mb: int = setting(4096, "Memory for decoded images.", "free", ge=0)
    cache_disk_mb: int = setting(20480, "Disk space for those that do not fit there.", "free", ge=0)
    cache_dir: str | None = setting(None, "Where that is; by default ~/.cache/treadle/images.", "free")


class MapSettings(ImageSettings):
    """For the recipes whose models answer with maps."""

    image_size: int = setting(256, "The longer side of a training crop, in pixels.", "fixed", ge=32, le=4096)
    width: int = setting(64, "The channels of the light decoder.", "fixed", ge=8, le=1024, multiple_of=8)
    zoom: float = setting(1.25, "Enlarge or shrink by up to this factor.", ge=1, le=8)
    flip_test: bool = setting(False, "Score and predict the mean of an image and its mirror image.")
    test_share: float = setting(0.0, "The share held out to test, if the data has no such split.", "fixed", ge=0, lt=1)
    named_splits: bool = setting(True, "Take train, val or test in a folder's or file's name for its split.", "fixed")
    group_by: Literal["folder", "image"] = setting("folder", "What is held out whole: a tile or a video.", "fixed")

    @field_validator("image_size")
    @classmethod
    def _fits_the_strides(cls, size: int) -> int:
        if size % 32:
            raise ValueError(f"Give a multiple of 32, such as {max(1, round(size / 32)) * 32}")
        return size
