"""Augmentation by one affine warp, which moves an image, its mask and its points together, and by colour."""

from treadle._vision.warp import (
    FILL_GREY,
    Size,
    crop_size,
    jitter_colour,
    onto_resized,
    random_whole_view,
    view,
    warp,
    warp_mask,
    warp_points,
    whole_view,
)

__all__ = [
    "FILL_GREY",
    "Size",
    "crop_size",
    "jitter_colour",
    "onto_resized",
    "random_whole_view",
    "view",
    "warp",
    "warp_mask",
    "warp_points",
    "whole_view",
]
