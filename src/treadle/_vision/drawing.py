"""Labels drawn on their images."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from treadle._vision.bands import resized, scaled, visible
from treadle._vision.sheet import Colour

_BITS = 4  # OpenCV draws at sixteenths of a pixel


def distinct_colours(count: int) -> list[Colour]:
    """Each hue is a golden angle from the last, so that neighbours differ most."""
    shades = [(0.85, 1.0), (0.55, 0.95), (0.95, 0.7)]
    colours = [colorsys.hsv_to_rgb(n * 0.381966 % 1, *shades[n // 5 % 3]) for n in range(count)]
    return [(round(red * 255), round(green * 255), round(blue * 255)) for red, green, blue in colours]


def colours_of(names: Sequence[str]) -> dict[str, Colour]:
    return dict(zip(names, distinct_colours(len(names)), strict=True))


def fitted(image: np.ndarray, side: int) -> np.ndarray:
    """An RGB copy whose longer side is `side`."""
    return visible(resized(image, scaled(image.shape[1::-1], side / max(image.shape[:2]))))


def overlay(picture: np.ndarray, classes: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """An RGB picture tinted by a map of classes of any size. What has no class is hatched."""
    classes = cv2.resize(classes, picture.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT).astype(np.uint8)
    table = np.zeros((256, 3), np.uint8)
    table[: len(colours)] = colours
    tint = table[classes]
    rows, columns = np.ogrid[: len(classes), : classes.shape[1]]
    tint[(classes >= len(colours)) & ((rows + columns) % 8 < 3)] = 255
    return cv2.addWeighted(picture, 0.5, tint, 0.5, 0)


def draw_pose(
    picture: np.ndarray, points: np.ndarray, limbs: Sequence[Sequence[int]], colours: Sequence[Colour]
) -> None:
    """`points` are in the picture's pixels, and NaN where there is none."""
    shown = np.isfinite(points).all(1)
    at = (np.nan_to_num(points).clip(-1e5, 1e5) * 2**_BITS).round().astype(int).tolist()
    radius = max(3, round(max(picture.shape[:2]) / 140))
    for one, other in limbs:
        if shown[one] and shown[other]:
            for colour, width in (((0, 0, 0), radius), ((255, 255, 255), radius // 2)):
                cv2.line(picture, at[one], at[other], colour, width, cv2.LINE_AA, _BITS)
    for joint in np.flatnonzero(shown).tolist():
        for colour, size in (((0, 0, 0), radius + 1), (colours[joint], radius)):
            cv2.circle(picture, at[joint], size << _BITS, colour, -1, cv2.LINE_AA, _BITS)


def glow(picture: np.ndarray, heatmaps: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """A dimmed picture under heatmaps (joints, height, width) of peak 1, each in its joint's colour."""
    light = (heatmaps.clip(0, 1)[..., None] ** 0.7 * np.array(colours)[:, None, None]).max(0).astype(np.uint8)
    return cv2.addWeighted(picture, 0.3, cv2.resize(light, picture.shape[1::-1]), 1, 0)
