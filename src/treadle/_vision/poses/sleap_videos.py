"""The videos of a SLEAP file: video files, lists of images, and frames that are stored in HDF5."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle._vision.files import is_image, name_within
from treadle._vision.poses.hdf5 import member, read_array, text
from treadle._vision.poses.labels import Locate, PoseFrame
from treadle._vision.poses.stored_frames import HDF5_SUFFIXES, stored_frame_path
from treadle._vision.video.containers import is_video
from treadle._vision.video.frame_paths import frame_path

if TYPE_CHECKING:
    import h5py

_THIS_FILE = "."
_ARRAY_IN_PACKAGE = re.compile(r"video([0-9]+)/video")


@dataclass(frozen=True)
class SleapVideo:
    """Two entries with the same frames are equal."""

    name: str
    first_image: Path
    image_of: Callable[[int], Path] = field(compare=False)
    root: Path = field(compare=False)
    size: tuple[int, int] | None = field(default=None, compare=False)

    def frame(self, number: int) -> PoseFrame:
        """Return a frame without any animals."""
        image = self.image_of(number)
        return PoseFrame(name_within(image, self.root), image, self.name, number, [], size=self.size)


def read_videos(path: Path, file: "h5py.File", ids: set[int], root: Path, locate: Locate) -> dict[int, SleapVideo]:
    """Return the videos by the `ids` that frames have: their positions, or else their numbers in a package."""
    array = member(file, "videos_json")
    entries = [] if array is None else [json.loads(row) for row in read_array(path, array)]
    backends = [{"filename": entry.get("filename"), **entry["backend"]} for entry in entries]
    written_names: dict[Path, str] = {}

    def locate_once(written: str) -> Path:
        name = written.replace("\\", "/")
        found = locate(name)
        first = written_names.setdefault(found, name)
        if not (f"/{first}".endswith(f"/{name}") or f"/{name}".endswith(f"/{first}")):
            raise ValueError(f"{first} and {name} have moved, and {found} may be either. Keep their folders apart")
        return found

    videos = [_read_video(path, file, backend, root, locate_once) for backend in backends]
    by_id = dict(enumerate(videos))
    if ids != set(by_id):
        for backend, video in zip(backends, videos, strict=True):
            if match := _ARRAY_IN_PACKAGE.fullmatch(backend.get("dataset") or ""):
                by_id[int(match[1])] = video
    return by_id


def _read_video(path: Path, file: "h5py.File", backend: Mapping[str, Any], root: Path, locate: Locate) -> SleapVideo:
    if names := backend.get("filenames"):
        first = locate(names[0])
        return SleapVideo(name_within(first.parent, root), first, lambda number: locate(names[number]), root)
    is_embedded = backend["filename"] == _THIS_FILE
    source = path if is_embedded else locate(backend["filename"])
    name = name_within(source, root)
    size = None
    if is_embedded or source.suffix.lower() in HDF5_SUFFIXES:
        array = backend["dataset"]
        name = (is_embedded and _source_name(path, file, array)) or f"{name}/{array}"
        is_transposed = backend.get("input_format") == "channels_first"
        image_of = partial(stored_frame_path, source, array, is_transposed=is_transposed)
    elif not is_video(source):
        return SleapVideo(name, source, partial(_lone_image, source), root)
    else:
        image_of = partial(frame_path, source)
        if shape := backend.get("shape"):
            size = int(shape[2]), int(shape[1])
    return SleapVideo(name, image_of(0), image_of, root, size)


def _lone_image(source: Path, number: int) -> Path:
    if number or not is_image(source):
        raise ValueError(f"its video {source} is of a kind that is not read. Export a package with the frames in it")
    return source


def _source_name(path: Path, file: "h5py.File", array: str) -> str | None:
    """Return the video that embedded frames were taken from. Other packages may have frames of it too."""
    name = f"{array.removesuffix('/video')}/source_video"
    group = member(file, name)
    if group is None:
        return None
    long_entry = member(file, f"{name}/json")
    entry = group.attrs["json"] if long_entry is None else read_array(path, long_entry)
    source = json.loads(text(entry))["backend"].get("filename")
    return source.replace("\\", "/") if isinstance(source, str) and source != _THIS_FILE else None
