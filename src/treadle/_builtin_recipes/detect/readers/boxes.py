"""Fitting boxes to their images: labels for another size, boxes beyond the edges, and boxes without an area."""

from collections.abc import Sequence

from PIL import Image

from treadle.errors import DataError

from ..scene import LabelledBox
from .folder import DataFolder, LabelledImage, Labels, Size

_SIZE_MAY_LIE = ("VOC", "CSV")
_OVERHANG = 0.05
"""The share of a side by which boxes may pass it, before that is taken for a sign of another size."""
_MAX_SHARE_OUTSIDE = 0.1


def fit_boxes(labels: Labels, folder: DataFolder) -> None:
    """Put every box within its image's pixels, and leave out those without an area."""
    _settle_sizes(labels, folder)
    _refuse_boxes_outside(labels, folder)
    empty, clipped = [], []
    for image in labels.images:
        size = folder.size_of(image.path)
        if size is None:
            image.boxes = []
            continue
        boxes = []
        for box in image.boxes:
            inside = _clipped(box, size)
            left, top, right, bottom = inside.bounds
            shorter, longer = sorted((round(right - left, 2), round(bottom - top, 2)))
            if shorter < 1 or longer <= 1:
                empty.append(f"{image.source}: {box.label} at {left:.0f}, {top:.0f} in {image.path.name}")
                continue
            if max(abs(old - new) for old, new in zip(box.bounds, inside.bounds, strict=True)) > 1.5:
                clipped.append(f"{image.source}: {box.label} in {image.path.name}")
            boxes.append(inside)
        image.boxes = boxes
    folder.report("box(es) are a point, under a pixel wide or outside their image, and are left out", empty)
    folder.report("box(es) reach beyond their image, and are cut at its edge", clipped)


def _refuse_boxes_outside(labels: Labels, folder: DataFolder) -> None:
    """Many boxes beyond their images are a sign that the others are in the wrong place too."""
    sized = [(image, size) for image in labels.images if (size := folder.size_of(image.path))]
    outside = [
        f"{image.source} has a box at {box.bounds[0]:.0f}, {box.bounds[1]:.0f}, and {image.path} is {width} x {height}"
        for image, (width, height) in sized
        for box in image.boxes
        if box.bounds[0] >= width or box.bounds[1] >= height
    ]
    num_boxes = sum(len(image.boxes) for image, _ in sized)
    if folder.settings.other_size != "ignore" and len(outside) > max(2, _MAX_SHARE_OUTSIDE * num_boxes):
        raise DataError(
            f"{outside[0]}. {len(outside):,} of the {num_boxes:,} boxes lie outside their images. Were those resized "
            "after labelling? If the other boxes are right, give other_size=ignore."
        )


def _clipped(box: LabelledBox, size: Size) -> LabelledBox:
    left, top, right, bottom = (
        min(max(float(edge), 0.0), float(side)) for edge, side in zip(box.bounds, size * 2, strict=True)
    )
    return box._replace(bounds=(left, top, right, bottom))


def _settle_sizes(labels: Labels, folder: DataFolder) -> None:
    """Deal with the images whose labels state another size than they have."""
    sizes = {image.path: size for image in labels.images if image.boxes and (size := folder.size_of(image.path))}
    for image in labels.images:
        if image.path in sizes and not image.stated_size and _ignores_rotation(image, sizes[image.path]):
            image.stated_size = sizes[image.path][::-1]
    odd = [
        image for image in labels.images if image.path in sizes and image.stated_size not in (None, sizes[image.path])
    ]
    choice = folder.settings.other_size
    may_lie = labels.format in _SIZE_MAY_LIE and not any(_was_for(image, sizes[image.path]) for image in odd)
    are_shares = labels.format == "Label Studio" and all(_has_shape(image, sizes[image.path]) for image in odd)
    if choice == "auto" and may_lie:
        choice = "ignore"
        folder.report("file(s) state another size than their image has, which is ignored", _described(odd, folder))
    if choice == "auto" and are_shares:
        choice = "scale"
    if choice == "auto" and odd:
        if not folder.settings.skip_bad:
            raise DataError(
                f"{_described(odd, folder)[0]}. That holds for {len(odd):,} image(s). If they were resized after "
                "labelling, give other_size=scale. If only the stated size is wrong, give other_size=ignore. If they "
                "were labelled without their EXIF rotation, remove that tag. skip_bad=true leaves them out."
            )
        folder.report("image(s) have another size than their labels state, and are skipped", _described(odd, folder))
        skipped = {image.path for image in odd}
        labels.images = [image for image in labels.images if image.path not in skipped]
        folder.images = [path for path in folder.images if path not in skipped]
    for image in odd if choice == "scale" else ():
        image.boxes = [_scaled(box, image.stated_size or sizes[image.path], sizes[image.path]) for box in image.boxes]


def _described(images: Sequence[LabelledImage], folder: DataFolder) -> list[str]:
    def sides(size: Size | None) -> str:
        return " x ".join(map(str, size or ()))

    return [
        f"{image.source} is for an image of {sides(image.stated_size)}, and {image.path} is "
        f"{sides(folder.size_of(image.path))}"
        for image in images
    ]


def _was_for(image: LabelledImage, size: Size) -> bool:
    """Return whether there is a sign that the boxes were drawn at the stated size, and not at the true `size`."""
    assert image.stated_size
    if not _fit(image.boxes, image.stated_size):
        return False
    return not _fit(image.boxes, size) or (image.stated_size == size[::-1] and _is_turned(image, size))


def _ignores_rotation(image: LabelledImage, size: Size) -> bool:
    """Return whether the boxes fit a photo only as it is stored, on its side."""
    return not _fit(image.boxes, size) and _fit(image.boxes, size[::-1]) and _is_turned(image, size)


def _is_turned(image: LabelledImage, size: Size) -> bool:
    """Return whether the file stores its pixels on their side, with an EXIF rotation."""
    try:
        with Image.open(image.path) as picture:
            return picture.size != size
    except (OSError, Image.DecompressionBombError):
        return False


def _fit(boxes: Sequence[LabelledBox], size: Size) -> bool:
    return all(edge <= side * (1 + _OVERHANG) for box in boxes for edge, side in zip(box.bounds[2:], size, strict=True))


def _has_shape(image: LabelledImage, size: Size) -> bool:
    """Return whether the stated size has the true one's aspect ratio."""
    assert image.stated_size
    return abs(image.stated_size[0] * size[1] / (image.stated_size[1] * size[0]) - 1) < 0.02


def _scaled(box: LabelledBox, old: Size, new: Size) -> LabelledBox:
    x, y = new[0] / old[0], new[1] / old[1]
    left, top, right, bottom = box.bounds
    return box._replace(bounds=(left * x, top * y, right * x, bottom * y), area=box.area and box.area * x * y)
