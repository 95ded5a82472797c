"""Listing the labelled depth frames in a user's data, whatever its layout, and the frames to predict."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.recipes.files import files_under, images_to_predict
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import Coordinates, Spelling, column_key, label_key, unify_spellings
from treadle.vision import ReportFiles
from treadle.vision.tables import tables_near, with_side_tables
from treadle.vision.video import is_video

from . import benchmarks, recordings, units
from .centres import with_centres
from .facts import HandposeFacts
from .frame import Camera, DepthDecoder, Frame
from .settings import HandposeSettings

_BENCHMARKS = (benchmarks.read_nyu, benchmarks.read_icvl, benchmarks.read_msra)


def list_frames(
    data: Path, settings: HandposeSettings, report: ReportFiles, known: Sequence[str] = ()
) -> tuple[Sequence[str], list[Frame]]:
    """Return the joints' names, and the labelled frames. The joints are those `known` to a stored run, if any."""
    if not data.exists():
        raise DataError(f"{data} does not exist. Give a folder of depth frames with their joints.")
    root = data if data.is_dir() else data.parent
    files = list(files_under(data)) if data.is_dir() else [data]
    published = (read(files, root) for read in _BENCHMARKS)
    recorded = (read(files, root, settings) for read in (recordings.read_joint_files, recordings.read_tables))
    joints = list(known)
    frames = []
    for names, frame in chain(*published, *recorded):
        joints = joints or list(names)
        frames.append(frame if list(names) == joints else _reordered(frame, names, joints))
    if settings.markers == "unlabelled":
        frames = list(map(_without_markers, frames))
    if frames and settings.tables == "full":
        frames = _with_side_tables(frames, root, settings)
    spelling: Spelling = "exact" if settings.spelling == "exact" else "merge"  # to part a group would leak
    groups = unify_spellings((frame.group for frame in frames if frame.group), spelling=spelling)
    frames = [replace(frame, group=frame.group and groups[frame.group]) for frame in frames]
    listed = _deduplicated(with_centres(_with_settings(frames, settings), files, settings))
    if len({frame.split for frame in listed}) == 1:  # a test folder alone is all the data there is
        listed = [replace(frame, split=None) for frame in listed]
    labelled = [frame for frame in listed if frame.labelled.any()]
    unlabelled = [frame.name for frame in listed if not frame.labelled.any()]
    if not listed:
        raise DataError(
            f"{data} holds no labelled depth frames. Beside 16-bit PNGs, give a CSV with the columns file, "
            "wrist_u, wrist_v, wrist_d and so on, and the camera."
        )
    if not labelled:
        raise DataError(f"No joint in {data} is in front of the camera: d and z are distances, over 0.")
    report("frame(s) have no labelled joint, and are left out", unlabelled)
    if settings.check_joints:
        units.refuse_misfits(labelled, DepthDecoder(settings.depth_unit))
    return joints, labelled


def _with_side_tables(frames: Sequence[Frame], root: Path, settings: HandposeSettings) -> list[Frame]:
    """Add the splits and groups of the lists, and of the tables without joints, that lie beside the frames."""
    headers = {table: recordings.joint_table_header(table, settings) for table in tables_near(root)}
    side_tables = [table for table, header in headers.items() if not header]
    is_grouped = any(column_key(settings.group) in map(column_key, header) for header in headers.values())
    return with_side_tables(frames, side_tables, "none" if is_grouped else settings.group)


def list_frames_to_predict(inputs: Sequence[str], settings: HandposeSettings, facts: HandposeFacts) -> list[Frame]:
    """Return the frames in these files and folders. A benchmark's come in its order, with its cubes and centres."""
    no_joints = np.full((len(facts["joints"]), 3), np.nan)
    frames: list[Frame] = []
    for source in map(Path, inputs):
        if is_video(source):
            raise DataError(f"{source} is a video, whose frames hold colours. handpose needs files of depths in mm.")
        files = list(files_under(source)) if source.is_dir() else []
        published = chain(*(read(files, source) for read in _BENCHMARKS))
        source_frames = [replace(frame, name=str(frame.image), uvd=no_joints) for _, frame in published]
        if not source_frames:
            for path in _depth_files(source, files):
                camera = recordings.camera_of(path, settings.camera, facts["camera"])
                is_msra = path.suffix == ".bin"
                source_frames.append(Frame(str(path), path, no_joints, camera, facts["cube"], is_y_up=is_msra))
        source_frames = _with_settings(source_frames, settings)
        frames += with_centres(source_frames, files, settings.model_copy(update={"centres": None}))
    return [frame for frame in with_centres(frames, [], settings) if not frame.is_rotated_copy]


def _depth_files(source: Path, files: Sequence[Path]) -> list[Path]:
    """Return MSRA's files, or else the images. If some have `depth` in their names, the others are colour frames."""
    paths = [path for path in files if path.name.endswith("_depth.bin")] or images_to_predict(str(source))
    return [path for path in paths if "depth" in path.name.casefold()] or paths


def _reordered(frame: Frame, names: Sequence[str], joints: Sequence[str]) -> Frame:
    """Return a frame whose joints are called `names` with them in the order of `joints`."""
    keys = list(map(label_key, names))
    wanted = list(map(label_key, joints))
    if sorted(keys) != sorted(wanted):
        raise DataError(
            f"{frame.image} has the joints {brief_list(names)}, and the run or earlier frames {brief_list(joints)}."
        )
    indices = list(map(keys.index, wanted))
    visible = frame.visible and tuple(frame.visible[index] for index in indices)
    return replace(frame, uvd=frame.uvd[indices], visible=visible)


def _without_markers(frame: Frame) -> Frame:
    is_missing = Coordinates.is_marker(frame.uvd) | ~(frame.uvd[:, 2] > 0) | ~np.isfinite(frame.uvd).all(1)
    return replace(frame, uvd=np.where(is_missing[:, None], np.nan, frame.uvd)) if is_missing.any() else frame


def _with_settings(frames: Sequence[Frame], settings: HandposeSettings) -> list[Frame]:
    """Apply the settings `test_subject`, `camera` and `cube`."""
    groups = {frame.group for frame in frames if frame.group}
    test_groups = {settings.test_subject} & groups
    if settings.test_subject and not test_groups:
        test_groups = {group for group in groups if label_key(group) == label_key(settings.test_subject)}
    camera = Camera(*settings.camera) if settings.camera else None
    return [
        replace(
            frame,
            split="test" if frame.group in test_groups else frame.split,
            camera=camera or frame.camera,
            cube=settings.cube or frame.cube,
        )
        for frame in frames
    ]


def _deduplicated(frames: Iterable[Frame]) -> list[Frame]:
    """Return each frame once, without rotated copies. Raise if one is labelled in two ways."""
    by_name: dict[str, Frame] = {}
    for frame in (frame for frame in frames if not frame.is_rotated_copy):
        first = by_name.setdefault(frame.name, frame)
        if first is not frame and first.fingerprint_fields() != frame.fingerprint_fields():
            raise DataError(f"{frame.image} is labelled twice, in two ways.")
    return list(by_name.values())
