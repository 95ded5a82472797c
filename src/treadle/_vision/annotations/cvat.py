"""Reading CVAT's XML, for images or for video."""

import math
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from treadle._vision.annotations.entries import (
    colour_of,
    entry_errors,
    image_name,
    is_true,
    stated_size,
    text_of,
    whole_number,
)
from treadle._vision.annotations.geometry import (
    Geometry,
    RunLengths,
    box_around,
    checked_numbers,
    checked_points,
    ellipse,
    polygons_through,
)
from treadle._vision.annotations.shapes import AnnotatedImage, Annotations, Shape
from treadle.errors import DataError

MAX_FRAMES = 1_000_000

_FRAME_NAME = re.compile(r"frame_([0-9]{6,9})(\.\w+)?")


def read_cvat(path: Path, root: Element) -> Annotations:
    """Return the file's images. A video's frames are named as CVAT exports them."""
    annotations = Annotations(path, "CVAT")
    for label in root.iterfind("meta//labels/label"):
        name = text_of(label.findtext("name"))
        colour = colour_of(label.findtext("color"))
        if name and colour:
            annotations.colours[name] = colour
    tasks = root.findall("meta/task") + root.findall("meta/job") + root.findall("meta/project/tasks/task")
    videos = {task.findtext("id"): _video_of(task) for task in tasks if task.findtext("mode") == "interpolation"}
    is_project = root.find("meta/project") is not None
    for number, element in enumerate(root.iterfind("image"), 1):
        with entry_errors(path, f"image {number}"):
            size = stated_size(element.get("width"), element.get("height"))
            image = AnnotatedImage(image_name(element.attrib["name"]), size, subset=element.get("subset"))
            if is_project:
                image = replace(image, video=videos.get(element.get("task_id")))
            elif videos and (frame := _FRAME_NAME.fullmatch(image.name)):
                image = replace(image, video=_video_of(tasks[0]), frame=int(frame[1]))
            for child in element:
                _add_shape(child, child.get("label"), image, annotations)
            annotations.images.append(image)
    _add_tracks(root, annotations)
    return annotations


def _video_of(task: Element) -> str:
    return text_of(task.findtext("source")) or text_of(task.findtext("name")) or "video"


def _add_tracks(root: Element, annotations: Annotations) -> None:
    """Add the frames that the tracks pass through. CVAT writes out every frame between two key frames."""
    frames: dict[int, AnnotatedImage] = {}
    tracks = root.findall("track")
    video = text_of(root.findtext("meta//source")) or text_of(root.findtext("meta/task/name")) or "video"
    for number, track in enumerate(tracks, 1):
        with entry_errors(annotations.path, f"track {number}"):
            if track.get("task_id") != tracks[0].get("task_id"):
                raise ValueError("the tracks are from several videos. Export the project as CVAT for images")
            size = stated_size(root.findtext("meta//original_size/width"), root.findtext("meta//original_size/height"))
            for child in track:
                frame = whole_number(child.attrib["frame"])
                image = AnnotatedImage(f"frame_{frame:06d}", size, subset=track.get("subset"), video=video, frame=frame)
                image = frames.setdefault(frame, image)
                if not is_true(child.get("outside")):
                    _add_shape(child, track.get("label"), image, annotations)
    frames |= _empty_frames(frames, annotations.path)
    annotations.images.extend(frames[frame] for frame in sorted(frames))


def _empty_frames(frames: dict[int, AnnotatedImage], path: Path) -> dict[int, AnnotatedImage]:
    """Return the frames from the end of all tracks to the start of the next. A task may skip frames evenly.

    A frame that is missing within a track was deleted, and its objects are still there.
    """
    numbers = sorted(frames)
    step = math.gcd(*(number - numbers[0] for number in numbers))
    if step and (numbers[-1] - numbers[0]) // step > MAX_FRAMES:
        raise DataError(f"{path}: its tracks span over {MAX_FRAMES:,} frames. Export it in parts.")
    return {
        number: replace(frames[last], name=f"frame_{number:06d}", shapes=[], frame=number)
        for last, following in pairwise(numbers)
        if not frames[last].shapes
        for number in range(last + step, following, step)
    }


def _add_shape(element: Element, label: str | None, image: AnnotatedImage, annotations: Annotations) -> None:
    if parts := _parts(element):
        image.shapes.append(Shape(text_of(label), parts, z_order=whole_number(element.get("z_order") or 0)))
    elif element.tag != "tag":
        annotations.left_out["points and lines"] += 1


def _parts(element: Element) -> tuple[Geometry, ...]:
    def numbers(*keys: str) -> np.ndarray:
        return checked_numbers([element.attrib[key] for key in keys])

    degrees = float(checked_numbers(element.get("rotation") or 0))
    if element.tag == "polygon":
        pairs = [pair.split(",") for pair in element.attrib["points"].split(";") if pair.strip()]
        return polygons_through(checked_points(pairs))
    if element.tag == "box":
        return (box_around(numbers("xtl", "ytl", "xbr", "ybr").reshape(2, 2), degrees),)
    if element.tag == "ellipse":
        return (ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees),)
    if element.tag == "mask":
        left, top, width, height = map(whole_number, numbers("left", "top", "width", "height"))
        counts = checked_numbers(element.attrib["rle"].split(",")).astype(np.int64)
        return (RunLengths(counts, (width, height), (left, top)),)
    return ()
