"""Writing tracks as SLEAP's predictions: an HDF5 file with tables of frames, instances and points."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO

import h5py
import numpy as np

from treadle._tracking.table import Skeleton, TableFrame, track_name
from treadle._vision.video.frame_folders import FrameFolder
from treadle._vision.video.reading import Video

_FORMAT = 1.2
_PREDICTED = 1
_FRAMES_IN_BLOCK = 256
_FRAME = np.dtype(
    [("frame_id", "u8"), ("video", "u4"), ("frame_idx", "u8"), ("instance_id_start", "u8"), ("instance_id_end", "u8")]
)
_INSTANCE = np.dtype(
    [
        ("instance_id", "i8"),
        ("instance_type", "u1"),
        ("frame_id", "u8"),
        ("skeleton", "u4"),
        ("track", "i4"),
        ("from_predicted", "i8"),
        ("score", "f4"),
        ("point_id_start", "u8"),
        ("point_id_end", "u8"),
        ("tracking_score", "f4"),
    ]
)
_POINT = np.dtype([("x", "f8"), ("y", "f8"), ("visible", "?"), ("complete", "?")])
_PREDICTED_POINT = np.dtype([*_POINT.descr, ("score", "f8")])


def write(stream: IO[bytes], frames: Iterator[TableFrame], num_tracks: int, skeleton: Skeleton, video: Video) -> None:
    """Write the frames that have subjects to a file that can also be read. Equal tracks give equal bytes."""
    first_frames: dict[int, int] = {}
    with h5py.File(stream, "w") as file:
        metadata = file.create_group("metadata")
        metadata.attrs["format_id"] = _FORMAT
        metadata.attrs["json"] = _as_json(_metadata(skeleton))
        file["videos_json"] = [_as_json({"backend": _backend(video)})]
        file["suggestions_json"] = np.zeros(0)
        file["points"] = np.zeros(0, _POINT)
        for name, dtype in {"frames": _FRAME, "instances": _INSTANCE, "pred_points": _PREDICTED_POINT}.items():
            file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(1024,))
        while block := list(islice(frames, _FRAMES_IN_BLOCK)):
            _append_frames(file, block)
            for frame in block:
                for track in frame.ids.tolist():
                    first_frames.setdefault(track, frame.number)
        file["tracks_json"] = [_as_json([first_frames[track], track_name(track)]) for track in range(1, num_tracks + 1)]


def _backend(video: Video) -> dict[str, object]:
    """Return what tells SLEAP where the frames are."""
    if isinstance(video, FrameFolder):
        names = [str(file.absolute()) for file in video.files]
        return {"filename": names[0], "filenames": names, "grayscale": None}
    return {"filename": str(video.path.absolute()), "grayscale": None, "bgr": True, "dataset": "", "input_format": ""}


def _append_frames(file: h5py.File, frames: Sequence[TableFrame]) -> None:
    counts = np.array([len(frame.ids) for frame in frames])
    poses = np.concatenate([frame.poses for frame in frames])
    frame_ids = len(file["frames"]) + np.arange(len(frames))
    instance_ids = len(file["instances"]) + np.arange(len(poses))
    ends = instance_ids[0] + counts.cumsum()
    _append(
        file["frames"],
        frame_id=frame_ids,
        frame_idx=np.array([frame.number for frame in frames]),
        instance_id_start=ends - counts,
        instance_id_end=ends,
    )
    _append(
        file["instances"],
        instance_id=instance_ids,
        instance_type=_PREDICTED,
        frame_id=frame_ids.repeat(counts),
        track=np.concatenate([frame.ids for frame in frames]) - 1,
        from_predicted=-1,
        score=np.concatenate([frame.confidences for frame in frames]),
        point_id_start=instance_ids * poses.shape[1],
        point_id_end=(instance_ids + 1) * poses.shape[1],
    )
    x, y, scores = poses.reshape(-1, 3).T
    _append(file["pred_points"], x=x, y=y, visible=np.isfinite(x), score=scores)


def _append(table: h5py.Dataset, **columns: np.ndarray | int) -> None:
    """Add rows, in which the columns that are not given are 0."""
    rows = np.zeros(np.broadcast(*columns.values()).size, table.dtype)
    for name, values in columns.items():
        rows[name] = values
    table.resize((len(table) + len(rows),))
    table[-len(rows) :] = rows


def _metadata(skeleton: Skeleton) -> dict[str, object]:
    """As jsonpickle writes a graph, the first link spells out its type, and the others refer to that."""
    edge_type = {"py/reduce": [{"py/type": "sleap.skeleton.EdgeType"}, {"py/tuple": [1]}]}
    links = [
        {"edge_insert_idx": index, "key": 0, "source": source, "target": target, "type": {"py/id": 1}}
        for index, (source, target) in enumerate(skeleton.limbs)
    ]
    if links:
        links[0]["type"] = edge_type
    graph = {
        "directed": True,
        "graph": {"name": "Skeleton-0", "num_edges_inserted": len(links)},
        "links": links,
        "multigraph": True,
        "nodes": [{"id": index} for index in range(len(skeleton.joints))],
    }
    return {
        "version": "2.0.0",
        "skeletons": [graph],
        "nodes": [{"name": joint, "weight": 1.0} for joint in skeleton.joints],
        "videos": [],
        "tracks": [],
        "suggestions": [],
        "negative_anchors": {},
        "provenance": {},
    }


def _as_json(value: object) -> np.bytes_:
    return np.bytes_(json.dumps(value, separators=(",", ":")))
