"""COCO's and MPII's JSON files."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from treadle._formats.labels import is_unknown_identity
from treadle._formats.tables import read_text
from treadle._formats.unpacking import read_mat
from treadle._recipes.keypoints import joints
from treadle._recipes.keypoints.figure import Figure, Labels, Locate, box_of, points_of
from treadle.errors import DataError

_VIDEO_KEYS = ("video_id", "vid_id")
_VISIBLE, _LARGEST_FLAG = 2, 3


def load_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise DataError(f"{path} is nested too deeply, or holds a number too long to read.") from None


def read_json(path: Path, locate: Locate) -> list[Labels]:
    """Nothing for a file of another kind, such as a detector's boxes."""
    content = load_json(path)
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        return _coco(path, content, locate)
    if isinstance(content, list) and content and isinstance(content[0], dict) and "center" in content[0]:
        return [_mpii(path, content, locate)] if "image" in content[0] else []
    return []


def is_detections(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(item, dict) and "image_id" in item for item in content[:1])


@contextmanager
def entry(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DataError(f"{path}, {what}: it has no {error}.") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise DataError(f"{path}, {what}: {str(error).rstrip('.')}.") from None


def _coco(path: Path, content: dict[str, Any], locate: Locate) -> list[Labels]:
    images, kinds, unposed = dict[str, Any](), {}, set()
    with entry(path, "videos"):
        videos = {
            _id(video["id"]): video.get("name") or video.get("file_name") for video in content.get("videos") or ()
        }
    with entry(path, "images"):
        for number, image in enumerate(content["images"], 1):
            with entry(path, f"image {number}"):
                width, height = (int(float(image.get(side) or 0)) for side in ("width", "height"))
                size = (width, height) if width and height else None
                found = image["file_name"], locate(image["file_name"]), size, image["id"], _video(image, videos)
                if (earlier := images.setdefault(_id(image["id"]), found))[0] != found[0]:
                    raise ValueError(f"its id, {image['id']!r}, is that of {earlier[0]} too")
    with entry(path, "categories"):
        for category in content.get("categories") or ():
            names = [str(name) for name in category.get("keypoints") or ()]
            pairs = [(int(float(one)), int(float(other))) for one, other in category.get("skeleton") or ()]
            first = min([1, *map(min, pairs)])  # COCO counts from 1, and some tools from 0
            limbs = [(one - first, other - first) for one, other in pairs]
            if names:
                limbs = [limb for limb in limbs if max(limb) < len(names)]
                called = [_id(category[key]) for key in ("name", "id") if category.get(key) not in (None, "")]
                kinds[_id(category["id"])] = Labels(names, limbs, [], "coco", called)
            else:
                unposed.add(_id(category["id"]))
        annotations = list(content["annotations"])
        if not kinds and (posed := [own for own in annotations if own.get("keypoints")]):  # the joints have no names
            kinds[""], unposed = unnamed(len(posed[0]["keypoints"]) // 3, "coco"), set()
    for number, own in enumerate(annotations if kinds else (), 1):
        with entry(path, f"annotation {number}"):
            category = own.get("category_id", 1)
            if _id(category) in unposed:
                continue
            labels = kinds.get(_id(category)) or (next(iter(kinds.values())) if len(kinds) == 1 else None)
            if labels is None or _id(own["image_id"]) not in images:
                key = "category_id" if labels is None else "image_id"
                raise ValueError(f"its {key}, {own.get(key)!r}, is not listed in the file")
            count = len(labels.joints)
            numbers = np.array(own.get("keypoints") or [0] * 3 * count, np.float64)
            if numbers.size != 3 * count:
                raise ValueError(f"it has {numbers.size} numbers as keypoints, and {count} joints need {3 * count}")
            triples = numbers.reshape(count, 3)
            if "" in kinds and (triples[:, 2] > _LARGEST_FLAG).any():
                raise ValueError("its keypoints are not x, y and a flag of 0, 1 or 2 for each joint")
            name, image, size, image_id, video = images[_id(own["image_id"])]
            figure = Figure(
                name,
                image,
                points_of(triples[:, :2], count, triples[:, 2] > 0),
                box_of(*_four(own["bbox"], "bbox")) if own.get("bbox") else None,
                visible=tuple((triples[:, 2] == _VISIBLE).tolist()),
                file_joints=None if "" in kinds else labels.joints,
                group=video,
                area=float(own.get("area") or 0) or None,
                stated_size=size,
                image_id=image_id,
                category_id=category,
                is_crowd=bool(float(own.get("iscrowd") or 0)),
            )
            labels.figures.append(figure)
    return list(kinds.values())


def _video(image: dict[str, Any], names: dict[str, Any]) -> str | None:
    """As PoseTrack and other sets of videos name it. Each file may number its videos anew, so a name is preferred."""
    number = next((_id(image[key]) for key in _VIDEO_KEYS if image.get(key) is not None), "")
    if is_unknown_identity(number) or number == "-1":
        return None
    folder = image["file_name"].replace("\\", "/").rpartition("/")[0]
    return str(names.get(number) or f"{folder} video {number}".lstrip())


def unnamed(count: int, format: str) -> Labels:
    """Joints known only by their number."""
    known = {17: (joints.COCO, joints.COCO_LIMBS), 16: (joints.MPII, joints.MPII_LIMBS)}
    names, limbs = known.get(count, ([f"joint_{number}" for number in range(count)], []))
    return Labels(names, limbs, [], f"{format}, unnamed")


def _mpii(path: Path, people: list[Any], locate: Locate) -> Labels:
    with entry(path, "person 1"):
        labels = unnamed(len(people[0].get("joints") or joints.MPII), "mpii")
    heads, count = _head_sizes(path, len(people)), len(labels.joints)
    for number, own in enumerate(people):
        with entry(path, f"person {number + 1}"):
            (x, y), side = np.array(own["center"], float) - 1, 200 * float(own["scale"])  # MPII counts pixels from 1
            if not math.isfinite(x + y + side):
                raise ValueError("its center or its scale is no number")
            places = np.array(own.get("joints") or [[0, 0]] * count, np.float64)
            if places.shape != (count, 2):
                raise ValueError(f"its joints are not {count} pairs of numbers")
            is_labelled = np.array(own.get("joints_vis", places[:, 0]), float).reshape(count) > 0
            points, box = points_of(places - 1, count, is_labelled), box_of(x - side / 2, y - side / 2, side, side)
            labels.figures.append(Figure(own["image"], locate(own["image"]), points, box, head=heads[number]))
    return labels


def _head_sizes(path: Path, count: int) -> list[float]:
    """`gt_valid.mat` lists the people of `valid.json` in the same order."""
    beside = [file for file in sorted(path.parent.glob("*.mat")) if "gt_val" in file.name.casefold()]
    if not beside or "val" not in path.stem.casefold().replace("trainval", ""):
        return [math.nan] * count
    corners = read_mat(beside[0], "headboxes_src")
    if corners.shape[:2] != (2, 2):
        raise DataError(f"{beside[0]}: headboxes_src has the shape {corners.shape}, not 2 x 2 x people.")
    corners = corners.reshape(2, 2, -1)
    if corners.shape[2] != count:
        raise DataError(f"{beside[0]} has {corners.shape[2]} head boxes, but {path} lists {count} people.")
    return np.linalg.norm(corners[1] - corners[0], axis=0).tolist()


def _id(value: Any) -> str:
    """`7`, `"7"` and `7.0` are one."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _four(values: Any, key: str) -> Any:
    if len(values) != 4:
        raise ValueError(f"its {key} is not four numbers")
    return values
