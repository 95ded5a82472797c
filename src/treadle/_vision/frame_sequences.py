"""Finding the images that are frames of a video, and their order, from their thumbnails.

Looking alike does not tell: so do the independent images of a fixed camera. But a frame lies *between* its two
neighbours, which are further from each other than from it. Of three independent images the middle one does so a third
of the time at most, however alike they are. That gives a test of a sequence which needs no tolerance for the scene.

Sequences are tried in the order of the paths, of the files' names, and of the images' looks. The last finds shuffled
frames, but only of a steady motion. None finds frames that are too far apart in time to show a motion.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, median_filter
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import dijkstra, minimum_spanning_tree
from scipy.special import bdtrc

from treadle._vision import neighbours
from treadle._vision.files import natural_order
from treadle._vision.neighbours import Pair

_NOISE = 1.0
"""The distance, in grey levels, that rounding puts between two blurred thumbnails of one picture."""
_MARGIN = 1.12
"""A frame's neighbours are this many times as far apart as it is from either. A random walk gives 1.4."""
_CHANCE = 1 / 3
_MIN_SHARE_BETWEEN = 0.5
_MAX_P_VALUE = 1e-4
_STRIDES = (1, 2, 4, 8)
"""A slow motion stands out from the noise only over several frames."""
_MAX_STEP = 0.75
"""Of the usual distance between two images of the data. A longer step is a cut."""
_MAX_JUMP = 4
"""So is a step of this many times those on both sides of it."""
_MAX_CHANGE_OF_VIEW = 0.5
"""Of a row's length."""
_MAX_UNEVENNESS = 1.3
_MIN_SHARE_OF_SCENE = 0.2
"""A scene with this share of frames is one video."""
_NUM_NEAREST = 8
_MAX_BACKGROUND_CHANGE = 4
"""In grey levels, along the border of two scenes with one background."""


class Frame(NamedTuple):
    """An image's place in a video."""

    video: int
    """Clips that show one scene are one video."""
    time: int
    """Its position in the video."""
    clip: int
    """Shared by the frames between two cuts."""


class Videos(NamedTuple):
    """The frames among a set of images."""

    frames: dict[int, Frame]
    """By the images' indices."""
    near_pairs: list[tuple[Frame, Frame]]
    """Frames that follow each other or are near copies, whatever their `time` is."""


def find_videos(
    thumbnails: np.ndarray,
    names: Sequence[str],
    labels: Sequence[Hashable],
    copy_pairs: Sequence[Pair],
    scenes: Sequence[Sequence[int]],
) -> Videos:
    """Find the videos among images of which no two are equal.

    Args:
        thumbnails: Of shape (images, side, side).
        names: The images' paths.
        labels: Their classes, or `None`.
        copy_pairs: The near copies. A frame's copy is part of its video.
        scenes: The large sets of look-alikes.
    """
    count = len(thumbnails)
    if count < 3:
        return Videos({}, [])
    points = _points(thumbnails)
    others = np.random.default_rng(0).permutation(count)
    max_step = _MAX_STEP * float(np.median(_distances(points, np.arange(count), others)))
    orders = _name_orders(names)
    steps = [pair for order in orders for clip in _clips_in(order, points, max_step) for pair in pairwise(clip)]
    is_in_order = np.isin(np.arange(count), steps)

    nearest, distances = neighbours.nearest_rows(points - neighbours.median_row(points), _NUM_NEAREST)
    steps += _steps_by_look(points, nearest, max_step)
    for scene in _scenes_that_tell_labels(thumbnails, labels, scenes):
        if not is_in_order[scene].any():
            steps += pairwise(scene)
    steps += [pair for pair in _chains_of_copies(count, copy_pairs) if not is_in_order[list(pair)].any()]
    is_frame = np.isin(np.arange(count), steps)
    scenes = [*scenes, *(run for order in orders for run in _runs_of_one_view(order, points) if len(run) > 1)]
    in_scenes = [pair for scene in scenes if is_frame[scene].mean() > _MIN_SHARE_OF_SCENE for pair in pairwise(scene)]
    clips = _components(count, steps)

    ranks = [np.argsort(order) for order in orders]
    ends = np.arange(count).repeat(nearest.shape[1]), nearest.ravel()
    graph = coo_array((distances.ravel() + _NOISE, ends), shape=(count, count)).tocsr()
    frames: dict[int, Frame] = {}
    for video, members in enumerate(_members(_components(count, [*steps, *copy_pairs, *in_scenes]))):
        if not is_frame[members].any():
            continue
        if is_in_order[members].mean() > 0.5:
            timelines = [members[np.argsort(rank[members])] for rank in ranks]
            timeline = min(timelines, key=lambda order: _distances(points, order[:-1], order[1:]).sum())
        else:
            timeline = members[_order_along(minimum_spanning_tree(graph[members][:, members]))]
        clip = clips[timeline[is_frame[timeline]][0]]
        for time, index in enumerate(timeline.tolist()):
            clip = clips[index] if is_frame[index] else clip
            frames[index] = Frame(video, time, int(clip))
    return Videos(frames, [(frames[one], frames[other]) for one, other in (*steps, *copy_pairs) if one in frames])


def _points(thumbnails: np.ndarray) -> np.ndarray:
    """Return rows whose distances grow with a motion, and not with the light."""
    rows = gaussian_filter(thumbnails.astype(np.float32), (0, 0.8, 0.8), mode="nearest").reshape(len(thumbnails), -1)
    rows -= rows.mean(1, keepdims=True)
    return neighbours.normalised(rows) * np.median(np.linalg.norm(rows, axis=1))


def _distances(points: np.ndarray, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.hypot(np.linalg.norm(points[ones] - points[others], axis=1), _NOISE)


def _is_between(points: np.ndarray, before: np.ndarray, middle: np.ndarray, after: np.ndarray) -> np.ndarray:
    longer_steps = np.maximum(_distances(points, before, middle), _distances(points, middle, after))
    return _distances(points, before, after) > _MARGIN * longer_steps


def _beats_chance(is_between: np.ndarray) -> bool:
    count = int(is_between.sum())
    return count > _MIN_SHARE_BETWEEN * len(is_between) and bdtrc(count - 1, len(is_between), _CHANCE) < _MAX_P_VALUE


def _chosen_clips(candidates: Sequence[np.ndarray], tests: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the candidates that beat chance. Short ones can only do so together, where most of the data is such."""
    is_footage = bool(tests) and _beats_chance(np.concatenate(tests))
    return [
        clip
        for clip, is_between in zip(candidates, tests, strict=True)
        if _beats_chance(is_between) or (is_footage and is_between.any())
    ]


def _name_orders(names: Sequence[str]) -> list[np.ndarray]:
    """Return the indices by path, and by file name: a video's frames may have been sorted into several folders."""
    by_path = sorted(range(len(names)), key=lambda index: natural_order(names[index]))
    file_names = [name.rpartition("/")[2] for name in names]
    by_name = sorted(by_path, key=lambda index: natural_order(file_names[index]))
    if by_name == by_path or len(set(file_names)) <= len(names) / 2:  # the numbers start anew in each folder
        return [np.array(by_path)]
    return [np.array(by_path), np.array(by_name)]


def _clips_in(order: np.ndarray, points: np.ndarray, max_step: float) -> Iterator[list[int]]:
    """Yield the runs of this order, from cut to cut, that show a motion."""
    steps = _distances(points, order[:-1], order[1:])
    usual_steps = np.maximum(*(median_filter(steps, 5, origin=side, mode="mirror") for side in (-2, 2)))
    is_cut = steps > np.minimum(max_step, _MAX_JUMP * usual_steps)
    runs = np.split(order, np.flatnonzero(is_cut) + 1)
    for stride in _STRIDES:
        candidates = [run for run in runs if len(run) > 2 * stride]
        samples = [run[::stride] for run in candidates]
        tests = [_is_between(points, sample[:-2], sample[1:-1], sample[2:]) for sample in samples]
        if stride == 1 and sum(map(len, candidates)) > len(order) / 2:
            clips = _chosen_clips(candidates, tests)
        else:
            clips = [run for run, is_between in zip(candidates, tests, strict=True) if _beats_chance(is_between)]
        yield from (clip.tolist() for clip in clips)
        found = {clip[0] for clip in clips}
        runs = [run for run in candidates if run[0] not in found]


def _runs_of_one_view(order: np.ndarray, points: np.ndarray) -> list[list[int]]:
    """Return the runs of this order in which most of the picture stays, as it does when a subject moves suddenly."""
    is_cut = _distances(points, order[:-1], order[1:]) > _MAX_CHANGE_OF_VIEW * np.linalg.norm(points[order[1:]], axis=1)
    return [run.tolist() for run in np.split(order, np.flatnonzero(is_cut) + 1)]


def _steps_by_look(points: np.ndarray, nearest: np.ndarray, max_step: float) -> list[Pair]:
    """Return the steps of the clips that need no names: each frame and its neighbours are each other's nearest."""
    rows = np.arange(len(points))
    two_nearest = nearest[:, :2]
    is_mutual = (two_nearest[two_nearest] == rows[:, None, None]).any(2)
    is_between = is_mutual.all(1) & _is_between(points, two_nearest[:, 0], rows, two_nearest[:, 1])
    steps = np.column_stack([rows.repeat(2), two_nearest.ravel()])
    lengths = _distances(points, *steps.T)
    shortest, second = lengths.reshape(-1, 2).T
    # At the end of a fast motion, the second nearest image may be of another video.
    is_even = lengths < _MAX_UNEVENNESS * shortest[steps].max(1)
    is_short = lengths < _MAX_CHANGE_OF_VIEW / 2 * np.linalg.norm(points[0])
    is_step = (is_even | is_short) & (lengths < np.minimum(max_step, _MAX_JUMP * second[steps[:, 1]]))
    candidates = [members for members in _members(_components(len(points), steps[is_step])) if len(members) > 2]
    frames = _chosen_clips(candidates, [is_between[members] for members in candidates])
    # An unrelated photo has its nearest images too, and they may be frames.
    is_sure = is_step & (is_short | (is_mutual.ravel() & is_between[steps].any(1)))
    is_frame = np.isin(rows, np.concatenate([rows[:0], *frames])) & np.isin(rows, steps[is_sure])
    steps = steps[is_step & is_frame[steps].all(1)]
    return [(one, other) for one, other in steps.tolist()]


def _chains_of_copies(count: int, copy_pairs: Sequence[Pair]) -> list[Pair]:
    """Return the steps of a motion so slow that each is a near copy. Shorter chains are kept whole as copies."""
    copy_sets = _components(count, copy_pairs)
    sizes = np.bincount(copy_sets)
    return [pair for pair in copy_pairs if neighbours.is_chain(sizes[copy_sets[pair[0]]], count)]


def _scenes_that_tell_labels(
    thumbnails: np.ndarray, labels: Sequence[Hashable], scenes: Sequence[Sequence[int]]
) -> list[list[int]]:
    """Return the scenes of one class and with a background of their own, where that class has several such.

    Their frames may be far apart in time. But a network that knows the background again has the label.
    """
    medians = [neighbours.median_row(thumbnails[scene]) for scene in scenes]
    borders = np.array([np.concatenate([median[0], median[-1], median[:, 0], median[:, -1]]) for median in medians])
    by_label = defaultdict(list)
    for scene, border in zip(scenes, borders, strict=True):
        has_own_background = (np.median(np.abs(borders - border), axis=1) <= _MAX_BACKGROUND_CHANGE).sum() == 1
        label, *other_labels = Counter(labels[index] for index in scene)
        if has_own_background and label is not None and not other_labels:
            by_label[label].append(list(scene))
    return [scene for own in by_label.values() if len(own) > 1 for scene in own]


def _order_along(graph: csr_array) -> np.ndarray:
    """Return the nodes by the length of the way from one end of the graph, part by part."""
    parts = neighbours.components(graph.shape[0], np.array(graph.nonzero()))
    starts = [members[0] for members in _members(parts)]
    ways = dijkstra(graph, directed=False, indices=starts, min_only=True)
    ends = [members[ways[members].argmax()] for members in _members(parts)]
    return np.lexsort((dijkstra(graph, directed=False, indices=ends, min_only=True), parts))


def _components(count: int, pairs: Sequence[Pair] | np.ndarray) -> np.ndarray:
    return neighbours.components(count, np.array(pairs, np.int64).reshape(-1, 2).T)


def _members(components: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(components, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(components[order])) + 1)
