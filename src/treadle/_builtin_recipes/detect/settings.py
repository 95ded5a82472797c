"""The settings of `detect`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

from treadle.recipes import inherited, setting
from treadle.vision import Count, Effort, MapSettings

from .label_settings import BoxLabelSettings

_FROZEN = {"freeze": 1.0, "lr": 3e-3}


class DetectSettings(BoxLabelSettings, MapSettings):
    """The settings of object detection."""

    FROM_SCRATCH: ClassVar[Mapping[str, Any]] = {**MapSettings.FROM_SCRATCH, "epochs": 60}
    FOR_SCORING: ClassVar[frozenset[str]] = MapSettings.FOR_SCORING | {
        "confidence",
        "nms_iou",
        "flip_test",
        "window",
        "scale",
        "long_side",
        *BoxLabelSettings.model_fields,
    }
    EFFORTS: ClassVar[Mapping[str, Effort]] = {
        "quick": Effort(_FROZEN, total_views=500, views=(1, 16), total_samples=1500, epochs=(1, 100)),
        "balanced": Effort(_FROZEN, total_views=1800, views=(1, 64), total_samples=4500, epochs=(4, 200)),
        "best": Effort(_FROZEN, total_views=6000, views=(3, 128), total_samples=19000, epochs=(10, 400)),
    }

    image_size: int = inherited(MapSettings, "image_size", 320)
    freeze: float = inherited(MapSettings, "freeze", 0.25)
    epochs: Count = inherited(MapSettings, "epochs", 20)  # type: ignore[assignment]
    batch_size: int = inherited(MapSettings, "batch_size", 4)
    lr: float = inherited(MapSettings, "lr", 3e-3)
    backbone_lr_factor: float = inherited(MapSettings, "backbone_lr_factor", 0.1)
    monitor: str = inherited(MapSettings, "monitor", "ap")
    train_metrics: bool = inherited(MapSettings, "train_metrics", False)
    zoom: float = inherited(MapSettings, "zoom", 1.4)

    object_size: int | None = setting(
        None, "Resize so that small objects are this many pixels across: 24, or 64 for animals.", "fixed", ge=4, le=512
    )
    long_side: int | None = setting(
        None, "Resize each image's longer side to this, in place of object_size.", "fixed", ge=32, le=16384
    )
    scale: float | None = setting(
        None, "Resize every image by this factor, whatever its size, in place of object_size.", "fixed", gt=0, le=8
    )
    window: int = setting(
        768, "A larger image is scored and predicted in overlapping tiles of this side.", ge=64, multiple_of=32
    )
    any_way_up: bool | None = setting(
        None, "Also turn by right angles: for views from above. By default animals with poses turn by any angle."
    )
    focus: float = setting(0.5, "The share of the crops that are aimed at an object, rare classes first.", ge=0, le=1)
    confidence: float | None = setting(
        None, "The least confidence of a detection; by default the one with the best F1 on val.", "free", ge=0.01, le=1
    )
    nms_iou: float = setting(
        0.45, "Non-maximum suppression: of two boxes of a class that overlap more, one is dropped.", gt=0, le=1
    )

    @model_validator(mode="after")
    def _resizes_in_one_way(self) -> Self:
        if self.scale and self.long_side:
            raise ValueError("scale and long_side both say how to resize, so give one of them and none for the other")
        return self
