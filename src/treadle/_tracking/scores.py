"""The scores of tracks against the true ones: CLEAR's MOTA, IDF1 and HOTA, as TrackEval computes them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

_EPSILON = np.finfo(float).eps
_MIN_IOU = 0.5 - _EPSILON
_HOTA_MIN_IOUS = np.arange(0.05, 0.99, 0.05) - _EPSILON
_CONTINUITY_BONUS = 1000


class Subjects(NamedTuple):
    """The subjects in one frame, true or tracked."""

    ids: np.ndarray
    boxes: np.ndarray
    """Of shape (N, 4): left, top, right and bottom."""
    points: np.ndarray | None = None
    """Of shape (N, joints, 2). A joint that is not known is NaN."""

    def select(self, chosen: np.ndarray) -> "Subjects":
        return Subjects(self.ids[chosen], self.boxes[chosen], None if self.points is None else self.points[chosen])


NOBODY = Subjects(np.zeros(0, int), np.zeros((0, 4)))
_Frames = Sequence[tuple[Subjects, Subjects]]
"""The true and the tracked subjects of each frame."""
_Amount = TypeVar("_Amount", float, np.ndarray)


class TrueFrame(NamedTuple):
    """What a file of true tracks says of one frame."""

    subjects: Subjects
    unscored: np.ndarray = NOBODY.boxes
    """The boxes that need not be found."""
    is_distractor: np.ndarray = np.zeros(0, bool)
    """Which of those may be found without counting as a false detection."""


@dataclass
class Tally:
    """The sums from which the scores follow. Those of several videos add up."""

    num_true: int
    num_tracked: int
    num_matches: int
    num_switches: int
    num_id_matches: int
    hota_matches: np.ndarray
    """The number of matches at each of HOTA's thresholds."""
    hota_association: np.ndarray
    """The sum of those matches' association scores."""
    num_points: int
    point_error: float

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def scores(self) -> dict[str, float]:
        num_false = self.num_tracked - self.num_matches
        num_boxes = self.num_true + self.num_tracked
        detection = self.hota_matches / np.maximum(num_boxes - self.hota_matches, 1)
        association = self.hota_association / np.maximum(self.hota_matches, 1)
        scores = {
            "hota": float(np.sqrt(detection * association).mean()),
            "deta": float(detection.mean()),
            "assa": float(association.mean()),
            "mota": (self.num_matches - num_false - self.num_switches) / max(self.num_true, 1),
            "idf1": 2 * self.num_id_matches / max(num_boxes, 1),
            "false": num_false,
            "missed": self.num_true - self.num_matches,
            "switches": self.num_switches,
        }
        return scores | ({"error_px": self.point_error / self.num_points} if self.num_points else {})


def tally(truth: Mapping[int, TrueFrame], tracked: Mapping[int, Subjects]) -> Tally:
    """Compare one video's tracks with the true ones. Both are by frame, and a frame that one lacks is empty there."""
    frames = []
    for index in sorted(truth.keys() | tracked.keys()):
        true_frame = truth.get(index, TrueFrame(NOBODY))
        frames.append((true_frame.subjects, _without_distractors(tracked.get(index, NOBODY), true_frame)))
    num_true = sum(len(true.ids) for true, _ in frames)
    num_tracked = sum(len(found.ids) for _, found in frames)
    num_matches, num_switches, num_points, point_error = _clear(frames)
    num_id_matches = _count_id_matches(frames)
    return Tally(
        num_true, num_tracked, num_matches, num_switches, num_id_matches, *_hota(frames), num_points, point_error
    )


def ious_of(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(2)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return shared / np.maximum(first_areas[:, None] + second_areas - shared, _EPSILON)


def _match(ious: np.ndarray, bonus: np.ndarray | int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of the best pairs among those that overlap enough."""
    gains = np.where(ious >= _MIN_IOU, ious + bonus, 0)
    rows, columns = linear_sum_assignment(-gains)
    is_pair = gains[rows, columns] > 0
    return rows[is_pair], columns[is_pair]


def _id_pairs(true: Subjects, found: Subjects, rows: np.ndarray, columns: np.ndarray) -> list[tuple[int, int]]:
    return list(zip(true.ids[rows].tolist(), found.ids[columns].tolist(), strict=True))


def _without_distractors(found: Subjects, truth: TrueFrame) -> Subjects:
    if not truth.is_distractor.any():
        return found
    rows, columns = _match(ious_of(np.concatenate([truth.subjects.boxes, truth.unscored]), found.boxes))
    is_distractor = np.concatenate([np.zeros(len(truth.subjects.ids), bool), truth.is_distractor])
    return found.select(np.delete(np.arange(len(found.ids)), columns[is_distractor[rows]]))


def _clear(frames: _Frames) -> tuple[int, int, int, float]:
    """Return the numbers of matches and of switches, and the number and the summed error of the matches' joints."""
    num_matches = num_switches = num_points = 0
    point_error = 0.0
    latest: dict[int, int] = {}
    previous: dict[int, int] = {}
    for true, found in frames:
        if not (len(true.ids) and len(found.ids)):
            continue
        previous_ids = np.array([previous.get(true_id, np.nan) for true_id in true.ids.tolist()])
        rows, columns = _match(
            ious_of(true.boxes, found.boxes), _CONTINUITY_BONUS * (previous_ids[:, None] == found.ids)
        )
        previous = dict(_id_pairs(true, found, rows, columns))
        num_matches += len(rows)
        num_switches += sum(latest.get(true_id, found_id) != found_id for true_id, found_id in previous.items())
        latest |= previous
        if true.points is not None and found.points is not None:
            distances = np.linalg.norm(true.points[rows] - found.points[columns], axis=2)
            num_points += int(np.isfinite(distances).sum())
            point_error += float(np.nansum(distances))
    return num_matches, num_switches, num_points, point_error


def _count_id_matches(frames: _Frames) -> int:
    """Return the most boxes that can match if each true id is paired with one tracked id for the whole video."""
    counts: Counter[tuple[int, int]] = Counter()
    for true, found in frames:
        counts.update(_id_pairs(true, found, *np.nonzero(ious_of(true.boxes, found.boxes) >= _MIN_IOU)))
    if not counts:
        return 0
    rows, columns = (np.unique(ids, return_inverse=True)[1].astype(np.int32) for ids in zip(*counts, strict=True))
    # The solver pairs every row, and takes no weight of 0. So each row gets a spare column, and each weight 1 more.
    weights = sparse.csr_matrix((np.array(list(counts.values())) + 1.0, (rows, columns)))
    weights = sparse.hstack([weights, sparse.identity(weights.shape[0])], format="csr")
    return round(weights[min_weight_full_bipartite_matching(weights, maximize=True)].sum()) - weights.shape[0]


def _hota(frames: _Frames) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each threshold, the number of matches and the sum of their association scores."""
    true_lengths = Counter(true_id for true, _ in frames for true_id in true.ids.tolist())
    found_lengths = Counter(found_id for _, found in frames for found_id in found.ids.tolist())

    def jaccard(pair: tuple[int, int], shared: _Amount) -> _Amount:
        return shared / (true_lengths[pair[0]] + found_lengths[pair[1]] - shared)

    soft_matches: defaultdict[tuple[int, int], float] = defaultdict(float)
    for true, found in frames:
        ious = ious_of(true.boxes, found.boxes)
        rows, columns = np.nonzero(ious)
        shares = ious[rows, columns] / (ious.sum(1)[rows] + ious.sum(0)[columns] - ious[rows, columns])
        for pair, share in zip(_id_pairs(true, found, rows, columns), shares.tolist(), strict=True):
            soft_matches[pair] += share
    alignments = {pair: jaccard(pair, shared) for pair, shared in soft_matches.items()}

    zeros = np.zeros(len(_HOTA_MIN_IOUS))
    matches: dict[tuple[int, int], np.ndarray] = {}
    for true, found in frames:
        ious = ious_of(true.boxes, found.boxes)
        rows, columns = np.nonzero(ious)
        gains = ious.copy()
        gains[rows, columns] *= [alignments[pair] for pair in _id_pairs(true, found, rows, columns)]
        rows, columns = linear_sum_assignment(-gains)
        for pair, iou in zip(_id_pairs(true, found, rows, columns), ious[rows, columns], strict=True):
            matches[pair] = matches.get(pair, zeros) + (iou >= _HOTA_MIN_IOUS)
    association = sum((counts * jaccard(pair, counts) for pair, counts in matches.items()), zeros)
    return sum(matches.values(), zeros), association
