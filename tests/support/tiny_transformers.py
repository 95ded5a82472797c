"""Runs of the image recipes on a tiny vision transformer with random weights."""

from functools import partial

import timm

from support.photos import class_folders
from support.recipes import WRITE_DATA

_SETTINGS = ("model=test_vit", "pretrained=false", "image_size=32", "batch_size=8", "epochs=1", "precision=fp32")


def train_transformer(run, recipe, *settings):
    WRITE_DATA.get(recipe, lambda: class_folders("data"))()
    run("train", recipe, "data", "--out", "run", *_SETTINGS, *settings)


def use_two_blocks(monkeypatch):
    """In this process. Tracing and exporting take their time for each block."""
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=2))
