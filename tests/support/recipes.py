"""For each recipe: how to write a small data set to `data`, settings that exercise more of it, and a kill."""

import os
import signal

from support.photos import class_folders, command_in_child
from support.scenes import coco, scenes
from support.shapes import coco_shapes
from support.subjects import hands, sightings, table, visits
from treadle.recipes import Pictures

WRITE_DATA = {
    "segment": lambda: scenes(14),
    "keypoints": lambda: coco(14),
    "reid": sightings,
    "handpose": lambda: hands(20),
    "detect": coco_shapes,
    "timeseries": lambda: table(visits(40)),
}
WRITE_IMAGES = {"classify": lambda: class_folders("data")} | {
    name: WRITE_DATA[name] for name in ("segment", "keypoints", "reid", "detect")
}
"""The recipes whose default model is a transformer."""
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


def die_at_the_second_epoch(*arguments):
    def draw_or_die(self, trainer, scores, draw=Pictures.on_eval):
        if trainer.epoch == 2:
            os.killpg(0, signal.SIGKILL)
        draw(self, trainer, scores)

    Pictures.on_eval = draw_or_die
    command_in_child(*arguments)
