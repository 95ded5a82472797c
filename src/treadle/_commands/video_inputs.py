"""Finding the videos among a command's inputs, opening them, naming their outputs, and reporting their damage."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from treadle._commands.console import say
from treadle._commands.video_model import VideoModel
from treadle._formats.file_names import normalized_name
from treadle._vision.files import files_under, is_image
from treadle._vision.video.containers import is_video
from treadle._vision.video.reading import Video
from treadle.errors import DataError, SettingError, warn

_MAX_NAME_BYTES = 150
"""It leaves room for what goes before and after it, within a file name's 255."""


def videos_among(inputs: Sequence[str], *, skip_bad: bool = False) -> list[Path]:
    """Return the videos that are named, and those of folders without images. Raise if other inputs are beside them.

    A folder with images stands for those alone. With `skip_bad`, so does a list of both kinds.
    """
    videos: list[Path] = []
    others = []
    left_out = []
    for path in map(Path, inputs):
        found = videos_at(path)
        if found and not any(is_image(file) for file in _files_at(path) if not is_video(file)):
            videos += found
        else:
            others.append(path)
            left_out += found
    if videos and others:
        if skip_bad:
            return []
        raise SettingError(
            f"{videos[0]} is a video, and {others[0]} is not. Their results have other columns, so predict videos and "
            "images in two commands, each with its own --out."
        )
    if left_out:
        say(f"Left out {len(left_out):,} video(s) among the images, such as {left_out[0]}. To predict them, name them.")
    return without_repeats(videos)


def videos_at(path: Path) -> list[Path]:
    """Return a video, or those within a folder."""
    return [file for file in _files_at(path) if is_video(file)]


def without_repeats(paths: Iterable[Path]) -> list[Path]:
    distinct: dict[str, Path] = {}
    for path in paths:
        distinct.setdefault(os.path.realpath(path), path)
    return list(distinct.values())


def open_videos(paths: Sequence[Path], model: VideoModel, open_video: Callable[[Path], Video] = Video) -> list[Video]:
    """Return the videos that the model can take. Any other is an error, unless `skip_bad` is set."""
    videos = []
    problems = []
    for path in paths:
        try:
            video = open_video(path)
            model.check(video)
            videos.append(video)
        except DataError as error:
            problems.append(str(error))
    if not videos:
        raise DataError("\n".join(problems))
    if problems and not model.recipe.settings.skip_bad:
        raise DataError("\n".join([*problems, "Mend or remove those, or pass skip_bad=true to go on without them."]))
    model.recipe.report_files("video(s) cannot be used, and are skipped", problems)
    return videos


def report_damage(damage: Mapping[str, str], *, skip_bad: bool) -> None:
    """Raise a `DataError` if any video's entry is not empty, or with `skip_bad` warn. Call it after all is written."""
    if problems := [f"{video}: {text}" for video, text in damage.items() if text]:
        message = "\n".join([*problems, "The results are written, for all frames that decode."])
        if not skip_bad:
            raise DataError(f"{message} With skip_bad=true, damage is no error.")
        warn(message)


def output_names(paths: Sequence[Path]) -> list[str]:
    """Return a distinct name for each video: its stem, after its folder's name or its position if stems repeat."""
    stems = [_short(path.stem) for path in paths]
    with_folders = [_short(f"{path.absolute().parent.name}-{path.stem}") for path in paths]
    for names in (stems, with_folders):
        if max(Counter(normalized_name(name).casefold() for name in names).values()) == 1:
            return names
    return [f"{position}-{stem}" for position, stem in enumerate(stems, 1)]


def _files_at(path: Path) -> Iterable[Path]:
    return files_under(path) if path.is_dir() else [path]


def _short(name: str) -> str:
    while len(os.fsencode(name)) > _MAX_NAME_BYTES:
        name = name[:-1]
    return name
