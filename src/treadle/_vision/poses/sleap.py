"""Reading SLEAP's labels, `.slp` and `.pkg.slp`. They are HDF5 files with tables of frames, instances and points."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle._vision.poses.hdf5 import member, open_hdf5, read_array, text
from treadle._vision.poses.labels import Animal, Locate, PoseFrame, Poses, has_points, usable_points
from treadle._vision.poses.sleap_videos import SleapVideo, read_videos

if TYPE_CHECKING:
    import h5py

_FIRST_UNKNOWN_FORMAT = 3
_FIRST_FORMAT_WITH_PIXEL_CENTRES = 1.1
_BY_PERSON = 0
_EDGE = 1
_SYMMETRY = 2
_SAME_ANIMAL_DISTANCE = 0.1
"""The mean distance between two instances' points, as a share of the animal's length."""

_Columns = Mapping[str, np.ndarray]


class _Skeleton(NamedTuple):
    joints: list[str]
    limbs: list[tuple[int, int]]
    mirror_pairs: list[tuple[str, str]]


def read_sleap(path: Path, root: Path, locate: Locate, *, predictions: bool) -> Poses:
    """Return the frames that a person has labelled or marked as empty, and with `predictions` the predicted ones."""
    with open_hdf5(path) as file:
        metadata = member(file, "metadata")
        if metadata is None or not {"json", "format_id"} <= set(metadata.attrs):
            raise ValueError("it has no metadata, so it is not a file of SLEAP's labels")
        version = float(metadata.attrs["format_id"])
        if version >= _FIRST_UNKNOWN_FORMAT:
            raise ValueError(f"it has SLEAP's format {version:g}, and only those below 3 are known")
        if member(file, "video_crops") is not None:
            raise ValueError("its videos are virtual crops. Save the cropped videos as files, and label those")
        try:
            instances = _Instances(path, file, json.loads(text(metadata.attrs["json"])), version)
            frames = _frames(path, file, instances, root, locate, predictions=predictions)
        except (KeyError, IndexError) as error:
            raise ValueError(f"it is damaged, and lacks something that it refers to ({error})") from None
    joints, limbs, mirror_pairs = instances.skeleton
    return Poses("sleap", joints, limbs, frames, mirror_pairs)


class _Instances:
    """A file's instances, by their rows in its table."""

    def __init__(self, path: Path, file: "h5py.File", metadata: Mapping[str, Any], version: float) -> None:
        self._table = _read_table(path, file, "instances")
        self.is_by_person = self._table["instance_type"] == _BY_PERSON
        tracks = member(file, "tracks_json")
        self._tracks = [] if tracks is None else [str(json.loads(row)[1]) for row in read_array(path, tracks)]

        names = [str(node["name"]) for node in metadata["nodes"]]
        used = np.unique(self._table["skeleton"]).astype(int).tolist()
        skeletons = {index: _read_skeleton(metadata["skeletons"][index], names) for index in used}
        self.skeleton = next(iter(skeletons.values()), _Skeleton([], [], []))
        if any(set(other.joints) != set(self.skeleton.joints) for other in skeletons.values()):
            raise ValueError("its animals have skeletons with different joints. Save each kind in a file of its own")
        self._orders = {
            index: list(map(other.joints.index, self.skeleton.joints)) for index, other in skeletons.items()
        }

        offset = 0.5 if version < _FIRST_FORMAT_WITH_PIXEL_CENTRES else 0
        self._points = {}
        for by_person in np.unique(self.is_by_person).tolist():
            table = _read_table(path, file, "points" if by_person else "pred_points")
            points = usable_points(np.column_stack([table["x"], table["y"]]).astype(np.float64)) - offset
            self._points[by_person] = np.where(table["visible"][:, None], points, np.nan)
            if (self.is_by_person == by_person).sum() * len(self.skeleton.joints) > len(points):
                raise ValueError("its instances have fewer points than their skeleton")

    def in_frame(self, rows: Sequence[int]) -> tuple[list[Animal], list[Animal]]:
        """Return people's instances, and the predictions that none of them replaces."""
        by_person = [row for row in rows if self.is_by_person[row]]
        distinct = {animal.points.tobytes(): animal for animal in map(self._animal, by_person)}
        corrected = set(self._table["from_predicted"][by_person].tolist())
        tracks = set(self._table["track"][by_person].tolist()) - {-1}
        predicted = [
            self._animal(row)
            for row in rows
            if not self.is_by_person[row] and row not in corrected and self._table["track"][row] not in tracks
        ]
        animals = list(filter(has_points, distinct.values()))
        others = [one for one in filter(has_points, predicted) if not any(_coincide(one, other) for other in animals)]
        return animals, others

    def _animal(self, row: int) -> Animal:
        start, end, skeleton, track = (
            int(self._table[column][row]) for column in ("point_id_start", "point_id_end", "skeleton", "track")
        )
        points = self._points[bool(self.is_by_person[row])][start:end]
        if len(points) != len(self.skeleton.joints):
            raise ValueError(f"an instance has {len(points)} points, and its skeleton {len(self.skeleton.joints)}")
        return Animal(points[self._orders[skeleton]], self._tracks[track] if track >= 0 else None)


def _frames(
    path: Path, file: "h5py.File", instances: _Instances, root: Path, locate: Locate, *, predictions: bool
) -> list[PoseFrame]:
    """Return each frame once. Projects that were merged may list a frame, or a whole video, twice."""
    table = _read_table(path, file, "frames")
    columns = [table[name].tolist() for name in ("video", "frame_idx", "instance_id_start", "instance_id_end")]
    videos = read_videos(path, file, set(columns[0]), root, locate)
    rows_of: dict[tuple[SleapVideo, int], list[int]] = defaultdict(list)
    num_unclaimed = len(instances.is_by_person)
    for video, number, start, end in zip(*columns, strict=True):
        rows = range(int(start), int(end))
        num_unclaimed -= len(rows)
        if num_unclaimed < 0 or start < 0 or number < 0:
            raise ValueError("its table of frames does not fit its instances")
        rows_of[videos[video], int(number)] += rows

    marked_empty = set()
    if member(file, "negative_frames") is not None:
        marks = _read_table(path, file, "negative_frames")
        pairs = zip(marks["video_id"].tolist(), marks["frame_idx"].tolist(), strict=True)
        marked_empty = {(videos[video], int(number)) for video, number in pairs}

    frames = []
    for video, number in sorted(rows_of, key=lambda frame: (frame[0].name, frame[1])):  # which decodes soonest
        frame_rows = rows_of[video, number]
        is_marked = (video, number) in marked_empty
        if not (predictions or is_marked or instances.is_by_person[frame_rows].any()):
            continue
        animals, predicted = instances.in_frame(frame_rows)
        if is_marked and not animals:
            frames.append(video.frame(number)._replace(is_empty=True))
        elif predictions and (animals or predicted):
            frames.append(video.frame(number)._replace(animals=animals + predicted))
        elif animals:
            frames.append(video.frame(number)._replace(animals=animals, unconfirmed=predicted))
    return frames


def _read_table(path: Path, file: "h5py.File", name: str) -> _Columns:
    """Return a table's columns. sleap-io.js stores a plain matrix, and names the columns beside it."""
    array = member(file, name)
    if array is None:
        raise ValueError(f"it has no table of {name}")
    values = read_array(path, array)
    if values.dtype.names:
        return {column: values[column] for column in values.dtype.names}
    return dict(zip(json.loads(text(array.attrs["field_names"])), values.T, strict=True))


def _read_skeleton(entry: Mapping[str, Any], names: Sequence[str]) -> _Skeleton:
    """The skeleton's own list of nodes orders the points. `names`, which its ids index, is in no order."""
    graph = entry.get("nx_graph", entry)
    ids = [node["id"] for node in graph["nodes"]]
    kinds: list[int] = []  # a kind of link is spelled out once, and later named by its position here, from 1
    links = defaultdict(list)
    for link in graph["links"]:
        if "py/reduce" in link["type"]:
            kinds.append(link["type"]["py/reduce"][1]["py/tuple"][0])
        position = link["type"].get("py/id", len(kinds))
        kind = kinds[position - 1] if position <= len(kinds) else position
        links[kind].append((ids.index(link["source"]), ids.index(link["target"])))
    joints = [names[node] for node in ids]
    pairs = dict.fromkeys((joints[min(pair)], joints[max(pair)]) for pair in links[_SYMMETRY])
    return _Skeleton(joints, links[_EDGE], list(pairs))


def _coincide(prediction: Animal, labelled: Animal) -> bool:
    """Return whether a person has labelled a predicted animal anew, without starting from the prediction."""
    distances = np.linalg.norm(prediction.points - labelled.points, axis=1)
    length = (np.nanmax(labelled.points, 0) - np.nanmin(labelled.points, 0)).max()
    return bool(np.isfinite(distances).any() and np.nanmean(distances) <= _SAME_ANIMAL_DISTANCE * length)
