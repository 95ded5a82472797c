"""Reading keypoint labels from COCO's and MPII's JSON files."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.recipes.tables import is_unknown_identity, read_mat, read_text

from . import joints
from .figure import Figure, KeypointLabels, Locate, box_of, points_of

_VIDEO_KEYS = ("video_id", "vid_id")
_VISIBLE = 2
_LARGEST_FLAG = 3
_UNNAMED = ""
"""The id of the one category of a file whose joints have no names."""

_JsonObject = dict[str, Any]


class _CocoImage(NamedTuple):
    name: str
    path: Path
    size: tuple[int, int] | None
    id: int | str
    video: str | None


def load_json(path: Path) -> Any:
    """Return a JSON file's content. Raise a `DataError` that says where it is broken."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise DataError(f"{path} is nested too deeply, or holds a number too long to read.") from None


def read_json(path: Path, locate: Locate) -> list[KeypointLabels]:
    """Return a file's labels by category, or nothing for a file of another format, such as a detector's boxes."""
    content = load_json(path)
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        return _read_coco(path, content, locate)
    if isinstance(content, list) and content and isinstance(content[0], dict) and "center" in content[0]:
        return [_read_mpii(path, content, locate)] if "image" in content[0] else []
    return []


def is_detections(content: object) -> bool:
    """Return whether a file's content is a detector's boxes, in COCO's format for results."""
    return isinstance(content, list) and all(isinstance(item, dict) and "image_id" in item for item in content[:1])


@contextmanager
def json_entry_errors(path: Path, what: str) -> Iterator[None]:
    """Turn an error in reading one entry of a JSON file into a `DataError` that names the entry."""
    try:
        yield
    except KeyError as error:
        raise DataError(f"{path}, {what}: it has no {error}.") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise DataError(f"{path}, {what}: {str(error).rstrip('.')}.") from None


def _read_coco(path: Path, content: _JsonObject, locate: Locate) -> list[KeypointLabels]:
    images = _coco_images(path, content, locate)
    with json_entry_errors(path, "categories"):
        categories, ids_without_joints = _coco_categories(content)
        annotations = list(content["annotations"])
        if not categories and (posed := [annotation for annotation in annotations if annotation.get("keypoints")]):
            categories[_UNNAMED] = unnamed_labels(len(posed[0]["keypoints"]) // 3, "coco")
            ids_without_joints = set()
    if not categories:
        return []
    for number, annotation in enumerate(annotations, 1):
        with json_entry_errors(path, f"annotation {number}"):
            if isinstance(annotation.get("category_id"), (list, dict)):
                raise ValueError("its category_id must be one number or name")
            category_id = _id(annotation.get("category_id", 1))
            if category_id in ids_without_joints:
                continue
            labels = next(iter(categories.values())) if len(categories) == 1 else categories.get(category_id)
            if labels is None or _id(annotation["image_id"]) not in images:
                key = "category_id" if labels is None else "image_id"
                raise ValueError(f"its {key}, {annotation.get(key)!r}, is not listed in the file")
            image = images[_id(annotation["image_id"])]
            labels.figures.append(_coco_figure(annotation, image, labels.joints, has_names=_UNNAMED not in categories))
    return list(categories.values())


def _coco_images(path: Path, content: _JsonObject, locate: Locate) -> dict[str, _CocoImage]:
    """Return the images by their ids."""
    with json_entry_errors(path, "videos"):
        videos = content.get("videos") or ()
        video_names = {_id(video["id"]): video.get("name") or video.get("file_name") for video in videos}
    images: dict[str, _CocoImage] = {}
    with json_entry_errors(path, "images"):
        for number, item in enumerate(content["images"], 1):
            with json_entry_errors(path, f"image {number}"):
                width, height = (int(float(item.get(side) or 0)) for side in ("width", "height"))
                size = (width, height) if width and height else None
                name = item["file_name"]
                image = _CocoImage(name, locate(name), size, item["id"], _video(item, video_names))
                earlier = images.setdefault(_id(image.id), image)
                if earlier.name != image.name:
                    raise ValueError(f"its id, {image.id!r}, is that of {earlier.name} too")
    return images


def _coco_categories(content: _JsonObject) -> tuple[dict[str, KeypointLabels], set[str]]:
    """Return the categories that have joints by their ids, as yet without figures, and the ids of the others."""
    categories = {}
    ids_without_joints = set()
    for category in content.get("categories") or ():
        joint_names = [str(name) for name in category.get("keypoints") or ()]
        skeleton = [(int(float(start)), int(float(end))) for start, end in category.get("skeleton") or ()]
        if not joint_names:
            ids_without_joints.add(_id(category["id"]))
            continue
        first = min([1, *map(min, skeleton)])  # COCO counts from 1, and some tools from 0
        limbs = [(start - first, end - first) for start, end in skeleton]
        limbs = [limb for limb in limbs if max(limb) < len(joint_names)]
        name_and_id = [_id(category[key]) for key in ("name", "id") if category.get(key) not in (None, "")]
        categories[_id(category["id"])] = KeypointLabels(joint_names, limbs, [], "coco", name_and_id)
    return categories, ids_without_joints


def _coco_figure(annotation: _JsonObject, image: _CocoImage, joint_names: Sequence[str], *, has_names: bool) -> Figure:
    count = len(joint_names)
    numbers = np.array(annotation.get("keypoints") or [0] * 3 * count, np.float64)
    if numbers.size != 3 * count:
        raise ValueError(f"it has {numbers.size} numbers as keypoints, and {count} joints need {3 * count}")
    triples = numbers.reshape(count, 3)
    flags = triples[:, 2]
    if not has_names and (flags > _LARGEST_FLAG).any():
        raise ValueError("its keypoints are not x, y and a flag of 0, 1 or 2 for each joint")
    box = annotation.get("bbox")
    if box and len(box) != 4:
        raise ValueError("its bbox is not four numbers")
    return Figure(
        image.name,
        image.path,
        points_of(triples[:, :2], count, flags > 0),
        box_of(*box) if box else None,
        visible=tuple((flags == _VISIBLE).tolist()),
        file_joints=joint_names if has_names else None,
        group=image.video,
        area=float(annotation.get("area") or 0) or None,
        stated_size=image.size,
        image_id=image.id,
        category_id=annotation.get("category_id", 1),
        is_crowd=bool(float(annotation.get("iscrowd") or 0)),
    )


def _video(image: _JsonObject, names: _JsonObject) -> str | None:
    """Return an image's video, as PoseTrack and others give it. Each file may number anew, so names come first."""
    number = next((_id(image[key]) for key in _VIDEO_KEYS if image.get(key) is not None), "")
    if is_unknown_identity(number) or number == "-1":
        return None
    folder = image["file_name"].replace("\\", "/").rpartition("/")[0]
    return str(names.get(number) or f"{folder} video {number}".lstrip())


def unnamed_labels(count: int, format: str) -> KeypointLabels:
    """Return empty labels for joints that have no names. 17 are taken for COCO's, and 16 for MPII's."""
    known = {17: (joints.COCO, joints.COCO_LIMBS), 16: (joints.MPII, joints.MPII_LIMBS)}
    names, limbs = known.get(count, ([f"joint_{number}" for number in range(count)], []))
    return KeypointLabels(names, limbs, [], f"{format}, unnamed")


def _read_mpii(path: Path, people: Sequence[_JsonObject], locate: Locate) -> KeypointLabels:
    with json_entry_errors(path, "person 1"):
        labels = unnamed_labels(len(people[0].get("joints") or joints.MPII), "mpii")
    head_sizes = _head_sizes(path, len(people))
    count = len(labels.joints)
    for index, person in enumerate(people):
        with json_entry_errors(path, f"person {index + 1}"):
            x, y = np.array(person["center"], float) - 1  # MPII counts pixels from 1
            side = 200 * float(person["scale"])
            if not math.isfinite(x + y + side):
                raise ValueError("its center or its scale is no number")
            positions = np.array(person.get("joints") or [[0, 0]] * count, np.float64)
            if positions.shape != (count, 2):
                raise ValueError(f"its joints are not {count} pairs of numbers")
            is_labelled = np.array(person.get("joints_vis", positions[:, 0]), float).reshape(count) > 0
            points = points_of(positions - 1, count, is_labelled)
            box = box_of(x - side / 2, y - side / 2, side, side)
            labels.figures.append(Figure(person["image"], locate(person["image"]), points, box, head=head_sizes[index]))
    return labels


def _head_sizes(path: Path, count: int) -> list[float]:
    """Return the diagonals of the head boxes in a `gt_valid.mat`, which lists `valid.json`'s people in order."""
    mat_files = [file for file in sorted(path.parent.glob("*.mat")) if "gt_val" in file.name.casefold()]
    if not mat_files or "val" not in path.stem.casefold().replace("trainval", ""):
        return [math.nan] * count
    corners = read_mat(mat_files[0], "headboxes_src")
    if corners.shape[:2] != (2, 2):
        raise DataError(f"{mat_files[0]}: headboxes_src has the shape {corners.shape}, not 2 x 2 x people.")
    corners = corners.reshape(2, 2, -1)
    if corners.shape[2] != count:
        raise DataError(f"{mat_files[0]} has {corners.shape[2]} head boxes, but {path} lists {count} people.")
    return np.linalg.norm(corners[1] - corners[0], axis=0).tolist()


def _id(value: object) -> str:
    """Return an id as text, so that `7`, `"7"` and `7.0` are one."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
