"""The settings that say how `detect` reads its labels, and in which format it writes predictions."""

from typing import TYPE_CHECKING, ClassVar, Literal

from treadle.recipes import setting
from treadle.vision import TableSettings

FormatKey = Literal["yolo", "coco", "voc", "csv", "labelme", "cvat", "labelstudio"]
BoxLayout = Literal["xyxy", "xywh", "cxcywh", "yxyx"]


class BoxLabelSettings(TableSettings):
    """A mixin, named before `MapSettings` among the base classes."""

    OF_ITS_DATA: ClassVar[tuple[str, ...]] = ("label_files", "box_layout", "box_units")

    label_files: str | None = setting(None, "A pattern for the label files, such as *.xml, if there are several kinds.")
    classes: tuple[str, ...] | None = setting(
        None, "The classes to keep; or names for 0, 1, 2..., if the labels have only numbers.", "fixed"
    )
    unlabelled: Literal["auto", "background", "skip"] = setting(
        "auto", "What becomes of images that no label file has; auto is background for YOLO alone.", "fixed"
    )
    box_layout: BoxLayout | None = setting(
        None, "What a table's four numbers are: corners, a corner and a size, or the centre and a size.", "fixed"
    )
    box_units: Literal["pixels", "shares", "percent"] | None = setting(
        None, "The unit of a table's four numbers.", "fixed"
    )
    other_size: Literal["auto", "scale", "ignore"] = setting(
        "auto", "If labels state another size than their image has: scale the boxes, or ignore that size.", "fixed"
    )
    box_size: float | None = setting(
        None, "The least side of an animal's box, in pixels. A skeleton of one point needs it.", "fixed", gt=0
    )
    use_predictions: bool = setting(False, "Take the predicted instances in SLEAP's files for labels too.", "fixed")
    write_format: FormatKey | None = setting(
        None, "The format in which predict writes labels; by default that of the run's own.", "free"
    )

    if TYPE_CHECKING:  # the readers use these too, which `MapSettings` has
        named_splits: bool
        group_by: Literal["folder", "image"]
        shared_groups: bool
        folds: int | None
        skip_bad: bool
        spelling: Literal["auto", "merge", "exact"]
