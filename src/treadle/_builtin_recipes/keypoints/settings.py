"""The settings of `keypoints`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from treadle.recipes import inherited, setting
from treadle.vision import Count, Effort, MapSettings, TableSettings

_FROZEN = {"freeze": 1.0, "image_size": 192, "width": 48, "lr": 5e-3}
_SMALLER = _FROZEN | {"image_size": 128}
_FINE_TUNED = _FROZEN | {"freeze": 0.5, "backbone_lr_factor": 0.02, "width": 64, "flip_test": True}


class KeypointsSettings(TableSettings, MapSettings):
    """The settings of 2D keypoint (pose) estimation with heatmaps."""

    FROM_SCRATCH: ClassVar[Mapping[str, object]] = {**MapSettings.FROM_SCRATCH, "epochs": 100}
    FOR_SCORING: ClassVar[frozenset[str]] = MapSettings.FOR_SCORING | {
        "flip_test",
        "pck_joints",
        "pck_alpha",
        "oks_sigmas",
        "category",
        "identity",
        "box_size",
        "use_predictions",
        "markers",
        "coordinates",
        "box_layout",
        "tables",
        "group",
    }
    FOR_CONVOLUTIONS: ClassVar[Mapping[str, tuple[object, ...]]] = {"freeze_bn": (False,), "decoder": ("light",)}
    EFFORTS: ClassVar[Mapping[str, Effort]] = {
        "quick": Effort(_SMALLER, total_views=600, views=(1, 16), total_samples=2500, epochs=(1, 100)),
        "balanced": Effort(_FROZEN, total_views=2400, views=(2, 64), total_samples=6000, epochs=(4, 200)),
        "best": Effort(_FINE_TUNED, total_views=12000, views=(8, 128), total_samples=30000, epochs=(16, 400)),
    }

    freeze: float = inherited(MapSettings, "freeze", 0.25)
    epochs: Count = inherited(MapSettings, "epochs", 30)  # type: ignore[assignment]
    batch_size: int = inherited(MapSettings, "batch_size", 8)
    lr: float = inherited(MapSettings, "lr", 3e-3)
    backbone_lr_factor: float = inherited(MapSettings, "backbone_lr_factor", 0.3)
    monitor: str = inherited(MapSettings, "monitor", "pck")
    rotate: Annotated[float, Field(ge=0, le=180)] | Literal["auto"] = setting(  # type: ignore[assignment]
        "auto", "Rotate by up to this many degrees either way; auto is 180 for animals in boxes, and else 25."
    )

    joints: tuple[str, ...] | None = setting(None, "The joints' names, for a format that has none.", "fixed")
    category: str = setting("auto", "The COCO category to learn, if their joints differ; or all.", "fixed")
    identity: bool | None = setting(
        None, "true makes one figure of a DeepLabCut frame's individuals; false crops even a lone one.", "fixed"
    )
    box_size: float | None = setting(
        None, "The least side of an animal's box, in pixels. A skeleton of one point needs it.", "fixed", gt=0
    )
    use_predictions: bool = setting(False, "Take the predicted instances in SLEAP's files for labels too.", "fixed")
    markers: Literal["auto", "unlabelled", "points"] = setting(
        "auto", "What joints at 0, 0 or -1, -1 are; auto takes them as unlabelled unless flagged visible.", "fixed"
    )
    coordinates: Literal["auto", "pixels", "shares"] = setting(
        "auto", "Whether points are in pixels, or in shares of the image's width and height.", "fixed"
    )
    box_layout: Literal["auto", "xywh", "xyxy", "cxcywh"] = setting(
        "auto", "How a COCO file's boxes are written; auto is xywh, unless the joints contradict it.", "fixed"
    )
    flip_pairs: list[tuple[str, str]] | None = setting(
        None, "Joints that swap in a mirror, as in [[a, b]]; by default left and right.", "fixed"
    )
    decoder: Literal["light", "deconv", "fastpose"] = setting("light", "What turns features into heatmaps.", "fixed")
    aspect: float | None = setting(
        None, "A crop's width over its height; by default the boxes'.", "fixed", ge=0.1, le=10
    )
    box_scale: float = setting(1.25, "Widen a box by this, unless it is the whole image.", "fixed", ge=1, le=4)
    shift: float = setting(0.08, "Move a training crop by up to this share of its size.", ge=0, le=1)
    half_body: float = setting(0.0, "The share of the crops that show only a person's upper or lower half.", ge=0, le=1)
    loss: Literal["softmax", "mse"] = setting("softmax", "How a heatmap is compared with its Gaussian.", "fixed")
    sigma: float | None = setting(
        None, "The target Gaussian's width in cells; by default 2 at an image_size of 256.", "fixed", ge=0.5, le=32
    )
    joint_weights: dict[str, Annotated[float, Field(ge=0)]] | None = setting(
        None, "Weights in the loss, by part of a name, as in {wrist: 1.5, knee: 1.2}."
    )
    pck_joints: tuple[str, str] | None = setting(
        None, "Two joints whose distance is PCK's unit; by default the box's longer side is."
    )
    pck_alpha: float | None = setting(None, "PCK's threshold; by default 0.2 of joints, or 0.05 of a box.", gt=0)
    oks_sigmas: tuple[Annotated[float, Field(gt=0)], ...] | None = setting(
        None, "A constant per joint, for COCO's AP. Those of COCO's 17 joints are known."
    )
