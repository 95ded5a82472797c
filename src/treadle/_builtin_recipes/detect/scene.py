"""`Scene`, a sample of `detect`: one image with the boxes of its objects."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from treadle.vision import Sample

Bounds = tuple[float, float, float, float]
"""Left, top, right and bottom, in the pixels of the upright image. Pixel `i` spans `i` to `i + 1`."""


class LabelledBox(NamedTuple):
    """One object, or one region that is not scored."""

    label: str
    bounds: Bounds
    kind: Literal["object", "crowd", "difficult"] = "object"
    """COCO's crowds and VOC's difficult objects count as neither hits nor misses, and are not taken for background."""
    area: float | None = None
    """The area that the file states, which decides the object's size in COCO's AP. By default it is the box's."""


@dataclass(frozen=True)
class Scene(Sample):
    """An image and all of its objects. Without any boxes it is background."""

    boxes: tuple[LabelledBox, ...] = ()
    image_id: int | str | None = field(default=None, compare=False)
    """Its id in a COCO file."""
    region: tuple[int, int, int, int] | None = None
    """The part of the image that belongs to this sample, if a lone image was cut into splits."""
    has_poses: bool = field(default=False, compare=False)
    """Whether it is from a project of animals' poses, whose points its boxes are drawn around."""

    rarest_class: str | None = field(default=None, compare=False)
    """Of its classes, the one in the fewest images. It is empty for background, and `None` if there is one class."""

    @property
    def stratum(self) -> str | None:
        return self.rarest_class

    def fingerprint_fields(self) -> tuple[object, ...]:
        return self.name, self.boxes, self.region
