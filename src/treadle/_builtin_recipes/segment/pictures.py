"""The pictures of `segment`: the classes' colours, and labelled and predicted masks drawn over their images."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from PIL import Image
from torch import Tensor, nn

from treadle.recipes.outputs import evenly_spaced_indices
from treadle.vision import drawing
from treadle.vision.drawing import Colour, contact_sheet, shortened_name

from . import codes, predicted_masks, windows
from .dataset import Wholes
from .facts import SegmentFacts
from .masks import Legend
from .settings import SegmentSettings

_NUM_IMAGES = 3
_CELL_SIDE = 384
_MAX_SIDE_IN_CROPS = 3
_MIN_SHARE_TO_TINT = 0.1


def class_colours(facts: SegmentFacts) -> dict[str, Colour]:
    """Return each class's colour: that in the masks if they have colours, and otherwise a distinct one."""
    legend = Legend.from_facts(facts)
    classes = facts["classes"]
    palette = dict(legend.palette or ())
    class_codes = [palette.get(code, code) for code in map(legend.code_of, range(len(classes)))]
    has_colours = any(code & codes.COLOUR for code in class_codes)
    if has_colours and len(set(class_codes)) == len(classes):
        colours = list(map(codes.colour_of, class_codes))
    elif facts["shares"][0] > 0.5:  # the first class is a background, which black only dims
        colours = [(0, 0, 0), *drawing.distinct_colours(len(classes) - 1)]
    else:
        colours = drawing.distinct_colours(len(classes))
    return dict(zip(classes, colours, strict=True))


class MaskPreview:
    """A few images beside their labels and predictions. A large image is cut to its middle, so that this is cheap."""

    def __init__(self, dataset: Wholes, colours: Mapping[str, Colour], settings: SegmentSettings) -> None:
        self._pairs = [dataset.samples[index] for index in evenly_spaced_indices(len(dataset), _NUM_IMAGES)]
        self._colours = colours
        self._settings = settings
        self.images: list[np.ndarray] = []
        self._masks: list[np.ndarray] = []
        self._no_data_masks: list[np.ndarray] = []
        """255 where the image has no data, and 0 elsewhere."""
        for pair in self._pairs:
            image, classes = dataset.files.image_and_classes(pair)
            blank = np.zeros(dataset.files.size(pair.image)[::-1], np.uint8)
            no_data = pair.cut(predicted_masks.with_no_data(blank, pair.image, settings))
            shares = np.minimum(1, _MAX_SIDE_IN_CROPS * settings.image_size / np.array(image.shape[:2]))
            image = _centre_crop(image, shares)
            self.images.append(image)
            self._masks.append(_centre_crop(classes, shares))
            self._no_data_masks.append(windows.resize_classes(_centre_crop(no_data, shares), image.shape[1::-1]))

    def forward(self, model: nn.Module, images: Tensor) -> Tensor:
        """Return the predicted classes for a batch of one image."""
        return windows.classes_of(model, images[0], self._settings)[None]

    def draw(self, predictions: Sequence[Tensor]) -> dict[str, Image.Image]:
        """Return a sheet with a row for each image: the image, its labels, and the prediction."""
        colours = list(self._colours.values())
        cells = []
        captions = []
        rows = zip(self._pairs, self.images, self._masks, self._no_data_masks, predictions, strict=True)
        for pair, image, classes, no_data, prediction in rows:
            picture = drawing.as_picture(image, _CELL_SIDE)
            cells.append(picture)
            cells.append(overlay(picture, classes, colours))
            cells.append(overlay(picture, np.maximum(prediction.numpy(), no_data), colours))
            captions += [shortened_name(pair.name, 48), "labelled", "predicted"]
        return {"masks": contact_sheet(cells, captions, side=_CELL_SIDE, columns=3, key=self._colours)}


def _centre_crop(pixels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return a copy of the middle, with these shares of the height and the width."""
    top, left = (pixels.shape[:2] * (1 - shares) / 2).astype(int)
    return pixels[top : len(pixels) - top, left : pixels.shape[1] - left].copy()


def overlay(picture: np.ndarray, classes: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """Return a picture tinted by a map of classes.

    Args:
        picture: It is not changed.
        classes: Of shape (height, width), at any size.
        colours: One for each class. A pixel of any higher class is hatched. If over nine tenths are, as around
            sparse polygons, they are left as they are and the classes are opaque.
    """
    classes = cv2.resize(classes, picture.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT).astype(np.uint8)
    colour_table = np.zeros((256, 3), np.uint8)
    colour_table[: len(colours)] = colours
    tint = colour_table[classes]
    is_labelled = classes < len(colours)
    if 0 < is_labelled.mean() < _MIN_SHARE_TO_TINT:
        return np.where(is_labelled[..., None], tint, picture)
    rows, columns = np.ogrid[: classes.shape[0], : classes.shape[1]]
    is_on_stripe = (rows + columns) % 8 < 3
    tint[~is_labelled & is_on_stripe] = 255
    return cv2.addWeighted(picture, 0.5, tint, 0.5, 0)
