"""The settings of `reid`."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from treadle.recipes import inherited, setting
from treadle.vision import Effort, ImageSettings, MapSettings, TableSettings

_FROZEN = {"freeze": 1.0, "image_size": 160, "stages": 2, "flip_test": False, "lr": 1e-3, "backbone_lr_factor": 0.03}
_FINE_TUNED = _FROZEN | {"freeze": 0.75, "image_size": 192, "flip_test": True}


class ReidSettings(ImageSettings):
    """The settings of re-identification: learning an embedding that tells individuals apart."""

    FOR_SCORING: ClassVar[frozenset[str]] = ImageSettings.FOR_SCORING | {"flip_test", "rerank", "tables"}
    FIRST_VIEW_IS_PLAIN: ClassVar[bool] = True
    FOR_CONVOLUTIONS: ClassVar[Mapping[str, tuple[object, ...]]] = {"freeze_bn": (False,), "last_stride": (2,)}
    EFFORTS: ClassVar[Mapping[str, Effort]] = {
        "quick": Effort(_FROZEN | {"image_size": 80}, total_views=400, views=(1, 4), total_samples=500, epochs=(1, 4)),
        "balanced": Effort(_FROZEN, total_views=1000, views=(1, 8), total_samples=2000, epochs=(2, 16)),
        "best": Effort(_FINE_TUNED, total_views=3000, views=(4, 16), total_samples=6000, epochs=(6, 40)),
    }

    batch_size: int = inherited(ImageSettings, "batch_size", 32)
    lr: float = inherited(ImageSettings, "lr", 3e-3)
    monitor: str = inherited(ImageSettings, "monitor", "map")
    val_share: float = inherited(ImageSettings, "val_share", 0.15)
    test_share: float = inherited(MapSettings, "test_share", 0.0)
    colour: float = inherited(ImageSettings, "colour", 0.0)
    flip_test: bool = inherited(MapSettings, "flip_test", True)

    tables: Literal["full", "basic"] = inherited(TableSettings, "tables", "full")
    reader: Literal["bands", "pillow"] = setting(
        "bands", "bands gives the set one scale; pillow takes any mix of files as RGB, each by its type.", "fixed"
    )
    aspect: float | None = setting(
        None, "A crop's width over its height; by default the images'.", "fixed", ge=0.1, le=10
    )
    last_stride: int = setting(2, "1 keeps the backbone's last stage from halving the map.", "fixed", ge=1, le=2)
    stages: int = setting(
        5,
        "How many of the backbone's last stages, or a transformer's quarters, are pooled into the embedding.",
        "fixed",
        ge=1,
        le=5,
    )
    per_identity: int = setting(4, "The images of each identity in a batch.", "fixed", ge=1)
    shift: float = setting(0.04, "Move a training crop by up to this share of its longer side.", ge=0, le=0.5)
    erase: float = setting(0.0, "Random erasing: the share of the training images with a blanked box.", ge=0, le=1)
    cross_entropy: float = setting(1.0, "The weight of the loss on the training identities.", ge=0)
    label_smoothing: float = setting(0.1, "The share of each label that is spread over all identities.", ge=0, lt=1)
    triplet: float = setting(1.0, "The weight of the batch-hard triplet loss.", ge=0)
    margin: float = setting(0.3, "The triplet loss's margin.", ge=0)
    rerank: bool = setting(False, "Score and match after k-reciprocal re-ranking.")
    gallery: str | None = setting(None, "The folder or table of known images, by which predict names photos.", "free")
    threshold: float | None = setting(
        None, "The least similarity for a name; by default the run's, for the gallery's size.", "free", ge=-1, le=1
    )
    matches: int = setting(10, "How many matches predict lists for each image.", "free", ge=1)

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if not (self.cross_entropy or self.triplet):
            raise ValueError("cross_entropy and triplet cannot both be 0")
        if self.triplet and self.per_identity < 2:
            raise ValueError("The triplet loss needs per_identity to be 2 or more")
        return self
