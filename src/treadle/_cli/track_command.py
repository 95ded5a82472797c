"""The command `track`."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from treadle._cli.arguments import OpenedRun, open_to_use
from treadle._output import guard_stream
from treadle._run.files import require_local, to_json
from treadle._urls import as_url
from treadle.errors import SettingError, is_launched

if TYPE_CHECKING:
    from treadle._commands.video_model import VideoModel

app = typer.Typer()

_DEFAULT_FOLDER = "tracks"


@app.command()
def track(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A detect run, or a MOT file of detections.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="VIDEO key=value", help="Videos, folders of videos or frames, and settings."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="By default RUN/tracks.")] = None,
    subjects: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=100_000, help="How many there are. No more ids are given.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="NAME", help="Only this class. It may be repeated.")
    ] = None,
    keypoints: Annotated[Path | None, typer.Option(metavar="RUN", help="A run that gives each one's pose.")] = None,
    reid: Annotated[Path | None, typer.Option(metavar="RUN", help="A run that tells them apart by looks.")] = None,
    fps: Annotated[
        float | None, typer.Option(metavar="RATE", min=1e-6, max=1e6, help="The frames a second of a folder of frames.")
    ] = None,
    draws: Annotated[bool, typer.Option("--video", help="Also write a video of the results.")] = False,
    truths: Annotated[
        list[Path] | None,
        typer.Option("--truth", metavar="FILE", help="Score against these tracks, MOT or SLEAP. One for each video."),
    ] = None,
    unlabelled: Annotated[
        Literal["skip", "empty"] | None,
        typer.Option(help="Leave out the frames that the truth lacks, or count tracks in them as false."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")] = False,
) -> None:
    """Follow what a detect run finds in videos, and give each subject an id."""
    from treadle._commands.config import split_arguments
    from treadle._recipes.core.destinations import folder_only

    require_local(out, "--out")
    inputs, overrides = split_arguments(arguments or [])
    if is_launched() or overrides.get("devices", 1) != 1:
        raise SettingError("track runs in one process. For several devices, give each command some of the videos.")
    detect = None if _is_detections(run) else _open(run, "detect", arguments, "RUN")
    if not inputs and (detect or keypoints or reid or draws):
        raise SettingError("Name the video to track.")
    device = [f"device={overrides['device']}"] if "device" in overrides else []
    keypoints_run = _open(keypoints, "keypoints", device, "--keypoints") if keypoints else None
    reid_run = _open(reid, "reid", device, "--reid") if reid else None
    out = folder_only(out or (detect.stored.outputs if detect else Path()) / _DEFAULT_FOLDER).folder
    from treadle._commands import tracking
    from treadle._commands.tracking_detectors import FileDetector

    options = tracking.TrackOptions(out, subjects, classes or [], truths or [], unlabelled, draws, fps)
    stdout = sys.stdout
    if as_json:
        guard_stream(stdout).waits_for_reader = True

    def show(results: Mapping[str, float]) -> None:
        if as_json:
            print(to_json(results), file=stdout, flush=True)

    with redirect_stdout(sys.stderr if as_json else stdout):
        source = _load(detect) or FileDetector(run, overrides)
        follower = tracking.Follower(source, _load(keypoints_run), _load(reid_run), options)
        tracking.track(follower, inputs, options, show)


def _is_detections(path: Path) -> bool:
    from treadle._vision.video.containers import is_video

    if as_url(path):
        return False
    if is_video(path):
        raise SettingError(f"{path} is a video. The run comes first: treadle track RUN VIDEO")
    return path.is_file()


def _open(run: Path, recipe: str, arguments: list[str] | None, role: str) -> OpenedRun:
    """Open a run of this recipe, or of a user's subclass of it."""
    from treadle import _recipes

    opened = open_to_use(run, arguments)
    name = opened.config.recipe
    own_class = _recipes.USER_RECIPES.get(name)
    if name != recipe and not (own_class and issubclass(own_class, _recipes.recipe_class(recipe))):
        raise SettingError(f"{run} is a {name} run, and {role} must be a {recipe} run.")
    return opened


def _load(run: OpenedRun | None) -> "VideoModel | None":
    from treadle._commands.video_model import VideoModel

    return VideoModel(run.stored, run.config) if run else None
