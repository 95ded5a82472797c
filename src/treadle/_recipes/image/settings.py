"""The settings that the image recipes share."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from treadle._recipes.core.settings import Settings, setting
from treadle._recipes.image.effort import Effort, epochs_between_validations, epochs_for, views_for
from treadle._vision.transformer_names import DEFAULT_TRANSFORMER, is_transformer

Count = Annotated[int, Field(ge=1)] | Literal["auto"]
"""The type of a setting that `auto` fits to the data."""

CONVOLUTIONAL_DEFAULT = "resnet18"

_FALSE = ("false", "f", "no", "n", "off", "0")
_EPOCH_FACTORS = {"quick": 1 / 3, "best": 3}
"""What `effort` does to the length of a model that is no pretrained transformer."""
_EFFORT_OF_ANY_RECIPE = Effort({}, total_views=4000, views=(2, 16), total_samples=8000, epochs=(3, 100))
_AUGMENTATIONS = ("rotate", "colour", "crop", "shift", "erase")
_SEVERAL_VIEWS = 4


class TableSettings(BaseModel):
    """The settings `tables` and `group`, for a recipe that reads tables of labels.

    Name it before the other base class, as in `class MySettings(TableSettings, ImageSettings)`. Or take its
    settings one by one with `inherited`.
    """

    model_config = ConfigDict(defer_build=True)

    tables: Literal["full", "basic"] = setting(
        "full", "basic knows only the commonest headings, and passes over tables that lie beside the images.", "fixed"
    )
    group: str = setting(
        "auto", "The table's column of patients, sites or the like, which are held out whole; or none.", "fixed"
    )


class FileSettings(Settings):
    """The settings of the recipes whose samples are image files."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # a subject or a joint may be called 3

    skip_bad: bool = setting(False, "Leave out, and count, files that cannot be used.", "free")
    cache_mb: int = setting(4096, "Memory for decoded images.", "free", ge=0)
    cache_disk_mb: int = setting(20480, "Disk space for those that do not fit there.", "free", ge=0)
    cache_dir: str | None = setting(None, "The folder of that disk cache; by default ~/.cache/treadle/images.", "free")

    @model_validator(mode="after")
    def _group_has_an_effect(self) -> Self:
        """A subclass may have these two of `TableSettings`."""
        if getattr(self, "tables", None) == "basic" and getattr(self, "group", "auto").lower() != "auto":
            raise ValueError("tables=basic finds the groups by their heading, so it does not go with group")
        return self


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

    EFFORTS: ClassVar[Mapping[str, Effort]] = {}
    """The defaults with a vision transformer, by `effort`. A recipe that has them defaults to such a model."""
    FIRST_VIEW_IS_PLAIN: ClassVar[bool] = False
    """Whether the data set leaves a sample's first view unaugmented."""
    FOR_CONVOLUTIONS: ClassVar[Mapping[str, tuple[object, ...]]] = {"freeze_bn": (False,)}
    """Settings that need a convolutional model, each with the values that do not. They make `resnet18` the default."""

    effort: Literal["quick", "balanced", "best"] = setting(
        "balanced", "Trades time for score, by choosing the defaults of other settings.", "fixed"
    )
    epochs: Count = setting(  # type: ignore[assignment]  # it is a number once the data has been read
        8, "The number of passes over the training data; auto fits it to the data.", "free"
    )
    validate_every: Count = setting(  # type: ignore[assignment]
        1, "Validate after this many epochs, and at the end; auto validates about four times."
    )
    views: Count | None = setting(
        None, "Fixed augmentations of each sample, whose frozen features are cached; none draws new ones."
    )
    feature_cache_mb: int = setting(4096, "Memory for the frozen features; the rest go to cache_dir.", "free", ge=0)
    model: str = setting(
        CONVOLUTIONAL_DEFAULT, "A timm model's name, or 'small' for a small network of Treadle's.", "fixed"
    )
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
        effort = str(given.get("effort", "balanced"))
        is_small = given.get("model") == "small"
        if (is_small or str(given.get("pretrained")).lower() in _FALSE) and not given.get("init_from"):
            return cls._scaled_by_effort({"pretrained": False, **cls.FROM_SCRATCH}, effort)
        if is_small or effort not in cls.EFFORTS:
            return cls._scaled_by_effort({}, effort)
        needs_convolutions = any(
            key in given and given[key] not in others for key, others in cls.FOR_CONVOLUTIONS.items()
        )
        model = given.get("model", CONVOLUTIONAL_DEFAULT if needs_convolutions else DEFAULT_TRANSFORMER)
        if not cls.names_transformer({**given, "model": model}):
            return cls._scaled_by_effort({"precision": "auto"}, effort)
        return {"model": model, "precision": "auto", **cls._transformer_defaults(cls.EFFORTS[effort], given)}

    @classmethod
    def _scaled_by_effort(cls, defaults: Mapping[str, Any], effort: str) -> Mapping[str, Any]:
        epochs = defaults.get("epochs", cls.model_fields["epochs"].default)
        if effort not in _EPOCH_FACTORS or epochs == "auto":
            return defaults
        return {**defaults, "epochs": math.ceil(epochs * _EPOCH_FACTORS[effort])}

    @classmethod
    def _transformer_defaults(cls, effort: Effort, given: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults = {"epochs": "auto", "views": "auto", "validate_every": "auto", **effort.settings}
        if given.get("patience") or given.get("schedule") == "plateau":  # both count validations
            defaults["validate_every"] = 1
        if given.get("freeze") == 0 or isinstance(given.get("freeze_epochs"), int):  # nothing can be cached
            defaults["views"] = None
        return defaults

    @classmethod
    def names_transformer(cls, values: Mapping[str, Any]) -> bool:
        """Return whether settings ask for a model around a `TransformerBackbone`.

        Args:
            values: the settings, perhaps before they are validated. They have a `model`.
        """
        return is_transformer(str(values["model"]))

    def _changed_augmentations(self) -> list[str]:
        """Return the augmentations that are neither off nor as by default."""
        fields = type(self).model_fields
        return [key for key in _AUGMENTATIONS if key in fields and getattr(self, key) not in (0, fields[key].default)]

    @model_validator(mode="after")
    def _has_views_to_augment(self) -> Self:
        if self.views == 1 and self.FIRST_VIEW_IS_PLAIN and (changed := self._changed_augmentations()):
            raise ValueError(f"With views=1 each image is seen as it is, so {changed[0]} needs more, such as views=4")
        return self

    def uses_transformer(self) -> bool:
        """Return whether the model is built around a `TransformerBackbone`."""
        return self.names_transformer(dict(self))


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


def fitted_to(settings: ImageSettings, num_samples: int) -> ImageSettings:
    """Return the settings with a number in the place of each `auto`, for an epoch of so many samples."""
    effort = settings.EFFORTS.get(settings.effort, _EFFORT_OF_ANY_RECIPE)
    chosen: dict[str, int] = {}
    if settings.views == "auto":
        chosen["views"] = views_for(effort, num_samples)
        if settings.FIRST_VIEW_IS_PLAIN and (settings.freeze < 1 or settings._changed_augmentations()):
            chosen["views"] = max(chosen["views"], _SEVERAL_VIEWS)
    epochs = settings.epochs
    if epochs == "auto":
        in_epoch = settings.steps_per_epoch * settings.batch_size if settings.steps_per_epoch else num_samples
        epochs = chosen["epochs"] = epochs_for(effort, in_epoch)
    if settings.validate_every == "auto":
        chosen["validate_every"] = epochs_between_validations(epochs)
    return settings.model_copy(update=chosen)
