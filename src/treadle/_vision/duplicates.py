"""Finding copies and near copies: images saved anew, resized, mirrored, or shot in one burst.

Each image becomes a short vector, its sketch. Two samples are near copies if their sketches agree, and agree far
better than either does with the rest of the set. So images that merely share a background or a class are not.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from treadle._vision.bands import resized

SKETCH_LENGTH = 160
SKETCH_LEVELS = 3
"""A sketch's values are whole numbers from minus this to this."""

_GRID = 8
_FAINT_EDGE = 0.15
"""An edge of this strength, in standard deviations of the thumbnail, counts half."""
_FEWEST_EDGES, _ENOUGH_EDGES = 0.3, 0.55
"""Shares of a sketch that differ from the usual one. With few, unrelated samples agree by chance."""
_FARTHEST = 0.2
"""The largest cosine distance between near copies."""
_NEARER_THAN_OTHERS = 0.25
"""Near copies are at most this share of the distance to the other neighbours apart."""
_SAME_PICTURE = 0.03
"""The largest cosine distance between an image and its mirrored, turned or re-encoded copy."""
_SAME_GREY = 3
_LEAF, _TREES, _ROWS_AT_ONCE = 8192, 4, 512


class Appearance(NamedTuple):
    sketch: np.ndarray
    oriented_sketch: np.ndarray
    """The same however the image is mirrored or turned."""
    thumbnail: np.ndarray
    """16 x 16 grey values, flattened."""


def appearance_of(image: np.ndarray) -> Appearance:
    """That of a uint8 image of shape (height, width, bands)."""
    small = resized(np.ascontiguousarray(image[..., :4]), (4 * _GRID, 4 * _GRID)).astype(np.float32)
    cells = small.reshape(_GRID, 4, _GRID, 4, -1).mean((1, 3))
    thumbnail = small.reshape(2 * _GRID, 2, 2 * _GRID, 2, -1).mean((1, 3, 4)).round().astype(np.uint8)
    return Appearance(_sketch(cells), _sketch(_in_standard_orientation(cells)), thumbnail.ravel())


def near_copies(vectors: np.ndarray, farthest: float = _FARTHEST) -> list[tuple[int, int]]:
    """The pairs of rows that are near copies. The columns should be on one scale, and exact copies be left out."""
    directions, detail = _directions(vectors, _usual(vectors))
    return _mutually_near(directions, farthest * detail)


def near_copy_images(images: Sequence[Appearance]) -> list[tuple[int, int]]:
    """The pairs of images that are near copies. Exact copies should be left out."""
    sketches, oriented_sketches, thumbnails = map(np.stack, zip(*images, strict=True))
    pairs = {*near_copies(sketches), *near_copies(oriented_sketches, _SAME_PICTURE)}
    # A small subject on a plain or fixed background has too few edges. Its copies must agree in every cell.
    is_plain = _directions(sketches, _usual(sketches))[1] < 0.5
    for one, other in _mutually_near(_directions(thumbnails, _usual(thumbnails))[0], _SAME_PICTURE * is_plain):
        if cv2.absdiff(thumbnails[one], thumbnails[other]).max() <= _SAME_GREY:
            pairs.add((one, other))
    return sorted(pairs)


def near_any(vectors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each row, whether it is a near copy of a `known` one."""
    usual = _usual(known)
    directions, detail = _directions(vectors, usual)
    is_near = np.zeros(len(vectors), bool)
    is_near[[row for row, _ in _near(directions, _directions(known, usual)[0], _FARTHEST * detail)]] = True
    return is_near


def agreement(one: np.ndarray, other: np.ndarray, among: np.ndarray) -> float:
    """The cosine of two sketches, without what is usual `among` the others: about 0 for unrelated images."""
    directions = _directions(np.stack([one, other]), _usual(among))[0]
    return float(directions[0] @ directions[1])


def _sketch(thumbnail: np.ndarray) -> np.ndarray:
    """The edges between cells, of brightness and more coarsely of colour. Exposure and contrast do not change it."""
    brightness = thumbnail.mean(2)
    colour = cv2.resize(thumbnail[..., [0, -1]] - brightness[..., None], (4, 4), interpolation=cv2.INTER_AREA)
    edges = np.concatenate([np.diff(plane, axis=axis).ravel() for plane in (brightness, colour) for axis in (0, 1)])
    faint = max(_FAINT_EDGE * float(brightness.std()), 1.0)
    return (edges / (np.abs(edges) + faint) * (SKETCH_LEVELS + 0.49)).round().astype(np.int8)


def _in_standard_orientation(thumbnail: np.ndarray) -> np.ndarray:
    """Mirrored and turned so that its light lies towards the bottom right, and more to the right than down."""
    ramp = np.arange(_GRID) - (_GRID - 1) / 2
    down = float(thumbnail.sum((1, 2)) @ ramp)
    right = float(thumbnail.sum((0, 2)) @ ramp)
    thumbnail = thumbnail[:: 1 if down >= 0 else -1, :: 1 if right >= 0 else -1]
    return np.ascontiguousarray(thumbnail.swapaxes(0, 1) if abs(down) > abs(right) else thumbnail)


def _usual(vectors: np.ndarray) -> np.ndarray:
    """What most samples share, such as a fixed camera's background. A handful of samples cannot tell."""
    return np.median(vectors[:: len(vectors) // 2000 + 1], 0) if len(vectors) >= 12 else np.zeros(vectors.shape[1])


def _directions(vectors: np.ndarray, usual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors from the usual one, and each one's detail: from 0 for too little to tell it by, to 1 for enough."""
    offsets = (vectors - usual).astype(np.float32)
    lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
    differing = np.abs(offsets).sum(1) ** 2 / np.maximum(lengths[:, 0] ** 2, 1e-12)  # about the number that are not 0
    share = differing / np.clip(vectors.shape[1], 40, SKETCH_LENGTH)
    detail = np.where(share < _FEWEST_EDGES, 0, np.minimum(share / _ENOUGH_EDGES, 1) ** 2)
    return offsets / np.maximum(lengths, 1e-6), detail


def _mutually_near(directions: np.ndarray, farthest: np.ndarray) -> list[tuple[int, int]]:
    """`farthest` is each row's limit. Rows with a limit of 0 take no part."""
    pairs = set()
    for rows in _neighbourhoods(directions, np.flatnonzero(farthest)):
        found = set(_near(directions[rows], directions[rows], farthest[rows]))
        pairs |= {(int(rows[a]), int(rows[b])) for a, b in found if rows[a] < rows[b] and (b, a) in found}
    return sorted(pairs)


def _near(asked: np.ndarray, known: np.ndarray, farthest: np.ndarray) -> Iterator[tuple[int, int]]:
    """The rows of `asked` with their near copies in `known`."""
    others = min(len(known) * 2 // 3, max(24, len(known) // 50))  # a burst is shorter than this
    for start in range(0, len(asked), _ROWS_AT_ONCE):
        distances = np.maximum(1 - asked[start : start + _ROWS_AT_ONCE] @ known.T, 0)
        limits = farthest[start : start + _ROWS_AT_ONCE, None]
        if others > 1:
            to_others = np.partition(distances, others, axis=1)[:, others, None]
            limits = np.minimum(limits, _NEARER_THAN_OTHERS * to_others - 1e-5)
        for row, column in np.argwhere(distances < limits).tolist():
            yield start + row, column


def _neighbourhoods(directions: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of rows to compare in full. A large set is halved along random directions, several times over."""
    rng = np.random.default_rng(0)
    waiting = [rows] * (_TREES if len(rows) > 2 * _LEAF else 1)
    while waiting:
        rows = waiting.pop()
        if len(rows) <= 2 * _LEAF:
            yield rows
        else:
            axis = np.asarray(rng.normal(size=directions.shape[1]), np.float32)
            places = (directions @ axis)[rows]
            waiting += np.array_split(rows[np.argsort(places, kind="stable")], 2)
