"""Generated scenes with their masks, and figures with their joints."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from support.paths import SHARED_DATA

needs_shared = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the shared data sets")

PAINT = np.array([(60, 60, 60), (220, 40, 40), (40, 60, 220)])
LEGEND = np.array([(60, 16, 152), (132, 41, 246), (110, 193, 228)], np.uint8)
JOINTS = ["head", "left_hand", "right_hand", "tail"]
QUICK = {
    "segment": ["model=small", "image_size=32", "width=8", "epochs=2", "scale=1"],
    "keypoints": ["model=small", "image_size=32", "width=8", "epochs=2", "batch_size=4"],
    "reid": ["model=small", "image_size=32", "epochs=2", "batch_size=8"],
    "handpose": ["image_size=32", "epochs=2", "batch_size=6"],
    "detect": ["model=small", "image_size=64", "width=8", "epochs=2", "scale=1"],
    "timeseries": ["width=16", "members=3", "epochs=2", "batch_size=8"],
}


def train(recipe, *more, data="data", out="run"):
    """Return the arguments of `treadle train` for a tiny run. `more` adds settings or overrides them."""
    overridden = {argument.partition("=")[0] for argument in more}
    return [
        "train",
        recipe,
        data,
        "--out",
        out,
        *(a for a in QUICK[recipe] if a.partition("=")[0] not in overridden),
        *more,
    ]


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return Path(path)


def scene(seed, size=(48, 40)):
    """A red disc and a blue box on grey, and the classes 0, 1 and 2."""
    rng = np.random.default_rng(seed)
    classes = np.zeros(size[::-1], np.uint8)
    (x, y), (left, top) = (rng.uniform(0.2, 0.8, (2, 2)) * size).astype(int).tolist()
    cv2.rectangle(classes, (left - 9, top - 7), (left + 9, top + 7), 2, -1)
    cv2.circle(classes, (x, y), 8, 1, -1)
    return rng.normal(PAINT[classes], 20).clip(0, 255).astype(np.uint8), classes


def scenes(count=10, image="data/images/{}.png", mask="data/masks/{}.png", encode=lambda classes: classes, first=0):
    for number in range(first, first + count):
        pixels, classes = scene(number)
        save(image.format(number), pixels)
        save(mask.format(number), encode(classes))


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(colours, np.uint8).tobytes().ljust(768, b"\0"))
    return image


def figure(seed, size=(60, 44)):
    """A dot for each joint, in a colour of its own but for the hands: the left one is on the image's right."""
    rng = np.random.default_rng(seed)
    image = np.full((*size[::-1], 3), 30, np.uint8)
    points = (
        (np.array([(0.5, 0.2), (0.8, 0.5), (0.2, 0.5), (0.5, 0.8)]) + rng.uniform(-0.14, 0.14, (4, 2))) * size
    ).round()
    for point, colour in zip(
        points.astype(int).tolist(), [(255, 0, 0), *[(0, 255, 0)] * 2, (60, 60, 255)], strict=True
    ):
        cv2.circle(image, point, 3, colour, -1)
    return image, points


def coco(count=10, path="data/labels.json", first=0):
    content = {"images": [], "annotations": [], "categories": [{"id": 3, "keypoints": JOINTS, "skeleton": [[1.0, 4]]}]}
    for number in range(first, first + count):
        image, points = figure(number)
        save(Path(path).parent / f"images/{number}.png", image)
        content["images"].append({"id": 7 * number, "file_name": f"{number}.png", "width": 60, "height": 44})
        keypoints = np.column_stack([points, [2] * 4]).ravel().tolist()
        annotation = {
            "id": number,
            "image_id": 7 * number,
            "category_id": 3,
            "keypoints": keypoints,
            "bbox": [0, 0, 60, 44],
        }
        content["annotations"].append(annotation | {"area": 900})
    Path(path).write_text(json.dumps(content))
    return content
