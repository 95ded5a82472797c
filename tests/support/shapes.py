"""Generated images of red and blue rectangles, with their boxes in a COCO file."""

import json
from pathlib import Path

import numpy as np

from support.scenes import save

CATEGORIES = {7: "red", 3: "blue"}
PAINT = {7: (220, 40, 40), 3: (40, 60, 220)}
PLACE = 32
"""Each rectangle has a square of this side to itself."""


def shapes(seed, size=(96, 64), share=0.5):
    """Return an image, and each rectangle's category id, left, top, right and bottom."""
    rng = np.random.default_rng(seed)
    pixels = np.full((size[1], size[0], 3), 60)
    objects = []
    for row, column in np.ndindex(size[1] // PLACE, size[0] // PLACE):
        if rng.random() < share:
            sides = rng.integers(12, 25, 2)
            left, top = (np.multiply((column, row), PLACE) + rng.integers(2, PLACE - sides - 1)).tolist()
            right, bottom = (sides + np.array([left, top])).tolist()
            category = int(rng.choice(list(CATEGORIES)))
            pixels[top:bottom, left:right] = PAINT[category]
            objects.append((category, left, top, right, bottom))
    return rng.normal(pixels, 12).clip(0, 255).astype(np.uint8), objects


def coco_shapes(count=14, folder="data", first=0, **options):
    images = []
    annotations = []
    for number in range(first, first + count):
        pixels, objects = shapes(number, **options)
        save(f"{folder}/images/{number}.png", pixels)
        images.append({"id": number, "file_name": f"{number}.png", "width": pixels.shape[1], "height": len(pixels)})
        for category, left, top, right, bottom in objects:
            box = [left, top, right - left, bottom - top]
            annotations.append({"id": len(annotations), "image_id": number, "category_id": category, "bbox": box})
    categories = [{"id": number, "name": name} for number, name in CATEGORIES.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    Path(folder, "labels.json").write_text(json.dumps(content))
