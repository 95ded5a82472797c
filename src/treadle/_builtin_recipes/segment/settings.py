"""The settings of `segment`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from treadle.recipes import inherited, setting
from treadle.vision import Count, Effort, MapSettings, TableSettings

from . import codes
from .polygon_settings import POLYGON_SETTINGS_FOR_SCORING, PolygonSettings

Decoder = Literal[
    "light", "unet", "unetplusplus", "fpn", "deeplabv3", "deeplabv3plus", "linknet", "manet", "segformer", "upernet"
]
Weight = Annotated[float, Field(ge=0)]

_FROZEN = {"freeze": 1.0, "image_size": 224, "window": 512, "width": 48, "lr": 5e-3}
_FINE_TUNED = _FROZEN | {"freeze": 0.75, "backbone_lr_factor": 0.02, "width": 64, "flip_test": True}


class SegmentSettings(PolygonSettings, MapSettings):
    """The settings of semantic segmentation."""

    FROM_SCRATCH: ClassVar[Mapping[str, Any]] = {**MapSettings.FROM_SCRATCH, "epochs": 60}
    FOR_SCORING: ClassVar[frozenset[str]] = MapSettings.FOR_SCORING | {
        "window",
        "scale",
        "long_side",
        "flip_test",
        "images",
        "masks",
        "no_data",
        "group",
        "tables",
        *POLYGON_SETTINGS_FOR_SCORING,
    }
    FOR_CONVOLUTIONS: ClassVar[Mapping[str, tuple[object, ...]]] = {"freeze_bn": (False,), "decoder": ("light",)}
    EFFORTS: ClassVar[Mapping[str, Effort]] = {
        "quick": Effort(_FROZEN, total_views=300, views=(1, 8), total_samples=300, epochs=(1, 100)),
        "balanced": Effort(_FROZEN, total_views=1000, views=(1, 32), total_samples=3000, epochs=(3, 200)),
        "best": Effort(_FINE_TUNED, total_views=4000, views=(4, 64), total_samples=12000, epochs=(10, 400)),
    }

    image_size: int = inherited(MapSettings, "image_size", 192)
    freeze: float = inherited(MapSettings, "freeze", 0.25)
    epochs: Count = inherited(MapSettings, "epochs", 20)  # type: ignore[assignment]
    batch_size: int = inherited(MapSettings, "batch_size", 4)
    lr: float = inherited(MapSettings, "lr", 3e-3)
    backbone_lr_factor: float = inherited(MapSettings, "backbone_lr_factor", 0.2)
    monitor: str = inherited(MapSettings, "monitor", "miou")

    classes: dict[str, str] | tuple[str, ...] | None = setting(
        None, "Names for the values 0, 1, 2..., or a name for each value, range or colour.", "fixed"
    )
    ignore: tuple[str, ...] | None = setting(None, "Values or colours that mark what is unlabelled.", "fixed")
    unknown: Literal["refuse", "ignore", "nearest"] | None = setting(
        None, "What becomes of any other value or colour.", "fixed"
    )
    palette: Literal["indices", "colours"] | None = setting(None, "What holds the classes in palette masks.", "fixed")
    mask_values: Literal["stored", "shown"] = setting(
        "stored", "A mask's values as its file stores them, or as a viewer shows them: 1 bit as 0 and 255.", "fixed"
    )
    no_data: Literal["all", "images", "predictions", "off"] = setting(
        "all",
        "Where a file's declared no-data is heeded: everywhere, not in masks, only in predictions, or nowhere.",
        "fixed",
    )
    images: str | None = setting(None, "A pattern for the images, such as *_IRRG.tif, if there are several kinds.")
    masks: str | None = setting(None, "A pattern for the masks, such as *_labelIds.png or truth/*.")
    tables: Literal["full", "basic"] = inherited(TableSettings, "tables", "full")
    group: str = inherited(TableSettings, "group", "auto")
    preset: Literal["auto", "isprs", "off"] = setting("auto", "The classes and splits of a known set.", "fixed")
    mean_without: tuple[str, ...] | None = setting(
        None, "Classes left out of miou and f1, but not of accuracy.", "fixed"
    )

    decoder: Decoder = setting("light", "What turns features into classes.", "fixed")
    per_pixel: bool | None = setting(
        None,
        "Classify each pixel by its own bands, with no backbone; by default for tiny samples of many bands.",
        "fixed",
    )
    scale: float | None = setting(
        None, "Resize every image by this; by default as the masks allow.", "fixed", gt=0, le=8
    )
    long_side: int | None = setting(
        None, "Resize each image's longer side to this, in place of scale.", "fixed", ge=32, le=16384
    )
    max_side: int | None = setting(None, "Shrink an image further if its longer side is above this.", "fixed", ge=32)
    any_way_up: bool = setting(False, "Also turn by right angles: for views from the air or a microscope.")
    focus: float = setting(0.5, "The share of the crops that seek out rare classes.", ge=0, le=1)
    class_weights: Literal["balanced", "equal"] | dict[str, Weight] | list[Weight] = setting(
        "equal", "Or a weight for each class. balanced is 1 / ln(1.12 + its share of the pixels)."
    )
    dice: float = setting(1.0, "The weight of the Dice loss beside cross-entropy.", ge=0)
    window: int = setting(
        1024, "A larger image is scored and predicted in windows of this side.", ge=64, multiple_of=32
    )

    @field_validator("classes", "ignore", "mean_without", mode="before")
    @classmethod
    def _numbers_as_text(cls, value: object) -> object:
        if isinstance(value, dict):
            return {_as_text(code): _as_text(name) for code, name in value.items()}
        if isinstance(value, (list, tuple)):
            return [_as_text(item) for item in value]
        return value

    @field_validator("class_weights", mode="before")
    @classmethod
    def _read_weights(cls, value: object) -> object:
        if isinstance(value, dict):
            return {_as_text(name): weight for name, weight in value.items()}
        if isinstance(value, str) and "," in value:
            return value.split(",")
        return value

    @field_validator("classes")
    @classmethod
    def _check_class_codes(cls, classes: dict[str, str] | tuple[str, ...] | None) -> object:
        if isinstance(classes, dict):
            if all(name.startswith("#") for name in classes.values()):
                raise ValueError("The colour comes first, as in '#3c1098': building")
            for code in classes:
                codes.parse(code)
        return classes

    @field_validator("ignore")
    @classmethod
    def _check_ignored_codes(cls, ignored: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for code in ignored or ():
            codes.parse(code)
        return ignored

    @model_validator(mode="after")
    def _resizes_in_one_way(self) -> Self:
        if self.scale and self.long_side:
            raise ValueError("scale and long_side both say how to resize, so give one of them and none for the other")
        return self


def _as_text(item: object) -> object:
    """Return a mask's value or an RGB triple, which YAML has read as numbers, as text."""
    if item is None:
        raise ValueError("An entry is empty. In a file, put a colour in quotes: '#3c1098'")
    if isinstance(item, (int, float)):
        return str(item)
    if isinstance(item, (list, tuple)) and all(isinstance(part, (int, float)) for part in item):
        return " ".join(map(str, item))
    return item
