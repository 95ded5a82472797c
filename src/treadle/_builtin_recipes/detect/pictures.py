"""The pictures of `detect`: true boxes, detections, and the hits, misses and false alarms among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from treadle.vision import drawing
from treadle.vision.drawing import Colour

from .dataset import Item, Wholes
from .facts import DetectFacts
from .matching import match
from .tensors import CLASS, CROWD, DIFFICULT, KIND, OBJECT
from .threshold import DEFAULT_CONFIDENCE, best_threshold

OUTCOME_COLOURS: dict[str, Colour] = {
    "hit": (0, 200, 255),
    "miss": (255, 215, 0),
    "false alarm": (255, 50, 110),
    "not scored": (190, 190, 190),
}
OUTCOMES_SIDE = 448

_LABELS_SIDE = 256
_MAX_SHRINKING = 2
"""Of an image that would have to shrink more to fit a picture of outcomes, a part is shown."""
_MAX_SHARE_OF_TEXT = 0.12
"""The most of a picture that texts may hide."""
_KIND_NAMES = {OBJECT: "", CROWD: "crowd", DIFFICULT: "ignored"}


class _Mark(NamedTuple):
    """A box to draw."""

    bounds: Sequence[float]
    colour: Colour
    text: str = ""


class Outcomes(NamedTuple):
    """What `draw_outcomes` returns."""

    picture: np.ndarray
    is_whole: bool
    summary: str
    """The numbers of the whole image, and the threshold."""


def class_colours(facts: DetectFacts) -> dict[str, Colour]:
    """Return each class's colour, by its name."""
    return dict(zip(facts["classes"], drawing.distinct_colours(len(facts["classes"])), strict=True))


def draw_boxes(image: np.ndarray, detections: Tensor | np.ndarray, facts: DetectFacts) -> np.ndarray:
    """Return an RGB copy of a uint8 image, with all of these detections, their classes and their confidences."""
    colours = drawing.distinct_colours(len(facts["classes"]))
    marks = [_Mark(row[:4], colours[int(row[CLASS])], _name_and_confidence(row, facts)) for row in detections.tolist()]
    return _draw(image, marks, max(image.shape[:2]))


def draw_labels(item: Item, facts: DetectFacts) -> np.ndarray:
    """Return a small picture of a sample with its true boxes. Those that are not scored say so."""
    colours = drawing.distinct_colours(len(facts["classes"]))
    marks = [_Mark(row[:4], colours[int(row[CLASS])], _KIND_NAMES[int(row[KIND])]) for row in item.boxes.tolist()]
    return _draw(item.image.numpy(), marks, _LABELS_SIDE)


def draw_outcomes(item: Item, detections: Tensor, facts: DetectFacts, threshold: float) -> Outcomes:
    """Draw a sample's hits, misses and false alarms. Of a large image, the part with the most errors is shown."""
    matches = match(detections, item.truth)
    image = item.image.numpy()
    origin, corner = item.bounds.numpy().reshape(2, 2)
    scale = image.shape[1::-1] / (corner - origin)

    def marks_of(rows: Tensor, is_chosen: np.ndarray, outcome: str) -> list[_Mark]:
        marks = []
        for row in rows.numpy()[is_chosen]:
            texts = {"miss": facts["classes"][int(row[CLASS])], "false alarm": _name_and_confidence(row, facts)}
            bounds = (row[:4].reshape(2, 2) - origin) * scale
            marks.append(_Mark(bounds.ravel().tolist(), OUTCOME_COLOURS[outcome], texts.get(outcome, "")))
        return marks

    misses = marks_of(item.truth, matches.misses(threshold), "miss")
    false_alarms = marks_of(detections, matches.false_alarms(threshold), "false alarm")
    hits = marks_of(detections, matches.hits(threshold), "hit")
    marks = [*misses, *false_alarms, *hits, *marks_of(item.truth, ~matches.is_scored[0], "not scored")]

    side = _MAX_SHRINKING * OUTCOMES_SIDE
    left, top = _busiest_corner([*misses, *false_alarms] or hits, image.shape[1::-1], side)
    part = image[top : top + side, left : left + side]
    marks = [mark._replace(bounds=np.subtract(mark.bounds, (left, top, left, top)).tolist()) for mark in marks]
    picture = _draw(part, marks, OUTCOMES_SIDE)
    summary = f"{len(hits):,} found, {len(misses):,} missed, {len(false_alarms):,} false at {threshold:g}"
    return Outcomes(picture, part.shape == image.shape, summary)


def draw_preview(
    dataset: Wholes, detections: Sequence[Tensor], facts: DetectFacts, threshold: float | None
) -> dict[str, Image.Image]:
    """Return a sheet of the outcomes in a few images. Without a threshold, it takes the one that suits them."""
    items = [dataset[index] for index in range(len(dataset))]
    threshold = threshold or best_threshold(detections, [item.truth for item in items]) or DEFAULT_CONFIDENCE
    pictures = []
    captions = []
    for scene, item, found in zip(dataset.samples, items, detections, strict=True):
        outcomes = draw_outcomes(item, found, facts, threshold)
        pictures.append(outcomes.picture)
        name = drawing.shortened_name(scene.name, 18) + ("" if outcomes.is_whole else " (a part)")
        captions.append(f"{name}: {outcomes.summary}")
    return {"detections": drawing.contact_sheet(pictures, captions, side=OUTCOMES_SIDE, key=OUTCOME_COLOURS)}


def _name_and_confidence(row: Sequence[float] | np.ndarray, facts: DetectFacts) -> str:
    return f"{facts['classes'][int(row[CLASS])]} {row[-1]:.2f}"


def _busiest_corner(marks: Sequence[_Mark], size: Sequence[int], side: int) -> tuple[int, int]:
    """Return the upper left corner of a square within the image that holds many of the marks."""
    if not marks:
        return 0, 0
    centres = np.nan_to_num([mark.bounds for mark in marks]).reshape(-1, 2, 2).mean(1)
    _, squares, counts = np.unique(centres // side, axis=0, return_inverse=True, return_counts=True)
    busiest = centres[squares == counts.argmax()]
    middle = (busiest.min(0) + busiest.max(0)) / 2
    left, top = np.minimum(middle - side / 2, np.subtract(size, side)).clip(0).astype(int).tolist()
    return left, top


def _draw(image: np.ndarray, marks: Sequence[_Mark], side: int) -> np.ndarray:
    """Return the image at a longer side of `side`, with the first marks on top. Lines and texts grow with that side."""
    picture = Image.fromarray(drawing.as_picture(image, side))
    width = max(1, round(side / 640))
    visible = []
    for mark in marks:
        corners = np.reshape(mark.bounds, (2, 2)) * side / max(image.shape[:2])
        if (corners[0] < picture.size).all() and (corners[1] > 0).all():
            left, top, right, bottom = corners.clip(-side, 2 * side).round().astype(int).ravel().tolist()
            outer = (left - width, top - width, max(right - 1, left) + width, max(bottom - 1, top) + width)
            visible.append(mark._replace(bounds=outer))
    pen = ImageDraw.Draw(picture)
    for (left, top, right, bottom), colour, _ in reversed(visible):
        pen.rectangle((left - 1, top - 1, right + 1, bottom + 1), outline="black")
        pen.rectangle((left, top, right, bottom), outline=colour, width=width + 1)
    _write_texts(picture, [mark for mark in visible if mark.text], drawing.font_of_size(max(10, round(side / 64))))
    return np.array(picture)


def _write_texts(picture: Image.Image, marks: Sequence[_Mark], font: ImageFont.FreeTypeFont) -> None:
    """Write each text above its box, or else within or below it. It is left out if earlier ones leave no room."""
    pen = ImageDraw.Draw(picture)
    height = sum(font.getmetrics())
    is_hidden = np.zeros(picture.size[::-1], bool)
    room = _MAX_SHARE_OF_TEXT * is_hidden.size
    for mark in marks:
        left, top, _, bottom = map(int, mark.bounds)
        text = " ".join(mark.text.encode(errors="replace").decode().split())
        length = round(font.getlength(text)) + 4
        x = max(min(left, picture.width - length), 0)
        is_tall = bottom - top > 2 * height
        for y in (top - height, max(top, 0) if is_tall else bottom + 1):
            if 0 <= y <= picture.height - height and not is_hidden[y : y + height, x : x + length].any():
                is_hidden[y : y + height, x : x + length] = True
                room -= height * length
                pen.rectangle((x, y, x + length - 1, y + height - 1), mark.colour)
                pen.text((x + 2, y), text, "black" if np.dot(mark.colour, (0.3, 0.6, 0.1)) > 110 else "white", font)
                break
        if room <= 0:
            break
