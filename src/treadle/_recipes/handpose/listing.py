"""Finding the labelled frames in a user's data, whatever its layout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from treadle._recipes.handpose import benchmarks, recordings
from treadle._recipes.handpose.frame import Camera, Frame
from treadle._recipes.handpose.settings import HandposeSettings
from treadle._recipes.samples import Report, images_to_predict
from treadle._vision.files import files_under
from treadle.errors import DataError


def list_frames(data: Path, settings: HandposeSettings, report: Report) -> tuple[Sequence[str], list[Frame]]:
    """The joints' names, and the frames."""
    if not data.exists():
        raise DataError(f"{data} does not exist. Give a folder of depth frames with their joints.")
    root, files = (data, list(files_under(data))) if data.is_dir() else (data.parent, [data])
    known = (read(files, root) for read in (benchmarks.nyu, benchmarks.icvl, benchmarks.msra))
    own = (read(files, root, settings.camera) for read in (recordings.beside_each, recordings.tables))
    joints, frames = list[str](), dict[str, Frame]()
    for names, frame in chain(*known, *own):
        joints = joints or list(names)
        if list(names) != joints:
            raise DataError(f"{frame.image} has other joints than the frames before it: {', '.join(names)}.")
        if frames.setdefault(frame.name, frame).mark() != frame.mark():
            raise DataError(f"{frame.image} is labelled twice, in two ways.")
    listed = with_centres([adjusted(frame, settings) for frame in frames.values()], files, settings)
    if len({frame.split for frame in listed}) == 1:  # a test folder alone is all the data there is
        listed = [replace(frame, split=None) for frame in listed]
    is_labelled = {frame.name: bool((frame.uvd[:, 2] > 0).any()) for frame in listed}
    report("frame(s) have no labelled joint, and are left out", [name for name, own in is_labelled.items() if not own])
    if not any(is_labelled.values()):
        raise DataError(
            f"{data} holds no labelled depth frames. Beside 16-bit PNGs, give a CSV with the columns file, wrist_u, "
            "wrist_v, wrist_d and so on, and the camera."
        )
    return joints, [frame for frame in listed if is_labelled[frame.name]]


def to_predict(source: Path, settings: HandposeSettings, facts: Mapping[str, Any], *own: Path) -> list[Frame]:
    """A benchmark's frames come in its order, with its cubes and centres."""
    files, blank = list(files_under(source)) if source.is_dir() else [], np.full((len(facts["joints"]), 3), np.nan)
    known = chain(*(read(files, source) for read in (benchmarks.nyu, benchmarks.icvl, benchmarks.msra)))
    frames = [replace(frame, name=str(frame.image), uvd=blank) for _, frame in known]
    if not frames:
        paths = [path for path in files if path.name.endswith("_depth.bin")] or images_to_predict(str(source), *own)
        for path in [path for path in paths if "depth" in path.name.casefold()] or paths:
            camera = recordings.camera_of(path, settings.camera, facts["camera"])
            frames.append(Frame(str(path), path, blank, camera, facts["cube"]))
    return with_centres(
        [adjusted(frame, settings) for frame in frames], files, settings.model_copy(update={"centres": None})
    )


def adjusted(frame: Frame, settings: HandposeSettings) -> Frame:
    split = "test" if settings.test_subject and frame.group == settings.test_subject else frame.split
    camera = Camera(*settings.camera) if settings.camera else frame.camera
    return replace(frame, split=split, camera=camera, cube=settings.cube or frame.cube)


def with_centres(frames: Sequence[Frame], files: Sequence[Path], settings: HandposeSettings) -> list[Frame]:
    """From `centres`, which covers every frame in order, or from a `center_train_refined.txt` for each split."""
    frames = list(frames)
    if settings.centre in ("depth", "labels"):
        return frames
    sources: dict[Path, Sequence[int]] = {Path(settings.centres): range(len(frames))} if settings.centres else {}
    for path in () if sources else files:
        for split in ("train", "test"):
            places = (
                [n for n, frame in enumerate(frames) if frame.split == split]
                if path.name == f"center_{split}_refined.txt"
                else []
            )
            sources |= {path: places} if places else {}
    for path, own in sources.items():
        centres = [xyz for _, xyz in benchmarks.numbers_in(path, 3)]
        if len(centres) != len(own):
            raise DataError(f"{path} has {len(centres):,} centres for {len(own):,} frames. Without it: centre=depth.")
        for place, xyz in zip(own, centres, strict=True):
            frames[place] = replace(frames[place], centre=tuple(frames[place].camera.to_uvd(xyz).tolist()))
    return frames
