"""Files that give each frame's centre, as V2V-PoseNet publishes them for NYU, ICVL and MSRA."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle._formats.labels import label_key
from treadle._recipes.handpose.benchmarks import numbers_in
from treadle._recipes.handpose.frame import Frame
from treadle._recipes.handpose.settings import HandposeSettings
from treadle._recipes.handpose.units import millimetres_per_unit
from treadle.errors import DataError

_PUBLISHED = re.compile(r"center_(?P<split>train|test)(_(?P<subject>\d))?_refined\.txt")
"""MSRA has a pair of files for each subject that may be left out."""


def with_centres(frames: Sequence[Frame], files: Sequence[Path], settings: HandposeSettings) -> list[Frame]:
    """From `centres`, which covers every frame in order, or from the published files among `files`."""
    frames = list(frames)
    if settings.centre in ("depth", "labels"):
        return frames
    if settings.centres:
        given = Path(settings.centres)
        sources = {given: [list(range(len(frames))), _covered_by(given, frames)]}
    else:
        sources = {path: [_covered_by(path, frames)] for path in files if _is_wanted(path, settings)}
    for path, choices in sources.items():
        if not any(choices):
            continue
        centres = np.array([xyz for _, xyz in numbers_in(path, 3)]).reshape(-1, 3)
        centres *= millimetres_per_unit(centres[:, 2], "mm" if settings.joint_unit == "mm" else "auto")
        choices += [_without_copies(places, frames) for places in choices]
        places = next((places for places in choices if places and len(places) == len(centres)), None)
        if places is None:
            raise DataError(
                f"{path} has {len(centres):,} centres for {len(choices[0]):,} frames. Without it: centre=depth."
            )
        for place, xyz in zip(places, centres, strict=True):
            frame = frames[place]
            if frame.is_y_up and settings.published_centres:  # and z may be negative, as in MSRA's own joints
                xyz = np.array([xyz[0], -xyz[1], abs(xyz[2])])
            frames[place] = replace(frame, centre=tuple(frame.camera.to_uvd(xyz).tolist()))
    return frames


def _is_wanted(path: Path, settings: HandposeSettings) -> bool:
    """With no subject left out, each takes the centres of the network that had not seen it."""
    match = _PUBLISHED.fullmatch(path.name)
    if not match or not match["subject"]:
        return bool(match)
    if not settings.published_centres:
        return False
    if settings.test_subject:
        return label_key(settings.test_subject) == f"p{match['subject']}"
    return match["split"] == "test"


def _covered_by(path: Path, frames: Sequence[Frame]) -> list[int]:
    """The places of the frames that a published file lists, going by its name."""
    match = _PUBLISHED.fullmatch(path.name)
    if not match:
        return []
    if not match["subject"]:
        return [place for place, frame in enumerate(frames) if frame.split == match["split"]]
    subject, is_test = f"p{match['subject']}", match["split"] == "test"
    return [place for place, frame in enumerate(frames) if (label_key(frame.group or "") == subject) == is_test]


def _without_copies(places: Sequence[int], frames: Sequence[Frame]) -> list[int]:
    first: dict[str, int] = {}
    for place in places:
        if not frames[place].is_rotated_copy:
            first.setdefault(frames[place].name, place)
    return list(first.values())
