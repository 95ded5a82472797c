"""Finding near copies of images: saved anew, resized, mirrored, turned, made grey, or shot again in a burst.

Each image becomes a grey thumbnail. There are three tests, which run on the thumbnails as they are, and again with each
in its standard orientation:

- Most copies have the same edges, and agree in them far better than with the rest of the set.
- A small subject on a plain background has too few edges. Its copies must agree in every cell.
- A large set of look-alikes is a long burst if all show the same. If not, it is a scene, such as a fixed camera's, and
  two of its images are copies only if they share what sets them apart from the scene.

A small subject that moves between the shots of a burst is found by `subjects`, and so are the bursts of subjects that
all look the same. The frames of a longer motion are no copies: see `frame_sequences`.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from treadle._vision import neighbours
from treadle._vision.bands import resized
from treadle._vision.neighbours import NearCopies, Pair
from treadle._vision.subjects import (
    SUBJECT,
    burst_pairs,
    look_alike_burst_pairs,
    may_be_copies,
    possible_burst_sets,
    subject_of,
)

_SIDE = 16
APPEARANCE = np.dtype([("thumbnail", "u1", (_SIDE, _SIDE)), ("tint", "i1", 2), ("subject", SUBJECT)])
"""How an image looks: its brightness, how much redder and bluer than that it is on average, and its small subject."""

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The weights by which JPEG, Pillow and OpenCV make an image grey."""
_FAINT_EDGE = 0.15
"""An edge of this strength, in standard deviations of the thumbnail, counts half."""
_EDGE_LEVELS = 3
_BURST_DISTANCE = 0.2
"""The largest cosine distance between two shots of a burst, or between look-alikes."""
_COPY_DISTANCE = 0.03
"""The largest cosine distance between an image and its mirrored, turned or re-encoded copy."""
_PLAIN_DISTANCE = 0.05
"""The same for thumbnails of a small subject, which a slight motion changes more."""
_NOISE = 3
"""The grey levels by which noise and compression may change a cell of a blurred thumbnail."""
_RESAMPLING_ERROR = 0.022
"""The share of a subject's contrast by which resizing may change such a cell."""
_MOTION_ERROR = 0.8
"""A fit by gradients is only roughly a motion. It may leave this much in a cell, for each grey level it explains."""
_MIN_STEADY_SHARE = 0.8
_MAX_NOVELTY_IN_BURST = 1.5
"""That share of a long burst's shots stays within this novelty. See `_against_median`."""
_MIN_TINT = 4
_ORIENTATION_MARGIN = 300
"""About ten times what re-encoding changes in the score of an orientation."""
_PAIRS_AT_ONCE = 4096


def appearance_of(image: np.ndarray) -> np.ndarray:
    """Return the `APPEARANCE` of a uint8 image of shape (height, width, bands)."""
    coarse = resized(np.ascontiguousarray(image[..., :4]), (2 * _SIDE, 2 * _SIDE))
    small = coarse.astype(np.float32)
    brightness = small @ _LUMA if small.shape[2] == 3 else small.mean(2)
    tint = small.mean((0, 1))[[0, -1]] - brightness.mean()
    return np.array((_halved(brightness).round(), tint.round().clip(-127, 127), subject_of(image, coarse)), APPEARANCE)


def near_copy_images(appearances: Sequence[np.ndarray] | np.ndarray) -> NearCopies:
    """Find the near copies among images of which no two are equal."""
    appearances = np.asarray(appearances, APPEARANCE)
    thumbnails = appearances["thumbnail"].astype(np.float32)
    as_they_are = _compare(thumbnails, _BURST_DISTANCE)
    pairs = set(as_they_are.pairs)

    oriented, sources = _in_standard_orientation(thumbnails)
    for rows in _compare(oriented, _COPY_DISTANCE).pairs:
        (one, ones_turn), (other, others_turn) = sorted(sources[row] for row in rows)
        if one != other and ones_turn != others_turn:  # those that lie the same way have been compared
            pairs.add((one, other))
    subjects = appearances["subject"]
    pairs = {*_of_one_subject(sorted(pairs), subjects), *burst_pairs(subjects)}
    near = NearCopies(_of_one_colour(sorted(pairs), appearances["tint"]), as_they_are.look_alikes)
    near = _with_fine_pairs(near, look_alike_burst_pairs(subjects, thumbnails), len(appearances))
    return near._replace(possible_bursts=possible_burst_sets(subjects, thumbnails), scenes=as_they_are.scenes)


def agreement(ones: np.ndarray, others: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return the cosines of pairs of appearances, without what is usual `among` a set: about 0 for unrelated images."""
    usual = neighbours.median_row(_edges(among["thumbnail"])) if len(among) >= 12 else 0
    first, second = (_edges(appearances["thumbnail"]) - usual for appearances in (ones, others))
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(1) / np.maximum(lengths, 1e-6)


def _compare(thumbnails: np.ndarray, max_distance: float) -> NearCopies:
    """Run the three tests on thumbnails in one orientation."""
    edges = _edges(thumbnails)
    edge_offsets = neighbours.offsets_from_usual(edges)
    detail = neighbours.detail_of(edge_offsets)
    pairs = neighbours.mutual_neighbours(edge_offsets, max_distance * detail)
    pairs += _plain_copies(thumbnails, is_plain=detail < 0.5)

    clusters = neighbours.large_clusters(edges, _BURST_DISTANCE)
    scenes = _find_scenes(thumbnails, clusters)
    pairs = [pair for pair in pairs if _share_peculiarities(*map(scenes.peculiarities.get, pair))]
    for first, *others in scenes.bursts:
        pairs += [(first, other) for other in others]
    return NearCopies(pairs, scenes.look_alikes, scenes=[members.tolist() for members in clusters])


class _Scenes(NamedTuple):
    bursts: list[list[int]]
    look_alikes: list[list[int]]
    peculiarities: dict[int, np.ndarray]
    """For each image of a scene, what sets it apart from the scene."""


def _find_scenes(thumbnails: np.ndarray, clusters: Sequence[np.ndarray]) -> _Scenes:
    """Sort the large sets of similar images into long bursts and scenes."""
    max_burst_length = neighbours.MAX_BURST_SHARE * len(thumbnails)

    def is_burst(indices: np.ndarray) -> bool:
        if len(indices) > max_burst_length:
            return False
        novelties = _against_median(thumbnails[indices])[1]
        return bool(np.median(novelties) <= 1 and np.mean(novelties <= _MAX_NOVELTY_IN_BURST) >= _MIN_STEADY_SHARE)

    scenes = _Scenes([], [], {})
    for members in clusters:
        if is_burst(members):
            scenes.bursts.append(members.tolist())
            continue
        residuals, novelties = _against_median(thumbnails[members])
        is_bare = novelties <= 1  # it shows nothing but the scene
        scenes.peculiarities.update(zip(members[~is_bare].tolist(), residuals[~is_bare], strict=True))
        # A few bare images are copies of the one that the median happens to be like. Of many, nothing can be told.
        has_many_bare = is_bare.sum() > neighbours.LONGEST_SHORT_BURST
        if has_many_bare:
            residuals[is_bare] = 0
            scenes.peculiarities.update(zip(members[is_bare].tolist(), residuals[is_bare], strict=True))
        if has_many_bare or len(members) <= max_burst_length:
            scenes.look_alikes.append(members.tolist())
        for rows in neighbours.large_clusters(residuals, _PLAIN_DISTANCE):  # of one subject within the scene
            if is_burst(members[rows]):
                scenes.bursts.append(members[rows].tolist())
    return scenes


def _edges(thumbnails: np.ndarray) -> np.ndarray:
    """Return the edges between 8 x 8 cells, as small whole numbers that exposure and contrast do not change."""
    cells = _halved(thumbnails.astype(np.float32))
    edges = np.hstack([np.diff(cells, axis=axis).reshape(len(cells), -1) for axis in (1, 2)])
    faint = np.maximum(_FAINT_EDGE * cells.std((1, 2)), 1)[:, None]
    return (edges / (np.abs(edges) + faint) * (_EDGE_LEVELS + 0.49)).round()


def _halved(planes: np.ndarray) -> np.ndarray:
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def _blurred(planes: np.ndarray) -> np.ndarray:
    """Blur enough that a small motion changes each cell in proportion to its gradient."""
    return gaussian_filter(planes, (0, 0.8, 0.8), mode="nearest")


def _plain_copies(thumbnails: np.ndarray, is_plain: np.ndarray) -> list[Pair]:
    """Return the pairs of plain images that agree in every cell, but for a slight motion or blur."""
    offsets = neighbours.offsets_from_usual(thumbnails.reshape(len(thumbnails), -1))
    candidates = neighbours.mutual_neighbours(offsets, _PLAIN_DISTANCE * is_plain)
    pairs: list[Pair] = []
    for start in range(0, len(candidates), _PAIRS_AT_ONCE):
        ones, others = np.transpose(candidates[start : start + _PAIRS_AT_ONCE])
        first = _blurred(thumbnails[ones])
        second = _blurred(thumbnails[others])
        both = first + second
        motion_and_blur = [*np.gradient(both, axis=(1, 2)), _blurred(both) - both]
        basis = np.stack(motion_and_blur, axis=-1).reshape(len(ones), _SIDE**2, -1)
        differences = (first - second).reshape(len(ones), -1, 1)
        residuals = differences - basis @ (np.linalg.pinv(basis) @ differences)
        contrasts = np.minimum(np.ptp(offsets[ones], axis=1), np.ptp(offsets[others], axis=1))
        is_copy = np.abs(residuals).max((1, 2)) <= np.maximum(_NOISE / 2, _RESAMPLING_ERROR * contrasts)
        pairs += zip(ones[is_copy].tolist(), others[is_copy].tolist(), strict=True)
    return pairs


def _against_median(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Explain each thumbnail as the median one, in other light and a little moved or turned.

    Returns:
        What that leaves unexplained, as one row for each; and each one's novelty: the largest such value, over
        what noise and the fit's own error account for.
    """
    smooth = _blurred(thumbnails)
    median = neighbours.median_row(smooth)
    down, right = np.gradient(median)
    y, x = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j]
    lighting = [np.ones_like(median), median]
    motion = [down, right, x * down - y * right, x * right + y * down, *np.gradient(down), np.gradient(right, axis=1)]
    basis = np.linalg.qr(np.reshape(lighting + motion, (-1, _SIDE**2)).T)[0].astype(np.float32)

    smooth = smooth.reshape(len(smooth), -1)
    weights = smooth @ basis
    residuals = smooth - weights @ basis.T
    moved_by = np.linalg.norm(weights[:, len(lighting) :], axis=1) / _SIDE
    inner = residuals.reshape(-1, _SIDE, _SIDE)[:, 1:-1, 1:-1]  # at the border, new things move in
    return residuals, np.abs(inner).max((1, 2)) / (_NOISE + _MOTION_ERROR * moved_by)


def _share_peculiarities(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    """Return whether two images differ from their scene in the same way. `None` is an image that is in no scene."""
    if one is None or other is None:
        return True
    return bool(np.abs(one - other).max() < 0.4 * min(np.abs(one).max(), np.abs(other).max()))


def _in_standard_orientation(thumbnails: np.ndarray) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Mirror and turn each so that its light lies towards the bottom right, and more to the right than down.

    Returns:
        The thumbnails, with a second one where another orientation comes close; and for each its former index and
        the number of its orientation.
    """
    views = [np.rot90(side, turns, (1, 2)) for side in (thumbnails, thumbnails[:, ::-1]) for turns in range(4)]
    ramp = np.arange(_SIDE) - (_SIDE - 1) / 2
    scores = np.stack([view.sum(1) @ ramp * 2 + view.sum(2) @ ramp for view in views])
    second, best = np.argsort(scores, axis=0, kind="stable")[-2:]
    indices = np.arange(len(thumbnails))
    margins = scores[best, indices] - scores[second, indices]
    oriented = []
    sources = []
    for number, view in enumerate(views):
        is_chosen = (best == number) | ((second == number) & (margins < _ORIENTATION_MARGIN))
        oriented.append(view[is_chosen])
        sources += [(index, number) for index in indices[is_chosen].tolist()]
    return np.concatenate(oriented), sources


def _of_one_subject(pairs: list[Pair], subjects: np.ndarray) -> list[Pair]:
    """Drop the pairs whose thumbnails agree, but whose small subjects differ when seen from close up."""
    ones, others = np.array(pairs, np.int64).reshape(-1, 2).T
    return list(compress(pairs, may_be_copies(subjects[ones], subjects[others])))


def _with_fine_pairs(near: NearCopies, fine_pairs: list[Pair], count: int) -> NearCopies:
    """Add the pairs. Where coarser ones join their bursts into a chain, which a split would part, only they stay."""
    if not fine_pairs:
        return near
    sets = neighbours.components(count, np.transpose([*near.pairs, *fine_pairs]))
    sizes = np.bincount(sets)
    chains = {sets[one] for one, _ in fine_pairs if neighbours.is_chain(sizes[sets[one]], count)}
    pairs = {*fine_pairs, *(pair for pair in near.pairs if sets[pair[0]] not in chains)}
    look_alikes = [np.flatnonzero(sets == chain).tolist() for chain in sorted(chains)]
    return NearCopies(sorted(pairs), [*near.look_alikes, *look_alikes])


def _of_one_colour(pairs: list[Pair], tints: np.ndarray) -> list[Pair]:
    """Drop the pairs that show one shape in two colours. A grey image may be a copy of any."""
    ends = tints.astype(np.float32)[np.array(pairs, np.int64).reshape(-1, 2)]  # (pairs, 2 images, 2 values)
    strengths = np.linalg.norm(ends, axis=2)
    is_grey = strengths.min(1) < _MIN_TINT
    is_same_hue = (ends[:, 0] * ends[:, 1]).sum(1) > 0.5 * strengths.prod(1)
    return [pair for pair, is_kept in zip(pairs, is_grey | is_same_hue, strict=True) if is_kept]
