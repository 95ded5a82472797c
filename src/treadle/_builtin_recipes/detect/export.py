"""What the exported detector takes and gives."""

from torch import Tensor, nn

from treadle.vision.networks import MapNetwork
from treadle.vision.warp import FILL_GREY

from .decoding import proposals_of
from .facts import DetectFacts
from .settings import DetectSettings
from .tiles import maps_of_batch

OUTPUTS = {
    "boxes": "(batch, cells, 4): left, top, right and bottom, in the input's pixels. Cut them to the image.",
    "scores": "(batch, cells, classes), in the order of classes and class_ids. Keep those of at least confidence, and "
    "apply non-maximum suppression to each class at nms_iou.",
    "weights": "(batch, cells, 4): the weight of each side of a box in box voting, which refines the kept boxes.",
}


def forward(model: nn.Module, images: Tensor, *, flip_test: bool) -> tuple[Tensor, ...]:
    return tuple(proposals_of(maps_of_batch(model, images, flip_test=flip_test)))


def preprocessing(facts: DetectFacts, settings: DetectSettings) -> dict[str, object]:
    """Return the steps that `treadle predict` takes too."""
    long_side = None if settings.scale else settings.long_side or facts["input_size"] or None
    return {
        "steps": "Turn the image upright by its EXIF. Resize it so that its longer side is long_side, or by scale if "
        "long_side is null. Pad its right and bottom edges with the grey fill to the next multiple. Cut an image whose "
        "side is then over window into tiles that overlap by largest_object.",
        "long_side": long_side,
        "scale": None if long_side else settings.scale or facts["scale"],
        "multiple": MapNetwork.SIZE_MULTIPLE,
        "fill": FILL_GREY,
        "window": settings.window,
        "largest_object": facts["largest_object"],
    }
