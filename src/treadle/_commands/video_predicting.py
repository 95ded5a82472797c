"""`treadle predict` for videos: a stretch of frames at a time, so that memory stays flat and a kill loses little."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from treadle import _recipes
from treadle._commands import predicting
from treadle._commands.config import Config
from treadle._commands.console import say
from treadle._commands.stored import StoredRun
from treadle._commands.video_inputs import open_videos, report_damage, videos_among
from treadle._commands.video_model import VideoModel, stretches
from treadle._commands.video_outputs import VideoOutputs
from treadle._distributed.devices import find_device, join_world
from treadle._distributed.world import World
from treadle._formats.tables import text_encoding
from treadle._recipes.image.settings import FileSettings
from treadle._run.staging import StagedOutput
from treadle._vision.video.containers import require_pyav
from treadle._vision.video.reading import Frame, Video
from treadle.errors import SettingError


def predict_videos_or_files(
    run: StoredRun, config: Config, inputs: Sequence[str], out: Path | None, *, every: int, draws: bool
) -> None:
    """Predict the inputs as videos if they are, and if the run's recipe takes videos. Else predict them as files."""
    inputs = predicting.without_earlier_outputs(inputs)
    paths = []
    takes_videos = getattr(_recipes.recipe_class(config.recipe), "VideoPredictor", None)
    if takes_videos and isinstance(config.settings, FileSettings):
        paths = videos_among(inputs, skip_bad=config.settings.skip_bad)
    if paths:
        require_pyav(f"Reading {paths[0]}")
        _predict_videos(VideoModel(run, config), paths, out or run.outputs / "predictions", every, draws=draws)
    elif every > 1 or draws:
        raise SettingError(f"--every and --video are for videos, and this {config.recipe} run finds none to predict.")
    else:
        predicting.predict(run, config, inputs, out)


def _predict_videos(model: VideoModel, paths: Sequence[Path], out: Path, every: int, *, draws: bool) -> None:
    settings = model.job.settings
    world = join_world(find_device(settings.device))
    outputs = VideoOutputs(model.predictor, paths, out, draws=draws)
    with text_encoding(settings.encoding), closing(StagedOutput(*outputs.destination)) as staging:
        world.on_main(partial(staging.require_room, outputs.files))
        say(f"Predicting with the {model.description}.")
        model.predictor.prepare(model.predict_dataset)
        videos = open_videos(paths, model)

        def begin() -> list[int]:
            sources = [version("av"), every, outputs.files, *(video.path for video in videos)]
            staging.begin(model.identity([*sources, *model.predictor.sources()]))
            if staging.samples_done:
                say(f"Resuming after {staging.samples_done:,} frames.")
            elif not staging.position:
                staging.append(outputs.headers(), 0, [0, 0])
            return staging.position

        first_video, start = world.on_main(begin)
        for number in range(first_video, len(videos)):
            _VideoPass(videos[number], number, every, outputs, staging).run(model, world, start)
            start = 0
        if world.is_main:
            staging.publish()
            say(outputs.summary())
        world.on_main(lambda: report_damage(outputs.damage(), skip_bad=model.recipe.settings.skip_bad))


class _VideoPass:
    """Predicts one video. The staged position is the video's number, and that of the first frame that is not done."""

    def __init__(self, video: Video, number: int, every: int, outputs: VideoOutputs, staging: StagedOutput) -> None:
        self._video = video
        self._number = number
        self._every = every
        self._outputs = outputs
        self._staging = staging
        self._progress = predicting.ProgressMessages()

    def run(self, model: VideoModel, world: World, start: int) -> None:
        for frames in stretches(self._video, model.job.settings.batch_size, start, self._every):
            world.on_main(partial(self._save, frames, model.predict(self._video, frames)))
        world.on_main(self._end)

    def _save(self, frames: Sequence[Frame], predictions: Sequence[Any]) -> None:
        staging = self._staging
        last = frames[-1]
        additions = self._outputs.stretch(self._video, frames, predictions)
        staging.append(additions, staging.samples_done + len(frames), [self._number, last.index + self._every])
        self._progress.say(f"{self._video.path} is saved up to {last.seconds:,.0f} s, in {staging.path}")

    def _end(self) -> None:
        staging = self._staging
        num_frames = staging.position[1] // self._every
        additions = self._outputs.end_video(self._video, num_frames, staging)
        staging.append(additions, staging.samples_done, [self._number + 1, 0])
