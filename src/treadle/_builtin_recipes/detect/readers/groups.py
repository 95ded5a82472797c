"""The groups that a split keeps whole: the frames of a video, the copies that Roboflow makes, and folders."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path, PurePosixPath

from treadle.errors import DataError
from treadle.recipes.files import natural_order
from treadle.recipes.outputs import brief_list
from treadle.recipes.splits import split_named_in
from treadle.recipes.tables import label_key

from ..scene import Scene
from .folder import DataFolder

_ROBOFLOW_COPY = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))*\.rf\.[0-9a-z]{6,}", re.IGNORECASE)
_FRAME_NAMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(.+[._-](?:mp4|mov|avi|mkv|m4v|webm|mpe?g|wmv|mts))[-_#. ]+(?:t=|frame[-_ ]?)?[0-9][-_.0-9]*",
        r"(.*?(?<![a-z])frames?|.*?(?-i:[a-z]Frame))[-_ ]?[0-9]+(.*)",
        r"(.+[-_]f)[0-9]{4,}",
        r"(youtube)-[0-9]+",
        r"(.*?(?<![a-z])(?:video|vid|clip|seq|sequence|movie|mvi|gopr|g[hx])[-_ ]?[0-9][-_0-9]*?)[-_]+(?:img)?[0-9]+",
    )
]
"""Each pattern's groups are what the frames of one video share."""
_KINDS_OF_IMAGE = ("positive", "negative", "pos", "neg", "background", "bg", "empty", "null", "object")
_NUM_STRETCHES = 10
_MAIN_VIDEO_SHARE = 0.95
_MAX_SHARE_LEFT_OUT = 0.5


def with_groups(
    scenes: Sequence[Scene],
    videos: Mapping[Path, str],
    classes: Collection[str],
    folder: DataFolder,
    *,
    may_refuse: bool,
) -> list[Scene]:
    """Return the scenes with their groups, without the training frames of videos that are scored too.

    Args:
        scenes: Some have a group that the user has stated, which holds.
        videos: By an image's file, the video that its labels say it is from.
        classes: A folder that is named after one of them is no group.
        folder: The data.
        may_refuse: Whether it is an error to lose most training images. To a run that only scores, it is none.
    """
    if folder.settings.group_by == "image":
        return [replace(scene, group=None) for scene in scenes]
    places = {scene.name: _place(scene, classes, folder) for scene in scenes}
    origins = {scene.name: _origin(scene, places[scene.name], videos.get(scene.image)) for scene in scenes}
    if len(scenes) > 1 and len(set(origins.values())) == 1 and not any(scene.group for scene in scenes):
        _check_only_video(scenes, folder, may_refuse=may_refuse)
        return _in_stretches(scenes, folder)
    scenes = _without_scored_origins(scenes, origins, folder, may_refuse=may_refuse)
    if not any(scene.group for scene in scenes) and _are_sources(scenes, places):
        scenes = [replace(scene, group=places[scene.name] or None) for scene in scenes]
    stated = {origins[scene.name]: scene.group for scene in scenes if scene.group}
    sizes = Counter(origins.values())
    if not stated and max(sizes.values()) == 1:
        return list(scenes)
    scenes = [
        replace(scene, group=scene.group or stated.get(origins[scene.name], origins[scene.name])) for scene in scenes
    ]
    return scenes if stated else _with_main_video_cut(scenes, folder)


def _place(scene: Scene, classes: Collection[str], folder: DataFolder) -> str:
    """Return the folders that may tell where an image is from."""
    path = folder.root / scene.name
    splits = {parent.name for parent in path.parents[: scene.name.count("/")] if split_named_in(parent)}
    return "/".join(
        name for name in folder.telling_folders(path.parent) if name not in splits and not _is_kind(name, classes)
    )


def _is_kind(folder_name: str, classes: Collection[str]) -> bool:
    key = label_key(folder_name)
    return any(name in classes or name in _KINDS_OF_IMAGE for name in (key, key.removesuffix("s")))


def _origin(scene: Scene, place: str, video: str | None) -> str:
    """Return the video or the photo that an image was made from: as its labels say, or else by its name."""
    if video:  # a number may start anew in each folder
        return f"{place}/video {video}".lstrip("/") if video.isdecimal() or video == "video" else video
    stem = PurePosixPath(scene.name).stem
    copy = _ROBOFLOW_COPY.fullmatch(stem)
    stem = copy[1] if copy else stem
    if frame := next(filter(None, (pattern.fullmatch(stem) for pattern in _FRAME_NAMES)), None):
        return f"{place}/{''.join(frame.groups())}".lstrip("/")
    return f"{place}/{stem}".lstrip("/") if copy else scene.name


def _are_sources(scenes: Sequence[Scene], places: Mapping[str, str]) -> bool:
    """Return whether folders are groups. Those that the data's own splits cut across are kinds of image."""
    splits = defaultdict(set)
    for scene in scenes:
        splits[places[scene.name]].add(scene.split or "train")
    return len(splits) > 1 and all(len(names) == 1 for place, names in splits.items() if place)


def _scored_splits(folder: DataFolder) -> tuple[str, ...]:
    return ("test",) if folder.settings.folds else ("val", "test")  # the data's val split joins the folds


def _in_stretches(scenes: Sequence[Scene], folder: DataFolder) -> list[Scene]:
    """Return the frames of the only video in groups of neighbours. Each of the data's scored splits has its own."""
    prefixes = {split: f"{split} " for split in _scored_splits(folder)}
    keys = [(prefixes.get(scene.split or "", ""), _frame_name(scene)) for scene in scenes]
    groups = {}
    for prefix in ("", *prefixes.values()):
        frames = sorted({frame for own, frame in keys if own == prefix}, key=natural_order)
        for index, frame in enumerate(frames):
            groups[prefix, frame] = f"{prefix}stretch {index * _NUM_STRETCHES // len(frames) + 1}"
    return [replace(scene, group=groups[key]) for scene, key in zip(scenes, keys, strict=True)]


def _with_main_video_cut(scenes: Sequence[Scene], folder: DataFolder) -> list[Scene]:
    """Cut a video into stretches if the other images are too few to be the val split."""
    training = [scene for scene in scenes if scene.split in (None, "train")]
    video, count = max(Counter(scene.group for scene in training).items(), key=itemgetter(1), default=(None, 0))
    if (
        count < _NUM_STRETCHES
        or count <= _MAIN_VIDEO_SHARE * len(training)
        or any(scene.split == "val" for scene in scenes)
    ):
        return list(scenes)
    folder.add_finding(f"Nearly all training images are from {video}, so val has stretches of it, and may score high.")
    cut = {scene.name: scene for scene in _in_stretches([one for one in training if one.group == video], folder)}
    return [cut.get(scene.name, scene) for scene in scenes]


def _frame_name(scene: Scene) -> str:
    return _ROBOFLOW_COPY.sub(r"\1", PurePosixPath(scene.name).stem)


def _check_only_video(scenes: Sequence[Scene], folder: DataFolder, *, may_refuse: bool) -> None:
    """Refuse splits that were drawn frame by frame. A whole stretch has training frames only at its ends."""
    scored = [scene for scene in scenes if scene.split in _scored_splits(folder)]
    training = [scene for scene in scenes if scene.split not in _scored_splits(folder)]
    if len({scene.image.name for scene in scored} & {scene.image.name for scene in training}) > len(scored) / 2:
        return  # each split has a video of its own, whose numbers start anew
    times = {frame: time for time, frame in enumerate(sorted(set(map(_frame_name, scenes)), key=natural_order))}
    beside_training = {times[_frame_name(scene)] + step for scene in training for step in (-1, 0, 1)}
    num_beside = sum(times[_frame_name(scene)] in beside_training for scene in scored)
    if may_refuse and not folder.settings.shared_groups and num_beside > max(2, len(scored) / 2):
        raise DataError(
            f"All the images are from one video, and {num_beside:,} of the {len(scored):,} scored frames are next to "
            "a training frame, so the scores would be too high. Give named_splits=false to hold out whole stretches "
            "of it, or shared_groups=true if that is the score you want."
        )
    folder.add_finding("All the images are from one video, so the scores may not hold for other videos.")


def _without_scored_origins(
    scenes: Sequence[Scene], origins: Mapping[str, str], folder: DataFolder, *, may_refuse: bool
) -> Sequence[Scene]:
    if folder.settings.shared_groups:
        return scenes
    scored_splits = _scored_splits(folder)
    scored = {origins[scene.name] for scene in scenes if scene.split in scored_splits}
    training = [scene.name for scene in scenes if scene.split not in scored_splits]
    leaking = {name for name in training if origins[name] in scored}
    if not leaking:
        return scenes
    shared = sorted({origins[name] for name in leaking})
    text = (
        f"{len(leaking):,} of the {len(training):,} training images are from {len(shared):,} video(s) or photo(s) "
        f"that are scored too ({brief_list(shared, 3)})"
    )
    if may_refuse and len(leaking) > _MAX_SHARE_LEFT_OUT * len(training):
        raise DataError(
            f"{text}, so the scores would not hold for new ones. Give named_splits=false to split the data anew by "
            "video, or shared_groups=true if that is the score you want."
        )
    folder.add_finding(f"{text}, and are left out. shared_groups=true keeps them.")
    return [scene for scene in scenes if scene.name not in leaking]
