"""The settings of `handpose`."""

from typing import ClassVar, Literal

from treadle._recipes.image_settings import FileSettings, MapSettings
from treadle._recipes.settings import inherited, setting


class HandposeSettings(FileSettings):
    FOR_SCORING: ClassVar[frozenset[str]] = FileSettings.FOR_SCORING | {"camera", "centre", "centres", "cube"}
    OF_ITS_DATA: ClassVar[tuple[str, ...]] = ("camera", "centres")

    epochs: int = inherited(FileSettings, "epochs", 40)
    lr: float = inherited(FileSettings, "lr", 3e-3)
    monitor: str = inherited(FileSettings, "monitor", "error_mm")
    test_share: float = inherited(MapSettings, "test_share", 0.0)

    test_subject: str | None = setting(None, "A subject to test on, such as P0 in MSRA.", "fixed")
    camera: tuple[float, float, float, float] | None = setting(None, "fx,fy,cx,cy, if no file gives them.")
    cube: float | None = setting(None, "The side of the crop in mm; by default the set's, or 280.", ge=20, le=2000)
    centre: Literal["depth", "file", "labels"] | None = setting(
        None, "Where the crop's centre comes from; by default a file if there is one, else the depth."
    )
    centres: str | None = setting(None, "That file: x y z in mm, on a line for each frame.")

    model: Literal["narrow", "trihorn"] = setting("narrow", "TriHorn-Net at 48 channels, or at its own 256.", "fixed")
    image_size: int = setting(64, "The side of the crop in pixels.", "fixed", ge=32, le=1024, multiple_of=32)
    rotate: float = setting(180.0, "Rotate by up to this many degrees either way.", ge=0, le=180)
    zoom: float = setting(0.2, "Vary the cube's side by up to this share.", ge=0, lt=1)
    jitter: float = setting(8.0, "Move the centre by up to this many mm along each axis.", ge=0)
    drop: float = setting(0.15, "Turn up to this share of the hand's pixels into background.", ge=0, le=1)


SETTINGS = HandposeSettings
