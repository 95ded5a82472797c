"""Summaries: a few numbers that stand for many values, enough to tell other data apart and too few to recover it.

Integers and text are hashed. Floats may differ in their last bits on another CPU, so they are projected on a
few fixed random directions instead, and two summaries agree if their projections are close.
"""

import hashlib
import math
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import PurePath
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from treadle import _nest


class Summary(TypedDict):
    """A summary as a checkpoint holds it."""

    hash: str
    """Of the shapes, the integers and the text."""
    projections: NotRequired[list[float]]
    """Of the floats and the images."""
    tolerance: NotRequired[float]
    """By how much each projection may differ for the same data."""


_NUM_DIRECTIONS = 4
_TABLE_WIDTH = 1024
_ROUNDING_TOLERANCE = 1e-5
_HALF_PRECISION_TOLERANCE = 1e-2
_DECODING_TOLERANCE = 0.05  # two builds of an image library differ by a grey level here and there
_MIN_IMAGE_ELEMENTS = 256
_MAX_PATH_LENGTH = 1000


def summarise(values: Iterable[object], *, max_elements: int, may_be_images: bool = False) -> Summary:
    """Summarise values in their order, nested in any way. An array counts with about `max_elements` of its elements."""
    hasher = hashlib.sha256()
    floats: list[np.ndarray] = []
    rounding = _ROUNDING_TOLERANCE
    has_images = False
    for leaf in (leaf for value in values for leaf in _leaves(value)):
        array = as_array(leaf, max_elements)
        if array is None:
            hasher.update(_as_text(leaf).encode(errors="replace") + b"\0")
            continue
        hasher.update(repr(array.shape).encode())
        is_image = may_be_images and array.ndim > 1 and array.size >= _MIN_IMAGE_ELEMENTS
        if array.dtype.kind == "f" or (is_image and array.dtype == np.uint8):
            floats.append(array.ravel())
            has_images |= is_image
            if str(getattr(leaf, "dtype", "")).endswith("float16"):
                rounding = _HALF_PRECISION_TOLERANCE
        else:
            hasher.update(array.astype("<i8").tobytes())
    summary: Summary = {"hash": hasher.hexdigest()[:16]}
    if sum(map(len, floats)) > 1:
        joined = floats[0] if len(floats) == 1 else np.concatenate(floats)
        summary["projections"], summary["tolerance"] = _project(joined, rounding, has_images=has_images)
    return summary


def summaries_agree(one: Summary, other: Summary) -> bool:
    """Return whether two summaries may be of the same values."""
    if one["hash"] != other["hash"] or len(one.get("projections", ())) != len(other.get("projections", ())):
        return False
    tolerance = max(one.get("tolerance", 0), other.get("tolerance", 0))
    pairs = zip(one.get("projections", ()), other.get("projections", ()), strict=True)
    return all(abs(first - second) <= tolerance for first, second in pairs)


def as_array(value: Any, max_elements: int) -> np.ndarray | None:
    """Return numbers as an array, thinned along each axis in turn until it is small enough, or else None."""
    if type(value).__module__.startswith("PIL.") and hasattr(value, "__array_interface__"):
        value = np.asarray(value)
    if isinstance(value, (int, float, np.number, np.bool_)):
        value = np.asarray(value)
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested or value.is_meta):
        return None
    if not isinstance(value, (torch.Tensor, np.ndarray)):
        return None
    for axis in range(value.ndim):
        if (stride := math.ceil(math.prod(value.shape) / max_elements)) > 1:
            value = value[(slice(None),) * axis + (slice(None, None, stride),)]
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
        value = value.numpy(force=True)
    if value.dtype.kind == "c":
        value = np.stack([value.real, value.imag])
    return np.asarray(value) if value.dtype.kind in "biuf" else None


def _leaves(value: object) -> list[object]:
    if isinstance(value, (torch.Tensor, np.ndarray, int, float, str)):
        return [value]
    if isinstance(value, list) and value and set(map(type, value)) <= {int, float}:  # such as a text's tokens
        return [np.asarray(value)]
    leaves = _nest.leaves(value)
    if len(leaves) == 1 and leaves[0] is value and hasattr(value, "to_dict"):  # such as a graph, or a table's row
        return _nest.leaves(value.to_dict())
    return leaves


def _as_text(leaf: object) -> str:
    """Return the text to hash: of a path only its last part, and of a folder nothing. The data may have moved."""
    if isinstance(leaf, bytes):
        return leaf.hex()
    if not isinstance(leaf, (str, PurePath)):
        return ""
    text = str(leaf)
    if len(text) > _MAX_PATH_LENGTH or "\n" in text:
        return text
    last_part = re.split(r"[/\\]", text)[-1]
    is_folder = (last_part != text or isinstance(leaf, PurePath)) and os.path.isdir(text)  # noqa: PTH112 (never raises)
    return "" if is_folder else last_part


def _project(values: np.ndarray, rounding: float, *, has_images: bool) -> tuple[list[float], float]:
    """Return the values' projections, and the tolerance for comparing them."""
    table = np.zeros((math.ceil(len(values) / _TABLE_WIDTH), _TABLE_WIDTH))
    flat = table.reshape(-1)[: len(values)]
    flat[:] = values
    if not np.isfinite(values).all():
        np.nan_to_num(flat, copy=False, nan=-math.pi, posinf=1e9, neginf=-1e9)
    if values.dtype != np.uint8:
        np.arcsinh(flat, out=flat)  # so that a column of large numbers does not drown the others
    # Each direction is the outer product of two short vectors, which is as good here and costs no memory.
    by_row = np.einsum("rc,dc->dr", table, _weights("columns", _TABLE_WIDTH))
    projections = (by_row * _weights("rows", len(table))).sum(axis=1)
    tolerance = _DECODING_TOLERANCE * float(flat.std()) * math.sqrt(len(flat)) if has_images else 0.0
    tolerance += rounding * math.sqrt(np.square(flat, out=flat).sum())
    count = min(_NUM_DIRECTIONS, max(len(values) // 4, 1))  # far fewer than the values, which then stay unknown
    return projections[:count].tolist(), float(f"{tolerance:.1g}")


@cache
def _weights(purpose: str, count: int) -> np.ndarray:
    """Return random weights, about 1 in size and never near 0, that are the same in every version of every library."""
    draws = np.frombuffer(hashlib.shake_128(purpose.encode()).digest(2 * _NUM_DIRECTIONS * count), "<i2") / 2**15
    return (draws + np.copysign(0.5, draws)).reshape(_NUM_DIRECTIONS, count)
