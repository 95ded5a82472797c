"""Running an image run on a video, a stretch of frames at a time: on whole frames, or on boxes within them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle._commands.config import Config
from treadle._commands.folds.members import average
from treadle._commands.predicting import identity_of, load_members, predict_part
from treadle._commands.stored import StoredRun
from treadle._recipes.core.default_writer import with_sample_names
from treadle._recipes.core.mixins import Predicting, mixin_or_default
from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.image.recipe import ImageRecipe
from treadle._recipes.image.video_predictor import VideoPredictor
from treadle._vision.cache import LastImageCache
from treadle._vision.video.frame_folders import FrameFolder
from treadle._vision.video.frame_paths import Bounds, frame_path, holding
from treadle._vision.video.reading import Frame, Video
from treadle.errors import SettingError

_MAX_FRAMES_IN_STRETCH = 128
_MAX_BYTES_IN_STRETCH = 256 * 2**20


def stretches(video: Video, batch_size: int, start: int = 0, every: int = 1) -> Iterator[list[Frame]]:
    """Yield the frames from `start` on, as many at a time as are to be held in memory.

    A list is emptied when the next is asked for. Resuming after any stretch gives the same later ones.
    """
    width, height = video.size
    num_that_fit = max(_MAX_BYTES_IN_STRETCH // (3 * width * height), 1)
    frames = video.frames(start, every)
    done = -(-start // every)
    while True:
        count = min(max(min(done, _MAX_FRAMES_IN_STRETCH), batch_size), num_that_fit)
        stretch = list(islice(frames, count // batch_size * batch_size or count))
        if not stretch:
            return
        done += len(stretch)
        yield stretch
        stretch.clear()


class VideoModel:
    """A run's best weights, or its folds' ensemble, for the frames of videos.

    Args:
        run: a run of an `ImageRecipe` that has a `VideoPredictor`.
        config: its config, with a command's changes.
    """

    def __init__(self, run: StoredRun, config: Config) -> None:
        # The frames are in this process's memory, and workers would be started anew for each stretch.
        config = replace(config, settings=config.settings.model_copy(update={"workers": 0}))
        self._members, self.description = load_members(run, config)
        self._predictors: list[VideoPredictor] = []
        for job, _ in self._members:
            recipe = job.recipe
            if not isinstance(recipe, ImageRecipe) or recipe.VideoPredictor is None:
                raise SettingError(f"{run.folder} is a run of {config.recipe}, which takes no video.")
            recipe.cache = LastImageCache()
            self._predictors.append(recipe.VideoPredictor(recipe))
        self.job = self._members[0].job
        """It speaks for an ensemble, as do `recipe` and `predictor`."""
        self.predictor = self._predictors[0]
        self.recipe = self.predictor.recipe
        self.takes_rgb = self.job.facts.get("value_type", "uint8") == "uint8" and self.job.facts.get("bands", 3) == 3
        """Otherwise it takes only a `FrameFolder`, whose files it reads itself."""
        self._folder = run.folder

    def identity(self, sources: Iterable[object]) -> str:
        """Return a hash of the weights, the settings and `sources`, in which a path stands for its size and times."""
        sources = [*sources, getattr(self.recipe, "tuned", None)]
        parts = [identity_of(job, model, sources) for job, model in self._members]
        return hashlib.sha256("".join(parts).encode()).hexdigest()

    def check(self, video: Video) -> None:
        """Raise a `DataError` if the video's first frame is unlike the training images, as colour is to grey."""
        if isinstance(video, FrameFolder):
            self.predictor.dataset(video.files[:1])[0]
            return
        if not self.takes_rgb:
            kind = self.job.facts.get("value_type", "another type")
            raise SettingError(
                f"A video's frames are 8-bit RGB, and {self._folder} was trained on images of "
                f"{kind}{self.recipe.describe_bands()}. Predict images like those."
            )
        for frame in islice(video.frames(), 1):
            with holding(video.path, [frame]):
                self.predictor.dataset([frame_path(video.path, frame.index)])[0]

    def predict(self, video: Video, frames: Sequence[Frame]) -> list[Any]:
        """Return each frame's prediction."""
        paths = [self._path_of(video, frame) for frame in frames]
        with holding(video.path, frames):
            return self._predict(lambda predictor: predictor.dataset(paths), len(paths))

    def predict_boxes(self, video: Video, boxes: Sequence[tuple[Frame, Bounds]]) -> list[Any]:
        """Return each box's prediction: a pose in the frame's pixels for `keypoints`, an embedding for `reid`."""
        paths = [self._path_of(video, frame) for frame, _ in boxes]
        all_bounds = [bounds for _, bounds in boxes]
        with holding(video.path, [frame for frame, _ in boxes]):
            return self._predict(lambda predictor: predictor.box_dataset(paths, all_bounds), len(paths))

    def predict_dataset(self, dataset: SizedDataset) -> Any:
        """Return the predictions for a data set that `recipe` has made."""
        return self._mean_prediction([dataset] * len(self._members))

    def _path_of(self, video: Video, frame: Frame) -> Path:
        if isinstance(video, FrameFolder) and not self.takes_rgb:
            return video.files[frame.index]
        return frame_path(video.path, frame.index)

    def _predict(self, make_dataset: Callable[[VideoPredictor], SizedDataset], count: int) -> list[Any]:
        if not count:
            return []
        predictions = self._mean_prediction([make_dataset(predictor) for predictor in self._predictors])
        if not isinstance(predictions, (Tensor, list)) or len(predictions) != count:
            raise SettingError(
                f"For a video, {self.job.name} must predict a tensor or a PerSample, with one item for each frame."
            )
        return list(predictions)

    def _mean_prediction(self, datasets: Sequence[SizedDataset]) -> Any:
        predictions = []
        for (job, model), dataset in zip(self._members, datasets, strict=True):
            forward = mixin_or_default(job.recipe, Predicting).prediction_forward(dataset)
            predictions.append(predict_part(job, model, with_sample_names(dataset), forward, range(len(dataset))))
        return average(predictions, self.job)
