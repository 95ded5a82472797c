"""Files that give each frame's centre, as V2V-PoseNet publishes them for NYU, ICVL and MSRA."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.recipes.tables import label_key

from .benchmarks import read_numbers
from .frame import Frame
from .settings import HandposeSettings
from .units import millimetres_per_unit

_PUBLISHED = re.compile(r"center_(?P<split>train|test)(_(?P<subject>\d))?_refined\.txt")
"""MSRA has a pair of files for each subject that may be left out."""


def with_centres(frames: Sequence[Frame], files: Sequence[Path], settings: HandposeSettings) -> list[Frame]:
    """Add centres: from the setting `centres`, which covers every frame in order, or from the published `files`."""
    frames = list(frames)
    if settings.centre in ("depth", "labels"):
        return frames
    # For each file, the lists of frames that its lines may stand for. Its length decides among them.
    if settings.centres:
        centres_file = Path(settings.centres)
        sources = {centres_file: [list(range(len(frames))), _covered_by(centres_file, frames)]}
    else:
        sources = {path: [_covered_by(path, frames)] for path in files if _is_wanted(path, settings)}
    for path, candidates in sources.items():
        if not any(candidates):
            continue
        centres = np.array([xyz for _, xyz in read_numbers(path, 3)]).reshape(-1, 3)
        centres *= millimetres_per_unit(centres[:, 2], "mm" if settings.joint_unit == "mm" else "auto")
        candidates += [_without_copies(indices, frames) for indices in candidates]
        indices = next((indices for indices in candidates if indices and len(indices) == len(centres)), None)
        if indices is None:
            raise DataError(
                f"{path} has {len(centres):,} centres for {len(candidates[0]):,} frames. Without it: centre=depth."
            )
        for index, xyz in zip(indices, centres, strict=True):
            frame = frames[index]
            if frame.is_y_up and settings.published_centres:  # and z may be negative, as in MSRA's own joints
                xyz = np.array([xyz[0], -xyz[1], abs(xyz[2])])
            frames[index] = replace(frame, centre=tuple(frame.camera.to_uvd(xyz).tolist()))
    return frames


def _is_wanted(path: Path, settings: HandposeSettings) -> bool:
    """Return whether to use a file of centres.

    With no subject left out, each takes the centres of the network that had not seen it.
    """
    match = _PUBLISHED.fullmatch(path.name)
    if not match or not match["subject"]:
        return bool(match)
    if not settings.published_centres:
        return False
    if settings.test_subject:
        return label_key(settings.test_subject) == f"p{match['subject']}"
    return match["split"] == "test"


def _covered_by(path: Path, frames: Sequence[Frame]) -> list[int]:
    """Return the indices of the frames that a published file lists, going by its name."""
    match = _PUBLISHED.fullmatch(path.name)
    if not match:
        return []
    if not match["subject"]:
        return [index for index, frame in enumerate(frames) if frame.split == match["split"]]
    subject = f"p{match['subject']}"
    is_test = match["split"] == "test"
    return [index for index, frame in enumerate(frames) if (label_key(frame.group or "") == subject) == is_test]


def _without_copies(indices: Sequence[int], frames: Sequence[Frame]) -> list[int]:
    first: dict[str, int] = {}
    for index in indices:
        if not frames[index].is_rotated_copy:
            first.setdefault(frames[index].name, index)
    return list(first.values())
