"""`Tracker`, which gives each frame's detections the ids of the subjects that they show."""

import io
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from treadle._tracking import appearance, motion
from treadle._tracking.scores import ious_of

# A detection goes to a track only if that explains it better than chance does. By chance, a frame has this many
# confident detections that are new or false, and at least this many weak ones, anywhere in the scene.
_LOG_NUM_NEW = np.log(0.2)
_MIN_NUM_WEAK = 3
_MIN_BOXES_IN_SCENE = 25
_FRAMES_MISSED_IN_VIEW = 0.1
"""The odds that a subject is detected are 1 over the frames for which it was missed: most gaps are short."""

_WEAK_SHARE_OF_THRESHOLD = 0.25
_PATIENCE_FACTOR_WITH_APPEARANCE = 10
_DETECTIONS_TO_FIX_CLASS = 5
_MIN_IOU_OF_ONE_SUBJECT = 0.8
_OUTRANKING_MARGIN = 0.5
"""A share of the outranked detection's confidence, since detectors differ in their scale."""
_MAX_FRAMES_OUTRANKED = 5

_TRACK = np.dtype(
    [
        ("id", "i8"),  # `_NO_ID` until a second detection confirms it
        ("label", "i8"),
        ("num_detections", "i8"),
        ("frames_missed", "i8"),
        ("frames_outranked", "i8"),
        ("motion", motion.MOTION),
    ]
)
_UNMATCHED = -1
_NO_ID = 0


class Detections(NamedTuple):
    """The detections in one frame."""

    boxes: np.ndarray
    """Of shape (N, 4): left, top, right and bottom."""
    labels: np.ndarray
    """Each one's class, as an index."""
    confidences: np.ndarray
    embeddings: np.ndarray | None = None
    """Of shape (N, D). Only those of the confident detections are read, so a frame without any needs none."""

    def select(self, chosen: np.ndarray) -> "Detections":
        embeddings = None if self.embeddings is None else self.embeddings[chosen]
        return Detections(self.boxes[chosen], self.labels[chosen], self.confidences[chosen], embeddings)


class Tracked(NamedTuple):
    """The subjects that were found in one frame, in the order of their ids."""

    ids: np.ndarray
    """They count from 1."""
    boxes: np.ndarray
    """The detected boxes, lightly smoothed."""
    detections: Detections


@dataclass(frozen=True)
class TrackerSettings:
    threshold: float = 0.5
    """A detection of this confidence may start a track. A weaker one can only continue one."""
    subjects: int | None = None
    """The number of subjects, if it is known. Then there are no more ids than that, and no track ever ends."""
    patience: int = 30
    """Otherwise a track ends after this many frames without a detection, or ten times as many with embeddings."""

    @property
    def min_confidence(self) -> float:
        """Detections below this are ignored."""
        return min(self.threshold, self.threshold * _WEAK_SHARE_OF_THRESHOLD)


class Tracker:
    """Follows the subjects of one video. `update` must see every frame, also those without detections."""

    def __init__(self, settings: TrackerSettings) -> None:
        self.settings = settings
        self.num_ids = 0
        self._num_frames = 0
        self._tracks = np.zeros(0, _TRACK)
        self._embeddings = np.zeros((0, 0))
        self._similarity_moments = np.zeros((2, 3))
        self._scene = np.array([[np.inf, np.inf], [-np.inf, -np.inf]])
        """The corners of the area in which anything has been detected."""

    def update(self, detections: Detections) -> Tracked:
        """Take the next frame's detections, and return those that belong to a track."""
        detections = detections.select(detections.confidences >= self.settings.min_confidence)
        is_confident = detections.confidences >= self.settings.threshold
        if detections.embeddings is not None:
            self._embeddings = self._embeddings.reshape(len(self._tracks), detections.embeddings.shape[1])
            detections = detections._replace(embeddings=appearance.unit_length(detections.embeddings))

        self._scene[0] = np.vstack([self._scene[0], detections.boxes[:, :2]]).min(0)
        self._scene[1] = np.vstack([self._scene[1], detections.boxes[:, 2:]]).max(0)
        motion.advance(self._tracks["motion"])
        matches = self._associate(detections, is_confident)
        self._continue_tracks(detections, is_confident, matches)
        newcomers = self._newcomers(detections, _unclaimed(detections, is_confident, matches))
        self._start_tracks(detections.select(newcomers))
        matches = np.concatenate([matches, newcomers])
        self._give_ids()

        is_shown = (matches != _UNMATCHED) & (self._tracks["id"] != _NO_ID)
        shown = self._tracks[is_shown]
        self._end_tracks()
        self._num_frames += 1
        found = detections.select(matches[is_shown])
        return Tracked(shown["id"], motion.smoothed(shown["motion"], found.boxes), found)

    def state(self) -> bytes:
        """Return all that `load_state` needs to go on to the same ids. It does not grow with the video."""
        buffer = io.BytesIO()
        counts = [self.num_ids, self._num_frames]
        for array in (counts, self._tracks, self._embeddings, self._similarity_moments, self._scene):
            np.save(buffer, array)
        return buffer.getvalue()

    def load_state(self, state: bytes) -> None:
        buffer = io.BytesIO(state)
        counts, self._tracks, self._embeddings, self._similarity_moments, self._scene = map(np.load, [buffer] * 5)
        self.num_ids, self._num_frames = counts.tolist()

    def _associate(self, detections: Detections, is_confident: np.ndarray) -> np.ndarray:
        """Return the index of each track's detection, or `_UNMATCHED`."""
        tracks = self._tracks
        evidence = motion.log_likelihoods(tracks["motion"], detections.boxes) + self._log_scene_areas(detections.boxes)
        evidence -= np.log(np.maximum(tracks["frames_missed"], _FRAMES_MISSED_IN_VIEW))[:, None]
        if detections.embeddings is not None:
            similarities = self._embeddings @ detections.embeddings[is_confident].T
            evidence[:, is_confident] += appearance.log_odds(similarities, self._similarity_moments)
        # Under a low threshold there are hundreds of weak detections, and the weakest are the likeliest to be false.
        shares = detections.confidences[~is_confident] / self.settings.threshold
        evidence[:, is_confident] -= _LOG_NUM_NEW
        evidence[:, ~is_confident] -= np.log(max(len(shares), _MIN_NUM_WEAK) / shares**2)
        is_same_class = tracks["label"][:, None] == detections.labels
        has_id = tracks["id"][:, None] != _NO_ID

        matches = np.full(len(tracks), _UNMATCHED)
        _assign(matches, evidence, is_same_class & has_id & is_confident)
        _assign(matches, evidence, is_same_class & has_id & ~is_confident)
        _assign(matches, evidence, is_same_class & ~has_id & is_confident)
        if self.settings.subjects:
            spare = _unclaimed(detections, is_confident, matches)
            spare[self._newcomers(detections, spare)] = False
            self._release_outranked_track(matches, detections.confidences, is_same_class & spare)
            # All ids are given out, so a detection that is left shows a lost subject, however far away that was.
            # An id that a wrongly classed detection took is not lost for good.
            may_change_class = tracks["num_detections"][:, None] < _DETECTIONS_TO_FIX_CLASS
            gains = evidence - evidence.min(initial=0) + 1
            _assign(matches, gains, is_same_class & spare)
            _assign(matches, gains, may_change_class & spare)
        return matches

    def _log_scene_areas(self, boxes: np.ndarray) -> np.ndarray:
        """Return, for each box, the log of the area in which it could have appeared by chance."""
        box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        return np.log(np.maximum(np.diff(self._scene, axis=0).prod(), _MIN_BOXES_IN_SCENE * box_areas).clip(1e-6))

    def _release_outranked_track(self, matches: np.ndarray, confidences: np.ndarray, is_rival: np.ndarray) -> None:
        """Unmatch a track that clings to something doubtful, such as a reflection, while a subject has no id."""
        is_outranked = np.zeros(len(matches), bool)
        if is_rival.any() and not is_rival[matches == _UNMATCHED].any():
            own = confidences[matches]
            margins = np.where(is_rival, confidences, -np.inf).max(1) - own - _OUTRANKING_MARGIN * abs(own)
            is_outranked[margins.argmax()] = margins.max() > 0
        self._tracks["frames_outranked"] = np.where(is_outranked, self._tracks["frames_outranked"] + 1, 0)
        matches[self._tracks["frames_outranked"] > _MAX_FRAMES_OUTRANKED] = _UNMATCHED

    def _continue_tracks(self, detections: Detections, is_confident: np.ndarray, matches: np.ndarray) -> None:
        tracks = self._tracks
        seen = np.flatnonzero(matches != _UNMATCHED)
        tracks["frames_missed"] += 1
        tracks["frames_missed"][seen] = 0
        tracks["num_detections"][seen] += 1
        tracks["label"][seen] = detections.labels[matches[seen]]
        tracks["motion"][seen] = motion.corrected(tracks["motion"][seen], detections.boxes[matches[seen]])
        if detections.embeddings is not None:
            clear = seen[is_confident[matches[seen]]]
            embeddings = detections.embeddings[matches[clear]]
            similarities = self._embeddings[clear] @ embeddings.T
            self._similarity_moments += appearance.moments_of(similarities, np.eye(len(clear), dtype=bool))
            self._embeddings[clear] = appearance.blended(self._embeddings[clear], embeddings)

    def _newcomers(self, detections: Detections, is_candidate: np.ndarray) -> np.ndarray:
        """Return the indices of the detections that start tracks: the most confident, while there are ids left."""
        order = np.argsort(-detections.confidences, kind="stable")
        room = self.settings.subjects - self.num_ids if self.settings.subjects else None
        return order[is_candidate[order]][:room]

    def _start_tracks(self, detections: Detections) -> None:
        if not len(detections.boxes):
            return
        tracks = np.zeros(len(detections.boxes), _TRACK)
        tracks["label"] = detections.labels
        tracks["num_detections"] = 1
        tracks["motion"] = motion.start(detections.boxes)
        embeddings = np.zeros((len(tracks), 0)) if detections.embeddings is None else detections.embeddings
        self._tracks = np.concatenate([self._tracks, tracks])
        self._embeddings = np.concatenate([self._embeddings, embeddings])

    def _give_ids(self) -> None:
        """A lone detection gets no id, unless it is in the first frame or a subject is known to be missing."""
        min_detections = 1 if self.settings.subjects or not self._num_frames else 2
        confirmed = np.flatnonzero((self._tracks["id"] == _NO_ID) & (self._tracks["num_detections"] >= min_detections))
        self._tracks["id"][confirmed] = self.num_ids + 1 + np.arange(len(confirmed))
        self.num_ids += len(confirmed)

    def _end_tracks(self) -> None:
        if self.settings.subjects:
            return
        patience = self.settings.patience * (_PATIENCE_FACTOR_WITH_APPEARANCE if self._embeddings.size else 1)
        is_kept = self._tracks["frames_missed"] <= np.where(self._tracks["id"] == _NO_ID, 0, patience)
        self._tracks = self._tracks[is_kept]
        self._embeddings = self._embeddings[is_kept]


def _unclaimed(detections: Detections, is_candidate: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Return which candidates show a subject that no track has. One box may be detected as several classes."""
    is_taken = np.isin(np.arange(len(is_candidate)), matches)
    is_left = is_candidate & ~is_taken
    order = np.argsort(-detections.confidences, kind="stable")
    for index in order[is_left[order]]:
        rivals = detections.boxes[is_taken & (detections.labels != detections.labels[index])]
        is_repeated = (ious_of(detections.boxes[[index]], rivals) > _MIN_IOU_OF_ONE_SUBJECT).any()
        is_left[index] = is_taken[index] = not is_repeated
    return is_left


def _assign(matches: np.ndarray, gains: np.ndarray, is_allowed: np.ndarray) -> None:
    """Add to `matches` the pairs of free tracks and free detections with the greatest sum of positive gains."""
    is_allowed = is_allowed & (gains > 0)
    is_allowed[matches != _UNMATCHED] = False
    is_allowed[:, matches[matches != _UNMATCHED]] = False
    if is_allowed.any():
        rows, columns = linear_sum_assignment(np.where(is_allowed, gains, 0), maximize=True)
        is_pair = is_allowed[rows, columns]
        matches[rows[is_pair]] = columns[is_pair]
