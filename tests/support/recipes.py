"""For each recipe: how to write a small data set to `data`, and settings that exercise more of the recipe."""

from support.scenes import coco, scenes
from support.shapes import coco_shapes
from support.subjects import hands, sightings, table, visits

WRITE_DATA = {
    "segment": lambda: scenes(14),
    "keypoints": lambda: coco(14),
    "reid": sightings,
    "handpose": lambda: hands(20),
    "detect": coco_shapes,
    "timeseries": lambda: table(visits(40)),
}
WRITE_LARGER_DATA = WRITE_DATA | {"handpose": lambda: hands(40)}
"""With enough test samples for an interval."""
EXTRA_SETTINGS = {
    "segment": ["rotate=20", "window=64"],
    "keypoints": ["oks_sigmas=0.2,0.2,0.2,0.2", "flip_test=true"],
    "reid": ["erase=0.5", "batch_size=12"],
    "handpose": [],
    "detect": ["rotate=10", "any_way_up=true", "flip_test=true"],
    "timeseries": ["ema=0.5"],
}
