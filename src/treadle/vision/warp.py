"""Augmentation by one affine warp, which moves an image, its mask and its points together, and by colour."""

from treadle._recipes.image.recipe import crop_size
from treadle._vision.warp import (
    Size,
    centre_view,
    jitter_colour,
    onto_resized,
    random_view,
    random_whole_view,
    view,
    warp,
    warp_mask,
    warp_points,
    whole_view,
)

__all__ = [
    "Size",
    "centre_view",
    "crop_size",
    "jitter_colour",
    "onto_resized",
    "random_view",
    "random_whole_view",
    "view",
    "warp",
    "warp_mask",
    "warp_points",
    "whole_view",
]
