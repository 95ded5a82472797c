"""Finding bursts of a small subject on a plain background, such as a bird in the sky or a cell on a slide.

In a thumbnail such a subject covers a few cells. A slight motion changes those as much as another subject would. So the
subject is cut out around its centre, and this close-up is compared apart from its position.

Two images whose close-ups differ are no copies. Two shots are of one burst if their close-ups agree, and the subject
has hardly moved. Where many subjects look alike, as balls do, the shots must also have consecutive names or nearly the
same place, and such matches must be several times as common as chance explains. Where even that matches any two,
`fine_bursts` takes over. Shots whose match may be chance are no copies, but are returned as possible bursts.
"""

import cv2
import numpy as np
from scipy.spatial import KDTree

from treadle._vision import neighbours
from treadle._vision.bands import resized
from treadle._vision.fine_bursts import fine_burst_pairs, possible_bursts
from treadle._vision.neighbours import Pair

_SIDE = 12
SUBJECT = np.dtype([("close_up", "u1", (_SIDE, _SIDE)), ("centre", "<f2", 2), ("radius", "<f2"), ("colour", "<f2", 3)])
"""The centre and the radius are shares of the image's sides. The close-up and the colour are offsets from the
background. An image that has no small subject on a plain background has all zeros."""

_COARSE_SIDE = 32
_BACKGROUND_WINDOW = 27
_MAX_SIDE = 192
_PLAIN_SHARE = 0.7
_PLAIN_STEP = 4
"""In that share of a plain image, neighbouring coarse cells differ by at most so many grey levels."""
_MIN_CONTRAST = 10
_MIN_CONTRAST_TO_NOISE = 8
_CROP_IN_RADII = 3.6
_OVERSAMPLING = 4

_MAX_MOTION = 0.035
"""The share of the image by which a subject may move between two shots. A longer way is joined step by step."""
_MAX_SIZE_CHANGE = 0.04
_MAX_COLOUR_CHANGE = 0.07
_MAX_DISTANCE = 0.01
"""The largest cosine distance between the close-ups of two shots."""
_MAX_CELL_CHANGE = 0.12
"""The share of the subject's contrast by which any cell of the close-up may change."""
_MAX_MOTION_BY_PLACE = 0.015
_NEAREST = 6
_MANY_NEAREST = 16
_MIN_TIMES_CHANCE = 3
_MAX_COPY_DISTANCE = 0.03
_MAX_COPY_SHIFT = 0.02
_MAX_TURNED_COPY_SHIFT = 0.005
"""A turned copy is in just the same place. With more, round parts all over a belt would be each other's copies."""
_PLACE_PRECISION = 0.0004
_SIZE_PRECISION = 0.001
_LEVEL_PRECISION = 0.15
_PAIRS_AT_ONCE = 16384


def subject_of(image: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """Return the `SUBJECT` of a uint8 image of shape (height, width, bands). `coarse` is that image at 32 x 32."""
    no_subject = np.zeros((), SUBJECT)
    steps = np.abs(np.diff(coarse[..., 0].astype(np.int16)))
    if np.mean(steps <= _PLAIN_STEP) < _PLAIN_SHARE or min(image.shape[:2]) < _COARSE_SIDE:
        return no_subject
    side = min(max(image.shape[:2]), _MAX_SIDE)
    background = cv2.medianBlur(_three_bands(coarse), _BACKGROUND_WINDOW).astype(np.float32)
    offsets = resized(_three_bands(image), (side, side)) - cv2.resize(background, (side, side))
    strengths = _lengths(cv2.GaussianBlur(offsets, (0, 0), 1))
    contrast = strengths.max()
    noise = np.quantile(strengths[::3, ::3], _PLAIN_SHARE)
    if contrast < max(_MIN_CONTRAST, _MIN_CONTRAST_TO_NOISE * noise):
        return no_subject

    weights = np.maximum(strengths - max(0.15 * contrast, 3 * noise), 0)
    moments = cv2.moments(weights)
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    radius = max(np.sqrt((moments["mu20"] + moments["mu02"]) / moments["m00"]), 1)
    colour = weights.ravel() @ offsets.reshape(-1, 3) / moments["m00"]
    close_up = _lengths(_crop(offsets, centre, _CROP_IN_RADII * radius))
    return np.array((close_up.round().clip(0, 255), (centre + 0.5) / side, radius / side, colour), SUBJECT)


def burst_pairs(subjects: np.ndarray) -> list[Pair]:
    """Return the pairs of images that show one subject in nearly the same place."""
    indices = np.flatnonzero(subjects["radius"])
    if len(indices) < 2:
        return []
    subjects = subjects[indices]
    pairs = np.concatenate([_pairs_by_look(subjects), _pairs_by_order(subjects)])
    pairs = np.concatenate([pairs, _pairs_by_place(subjects, pairs)])
    return [(one, other) for one, other in indices[pairs].tolist()]


def look_alike_burst_pairs(subjects: np.ndarray, thumbnails: np.ndarray) -> list[Pair]:
    """Return the pairs of shots that finer measures tell, where so many subjects look alike that any two may match."""
    indices = np.flatnonzero(subjects["radius"])
    pairs: list[Pair] = []
    for rows in neighbours.large_clusters(_patterns(subjects[indices]), _MAX_DISTANCE):
        members = indices[rows]
        candidates = members[fine_burst_pairs(_fine_measures(subjects[members], thumbnails[members]))]
        pairs += [(one, other) for one, other in _matching(subjects, candidates).tolist()]
    return pairs


def possible_burst_sets(subjects: np.ndarray, thumbnails: np.ndarray) -> list[list[int]]:
    """Return the sets of shots that match, whether or not chance explains it. Each may hide bursts."""
    indices = np.flatnonzero(subjects["radius"])
    if len(indices) < 2:
        return []
    subjects = subjects[indices]
    sets = neighbours.components(len(indices), _matching_nearest(subjects).T)
    for crowded in np.flatnonzero(np.bincount(sets) > neighbours.LONGEST_SHORT_BURST):
        rows = np.flatnonzero(sets == crowded)
        sets[rows] = sets.max() + 1 + possible_bursts(_fine_measures(subjects[rows], thumbnails[indices[rows]]))
    order = np.argsort(sets, kind="stable")
    members = np.split(indices[order], np.flatnonzero(np.diff(sets[order])) + 1)
    return [shots.tolist() for shots in members if len(shots) > 1]


def may_be_copies(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return for pairs of subjects whether one may be the other, mirrored or turned. Thumbnails cannot tell that.

    An image without a subject may be a copy of any. So may a grey one of a coloured one, whose close-up is another.
    """
    is_possible = (ones["radius"] == 0) | (others["radius"] == 0) | (_is_grey(ones) != _is_grey(others))
    patterns = _patterns(ones)
    views = others.copy()
    for step in range(8):  # mirroring and transposing in turn give all eight orientations
        if step % 2:
            views["close_up"] = views["close_up"].transpose(0, 2, 1).copy()
            views["centre"] = views["centre"][:, ::-1].copy()
        else:
            views["close_up"] = views["close_up"][:, :, ::-1].copy()
            views["centre"][:, 0] = 1 - views["centre"][:, 0]
        motions = np.linalg.norm(ones["centre"].astype(np.float32) - views["centre"], axis=1)
        max_shift = _MAX_COPY_SHIFT if step == 7 else _MAX_TURNED_COPY_SHIFT  # the last view is the image as it is
        is_possible |= (motions <= max_shift) & ((patterns * _patterns(views)).sum(1) >= 1 - _MAX_COPY_DISTANCE)
    return is_possible


def _is_grey(subjects: np.ndarray) -> np.ndarray:
    return np.ptp(subjects["colour"], axis=1) < 1


def _pairs_by_look(subjects: np.ndarray) -> np.ndarray:
    """Return the shots of subjects that look far more like each other than like the rest."""
    limits = np.full(len(subjects), _MAX_DISTANCE)
    candidates = neighbours.mutual_neighbours(_patterns(subjects), limits)
    return _matching(subjects, np.array(candidates, np.int64).reshape(-1, 2))


def _pairs_by_order(subjects: np.ndarray) -> np.ndarray:
    """Return the shots that follow each other in the listing. That tells where many subjects look alike, as balls do.

    Distinct subjects also match by chance. How often is seen among those that are further apart than a burst is long.
    """
    rows = np.arange(len(subjects))
    pairs = _matching(subjects, np.column_stack([rows[:-1], rows[1:]]))
    lag = min(neighbours.LONGEST_SHORT_BURST + 1, len(subjects) // 2)
    by_chance = _matching(subjects, np.column_stack([rows, np.roll(rows, lag)]))
    return pairs if len(pairs) > _MIN_TIMES_CHANCE * len(by_chance) else pairs[:0]


def _pairs_by_place(subjects: np.ndarray, known_pairs: np.ndarray) -> np.ndarray:
    """Return the shots of which neither the looks nor the order tell, but only that they are in one place.

    Distinct subjects also meet in one place by chance. How often is seen by giving each the height of another.
    """
    bursts = neighbours.components(len(subjects), known_pairs.T)
    pairs = _nearby_pairs(subjects, bursts)
    shuffled = subjects.copy()
    shuffled["centre"][:, 1] = np.random.default_rng(0).permutation(subjects["centre"][:, 1])
    return pairs if len(pairs) > _MIN_TIMES_CHANCE * len(_nearby_pairs(shuffled, bursts)) else pairs[:0]


def _fine_measures(subjects: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Return each shot's place, size, contrast, hue and light, in units of the precision to which they are stored."""
    colours = subjects["colour"].astype(np.float32)
    borders = np.hstack([thumbnails[:, 0], thumbnails[:, -1], thumbnails[:, :, 0], thumbnails[:, :, -1]])
    levels = np.column_stack([colours.mean(1), np.diff(colours), borders.mean(1)])
    places = subjects["centre"].astype(np.float32)
    sizes = np.log(subjects["radius"].astype(np.float32))
    return np.column_stack([places / _PLACE_PRECISION, sizes / _SIZE_PRECISION, levels / _LEVEL_PRECISION])


def _nearby_pairs(subjects: np.ndarray, bursts: np.ndarray) -> np.ndarray:
    """Return the matching pairs among each subject's nearest in place and size, unless they are in one burst."""
    candidates = _close_pairs(_places_and_sizes(subjects), _NEAREST)
    return _matching(subjects, candidates[bursts[candidates[:, 0]] != bursts[candidates[:, 1]]])


def _matching_nearest(subjects: np.ndarray) -> np.ndarray:
    """Return the matching pairs among each subject's nearest in place, size and colour."""
    colours = subjects["colour"] / (_MAX_COLOUR_CHANGE * np.maximum(subjects["close_up"].max((1, 2)), 1))[:, None]
    return _matching(subjects, _close_pairs(np.column_stack([_places_and_sizes(subjects), colours / 2]), _MANY_NEAREST))


def _places_and_sizes(subjects: np.ndarray) -> np.ndarray:
    """Return them in units of what they may change between two shots."""
    sizes = np.log(subjects["radius"].astype(np.float64))
    return np.column_stack([subjects["centre"] / _MAX_MOTION_BY_PLACE, sizes / _MAX_SIZE_CHANGE])


def _close_pairs(points: np.ndarray, num_nearest: int) -> np.ndarray:
    distances, nearest = KDTree(points).query(points, num_nearest + 1, p=np.inf, distance_upper_bound=1)
    rows, ranks = np.nonzero(np.isfinite(distances))
    return np.unique(np.sort(np.column_stack([rows, nearest[rows, ranks]])), axis=0)


def _matching(subjects: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return those of the pairs, of shape (pairs, 2), that agree in place, size, colour and close-up."""
    chunks = np.array_split(pairs, len(pairs) // _PAIRS_AT_ONCE + 1)
    return np.concatenate([chunk[_agree(subjects[chunk[:, 0]], subjects[chunk[:, 1]])] for chunk in chunks])


def _agree(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    def change_in(field: str) -> np.ndarray:
        return ones[field].astype(np.float32) - others[field]

    contrasts = np.maximum(ones["close_up"].max((1, 2)), 1)
    cosines = (_patterns(ones) * _patterns(others)).sum(1)
    return (
        (np.linalg.norm(change_in("centre"), axis=1) <= _MAX_MOTION)
        & (np.abs(change_in("radius")) <= _MAX_SIZE_CHANGE * ones["radius"])
        & (_lengths(change_in("colour")) <= _MAX_COLOUR_CHANGE * contrasts)
        & (np.abs(change_in("close_up")).max((1, 2)) <= _MAX_CELL_CHANGE * contrasts)
        & (cosines >= 1 - _MAX_DISTANCE)
    )


def _patterns(subjects: np.ndarray) -> np.ndarray:
    """Return the close-ups as rows with a mean of 0 and a length of 1."""
    rows = subjects["close_up"].reshape(-1, _SIDE**2).astype(np.float32)
    return neighbours.normalised(rows - rows.mean(1, keepdims=True))


def _crop(image: np.ndarray, centre: np.ndarray, side: float) -> np.ndarray:
    """Return the square around a point, at the size of a close-up. It is blurred, since a motion resamples it."""
    fine_side = _SIDE * _OVERSAMPLING
    scale = side / fine_side
    left, top = centre - scale * (fine_side - 1) / 2
    matrix = np.array([[scale, 0, left], [0, scale, top]])
    smooth = cv2.GaussianBlur(image, (0, 0), max(0.7, scale))
    fine = cv2.warpAffine(smooth, matrix, (fine_side, fine_side), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return cv2.resize(fine, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)


def _three_bands(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, -1]])


def _lengths(colours: np.ndarray) -> np.ndarray:
    """Return the root mean square over the last axis, which is in grey levels."""
    return np.sqrt(np.einsum("...i,...i", colours, colours) / 3)
