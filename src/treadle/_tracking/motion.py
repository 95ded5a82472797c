"""Where each subject will be in the next frame: Kalman filters for several kinds of motion, mixed as in an IMM filter.

A walking person moves a twentieth of their width in a frame, and a fish may dart further than its length. Each track
learns from its own boxes how likely each mode is, so there is no setting for speed or frame rate.

A box has four independent coordinates: its centre's x and y, and the logarithms of its width and height. Each has a
value and a velocity. The centre's noise is proportional to the box's size.
"""

from typing import NamedTuple

import numpy as np


class _Mode(NamedTuple):
    """A kind of motion. The first three are standard deviations for one frame, as shares of the box's size."""

    acceleration: float
    growth: float
    box_error: float
    persistence: float
    """The share of the velocity that is left after a frame."""


_MODES = (
    _Mode(acceleration=0.003, growth=0.03, box_error=0.05, persistence=1),  # steady
    _Mode(acceleration=0.003, growth=0.03, box_error=0.15, persistence=1),  # steady, but partly hidden
    _Mode(acceleration=0.06, growth=0.05, box_error=0.05, persistence=0.95),  # turning
    _Mode(acceleration=0.6, growth=0.15, box_error=0.05, persistence=0.85),  # darting
)
_SWITCHES = np.array(
    [
        [0.945, 0.05, 0.004, 0.001],
        [0.2, 0.795, 0.004, 0.001],
        [0.02, 0.01, 0.95, 0.02],
        [0.005, 0.005, 0.04, 0.95],
    ]
)
"""The chance that the row's mode is followed by the column's."""
_FIRST_WEIGHTS = np.array([0.5, 0.2, 0.2, 0.1])
_FIRST_SPEEDS = np.array([0.1, 0.1, 0.3, 1.5])
"""The standard deviation of a new subject's velocity in each mode."""
_MAX_SMOOTHING = 0.1
"""How far an edge may be moved, as a share of the box's size."""

MOTION = np.dtype(
    [
        ("weights", "f8", len(_MODES)),
        ("mean", "f8", (len(_MODES), 4, 2)),
        ("covariance", "f8", (len(_MODES), 4, 2, 2)),
        ("estimate", "f8", 4),
        ("scale", "f8", 4),
    ]
)
"""One track's filter. `estimate` has the coordinates when it last saw a box. `scale` has the units of their noise."""

_IS_CENTRE = np.array([1, 1, 0, 0])
_TRANSITIONS = np.array([[[[1, 1], [0, mode.persistence]]] for mode in _MODES])  # (modes, 1, 2, 2)
_PROCESS_NOISE = np.array(
    [[np.full((2, 2), mode.acceleration**2)] * 2 + [np.diag([mode.growth**2, 0])] * 2 for mode in _MODES]
)
# A size is the difference of two edges and a centre is their mean, so a size has twice the error.
_BOX_VARIANCES = np.outer([mode.box_error for mode in _MODES], [1, 1, 2, 2]) ** 2


def start(boxes: np.ndarray) -> np.ndarray:
    """Return a filter for each box. Boxes are rows of left, top, right and bottom."""
    coordinates = _coordinates(boxes)
    motion = np.zeros(len(boxes), MOTION)
    motion["weights"] = _FIRST_WEIGHTS
    motion["estimate"] = coordinates
    motion["scale"] = _scale(coordinates)
    motion["mean"][..., 0] = coordinates[:, None]
    motion["covariance"][..., 0, 0] = _box_variances(motion)
    motion["covariance"][..., 1, 1] = (np.outer(_FIRST_SPEEDS, _IS_CENTRE) * motion["scale"][:, None]) ** 2
    return motion


def advance(motion: np.ndarray) -> None:
    """Move the filters on by one frame, in place."""
    noise = _PROCESS_NOISE * motion["scale"][:, None, :, None, None] ** 2
    motion["mean"] = (_TRANSITIONS @ motion["mean"][..., None])[..., 0]
    motion["covariance"] = _TRANSITIONS @ motion["covariance"] @ _TRANSITIONS.swapaxes(-1, -2) + noise


def log_likelihoods(motion: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the log density of each box under each filter, of shape (filters, boxes)."""
    errors = _coordinates(boxes)[:, None, None] - motion["mean"][..., 0]
    return np.logaddexp.reduce(_log_likelihoods_by_mode(motion, errors), axis=-1).T


def corrected(motion: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the filters after each has seen its box."""
    errors = _coordinates(boxes)[:, None] - motion["mean"][..., 0]
    by_mode = _log_likelihoods_by_mode(motion, errors)
    weights = np.exp(by_mode - np.logaddexp.reduce(by_mode, axis=-1, keepdims=True))
    with_value = motion["covariance"][..., 0]
    gain = with_value / _error_variances(motion)[..., None]
    mean = motion["mean"] + gain * errors[..., None]
    covariance = motion["covariance"] - gain[..., :, None] * with_value[..., None, :]

    # Modes are mixed only here. Mixed in each frame, the darting one would blur the others while a subject is hidden.
    result = np.zeros(len(motion), MOTION)
    switches = weights[:, :, None] * _SWITCHES  # (filters, from, to)
    result["weights"] = switches.sum(1)
    shares = switches / result["weights"][:, None]
    result["mean"] = np.einsum("nij,nica->njca", shares, mean)
    offsets = mean[:, :, None] - result["mean"][:, None]
    spread = covariance[:, :, None] + offsets[..., :, None] * offsets[..., None, :]
    result["covariance"] = np.einsum("nij,nijcab->njcab", shares, spread)
    result["estimate"] = np.einsum("ni,nic->nc", weights, mean[..., 0])
    result["scale"] = _scale(result["estimate"])
    return result


def smoothed(motion: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the boxes that the filters have just seen, which jitter, moved halfway to the estimates, which lag."""
    centres = motion["estimate"][:, :2]
    half_sizes = motion["scale"][:, :2] / 2
    shifts = (np.concatenate([centres - half_sizes, centres + half_sizes], 1) - boxes) / 2
    limits = _MAX_SMOOTHING * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    return boxes + shifts.clip(-limits, limits)


def _coordinates(boxes: np.ndarray) -> np.ndarray:
    sizes = np.maximum(boxes[:, 2:] - boxes[:, :2], 1e-3)
    return np.concatenate([(boxes[:, :2] + boxes[:, 2:]) / 2, np.log(sizes)], 1)


def _scale(coordinates: np.ndarray) -> np.ndarray:
    return np.exp(coordinates[:, [2, 3, 2, 3]] * _IS_CENTRE)


def _box_variances(motion: np.ndarray) -> np.ndarray:
    return _BOX_VARIANCES * motion["scale"][:, None] ** 2


def _error_variances(motion: np.ndarray) -> np.ndarray:
    return motion["covariance"][..., 0, 0] + _box_variances(motion)


def _log_likelihoods_by_mode(motion: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return log(weight * density) for errors of shape (..., filters, modes, 4)."""
    variances = _error_variances(motion)
    normalisers = np.log(2 * np.pi * variances).sum(-1)
    return np.log(motion["weights"]) - ((errors**2 / variances).sum(-1) + normalisers) / 2
