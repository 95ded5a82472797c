"""The settings of `handpose`."""

from typing import ClassVar, Literal

from treadle.recipes import inherited, setting
from treadle.vision import FileSettings, MapSettings, TableSettings


class HandposeSettings(FileSettings):
    """The settings of 3D hand pose estimation from depth images."""

    FOR_SCORING: ClassVar[frozenset[str]] = FileSettings.FOR_SCORING | {
        "camera",
        "centre",
        "centres",
        "cube",
        "depth_unit",
        "joint_unit",
        "markers",
        "check_joints",
        "published_centres",
        "tables",
        "group",
    }
    OF_ITS_DATA: ClassVar[tuple[str, ...]] = ("camera", "centres")

    epochs: int = inherited(FileSettings, "epochs", 40)
    lr: float = inherited(FileSettings, "lr", 3e-3)
    monitor: str = inherited(FileSettings, "monitor", "error_mm")
    test_share: float = inherited(MapSettings, "test_share", 0.0)

    tables: Literal["full", "basic"] = inherited(TableSettings, "tables", "full")
    group: str = inherited(TableSettings, "group", "auto")
    test_subject: str | None = setting(None, "A subject to test on, such as P0 in MSRA.", "fixed")
    camera: tuple[float, float, float, float] | None = setting(None, "fx,fy,cx,cy, in place of the data's own.")
    cube: float | None = setting(None, "The side of the crop in mm; by default the set's, or 280.", ge=20, le=2000)
    centre: Literal["depth", "file", "labels"] | None = setting(
        None, "Where the crop's centre comes from; by default a file if there is one, else the depth."
    )
    centres: str | None = setting(None, "A file of centres: x y z in mm, on a line for each frame.")
    published_centres: bool = setting(True, "Read MSRA's centres as published: y up, and a file for each subject.")
    depth_unit: float | None = setting(
        None, "The mm in one step of a depth image; by default 1, or 1000 for floats in metres.", gt=0
    )
    joint_unit: Literal["auto", "mm", "cm", "m"] = setting(
        "auto", "The unit of the joints' d, x, y and z; auto tells it by the hand's distance."
    )
    markers: Literal["unlabelled", "points"] = setting(
        "unlabelled", "What joints at 0, 0 or -1, -1 or without depth are."
    )
    check_joints: bool = setting(True, "Refuse joints whose unit or axes do not fit the depth images.", "free")

    model: Literal["narrow", "trihorn"] = setting("narrow", "TriHorn-Net at 48 channels, or at its own 256.", "fixed")
    image_size: int = setting(64, "The side of the crop in pixels.", "fixed", ge=32, le=1024, multiple_of=32)
    rotate: float = setting(180.0, "Rotate by up to this many degrees either way.", ge=0, le=180)
    zoom_share: float = setting(0.2, "Vary the cube's side by up to this share.", ge=0, lt=1)
    shift_mm: float = setting(8.0, "Move the centre by up to this much along each axis.", ge=0)
    drop: float = setting(0.15, "Turn up to this share of the hand's pixels into background.", ge=0, le=1)
