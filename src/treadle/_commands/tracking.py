"""`treadle track`: following the subjects of videos, a stretch of frames at a time, so that a kill loses little."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from importlib.metadata import version
from itertools import product
from operator import add
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from treadle._commands.console import say
from treadle._commands.predicting import ProgressMessages, without_earlier_outputs
from treadle._commands.tracking_detectors import FileDetector, RunDetector
from treadle._commands.tracking_outputs import Summary, TrackFiles
from treadle._commands.video_inputs import open_videos, output_names, report_damage, videos_at, without_repeats
from treadle._commands.video_model import VideoModel
from treadle._logging.terminal import score_table
from treadle._recipes.core.digests import stamps_digest
from treadle._tracking import deeplabcut, mot, table
from treadle._tracking.scores import Tally
from treadle._tracking.table import CENTRE, Skeleton
from treadle._tracking.tracker import Detections, Tracker, TrackerSettings
from treadle._tracking.truth import Truth
from treadle._version import __version__
from treadle._vision.video.containers import require_pyav
from treadle._vision.video.frame_folders import MOT_FOLDER, FrameFolder, frame_folders_at
from treadle._vision.video.reading import Frame, Video
from treadle.errors import DataError, SettingError, did_you_mean, warn


@dataclass(frozen=True)
class TrackOptions:
    """The command's options, but for its runs."""

    out: Path
    subjects: int | None
    classes: Sequence[str]
    truths: Sequence[Path]
    unlabelled: Literal["skip", "empty"] | None
    draws: bool
    fps: float | None


class Follower:
    """Detects the subjects, gives them ids, and finds their poses.

    Args:
        source: A `detect` run, or a file of detections.
        keypoints: The run that gives each subject's pose.
        reid: The run that gives each detection's embedding.
        options: The command's.
    """

    def __init__(
        self,
        source: VideoModel | FileDetector,
        keypoints: VideoModel | None,
        reid: VideoModel | None,
        options: TrackOptions,
    ) -> None:
        if reid and not reid.takes_rgb:
            raise SettingError("--reid needs a run that was trained on 8-bit RGB or grey images.")
        self.detector = RunDetector(source) if isinstance(source, VideoModel) else source
        self.models = [model for model in (source, keypoints, reid) if isinstance(model, VideoModel)]
        self._keypoints = keypoints
        self._reid = reid
        self._subjects = options.subjects
        self.skeleton = Skeleton(keypoints.job.facts["joints"], keypoints.job.facts["limbs"]) if keypoints else CENTRE
        labels = {name: label for label, name in self.detector.classes.items()}
        for name in options.classes:
            if name not in labels:
                raise SettingError(f"--class {name} is no class of the detections.{did_you_mean(name, list(labels))}")
        self._labels = sorted(labels[name] for name in options.classes) or list(self.detector.classes)

    def follow(self, files: TrackFiles) -> None:
        """Track one video, and publish its files. What an earlier command has done of that is not done again."""
        video = files.video
        patience = max(TrackerSettings.patience, round(video.fps) if video else 0)
        tracker = Tracker(TrackerSettings(self.detector.threshold, self._subjects, patience))
        identity = self._identity(files, tracker.settings)
        with closing(files.staging) as staging:
            staging.begin(identity)
            if not staging.samples_done and files.is_published(identity):
                say(f"{files.name} is already tracked.")
                return
            if staging.samples_done:
                say(f"Resuming {files.name} after {staging.samples_done:,} frames.")
            if not staging.is_complete:
                self._track_frames(files, tracker)
                files.finish(identity, tracker.num_ids)
            staging.publish()

    def _identity(self, files: TrackFiles, settings: TrackerSettings) -> str:
        parts = [__version__, np.__version__, settings, self._labels, files.names]
        parts += [model.identity([]) for model in self.models]
        paths = [self.detector.path] if isinstance(self.detector, FileDetector) else []
        if isinstance(files.video, FrameFolder):
            parts.append(files.video.fps)
            paths += files.video.files
        elif files.video:
            parts.append(version("av"))
            paths.append(files.video.path)
        parts += [*(path.absolute() for path in paths), stamps_digest(paths)]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    def _track_frames(self, files: TrackFiles, tracker: Tracker) -> None:
        start = files.staging.samples_done
        if start:
            tracker.load_state(files.saved_state())
        progress = ProgressMessages()
        for frames, detections in self.detector.stretches(files.video, start):
            detections = [found.select(np.isin(found.labels, self._labels)) for found in detections]
            if self._reid and files.video:
                detections = list(self._with_embeddings(self._reid, files.video, frames, detections))
            tracked = [tracker.update(found) for found in detections]
            poses = _predict_boxes(self._keypoints, files.video, frames, [found.detections.boxes for found in tracked])
            rows = [b"" if frames[0].index else table.header(self.skeleton.joints if self._keypoints else ())]
            for frame, found, frame_poses in zip(frames, tracked, poses, strict=True):
                rows.append(table.lines(frame.index, frame.seconds, found, self.detector.classes, frame_poses))
            mot_lines = [mot.lines(frame.index, found) for frame, found in zip(frames, tracked, strict=True)]
            files.save(b"".join(rows), b"".join(mot_lines), frames[-1].index + 1, tracker)
            progress.say(f"{files.name} is saved up to frame {frames[-1].index:,}, in {files.staging.path}")

    def _with_embeddings(
        self, model: VideoModel, video: Video, frames: Sequence[Frame], detections: Sequence[Detections]
    ) -> Iterator[Detections]:
        """Only confident detections are embedded. Weak ones are many, and often show a part of a subject."""
        masks = [found.confidences >= self.detector.threshold for found in detections]
        boxes = [found.boxes[mask] for found, mask in zip(detections, masks, strict=True)]
        for found, mask, vectors in zip(detections, masks, _predict_boxes(model, video, frames, boxes), strict=True):
            if len(vectors):
                embeddings = np.zeros((len(mask), vectors.shape[1]))
                embeddings[mask] = vectors
                found = found._replace(embeddings=embeddings)
            yield found


def _predict_boxes(
    model: VideoModel | None, video: Video | None, frames: Sequence[Frame], boxes: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return the predictions for each frame's boxes. Without a model they are poses with no joints."""
    counts = [len(in_frame) for in_frame in boxes]
    predictions = np.zeros((sum(counts), 0, 3))
    if model and video and any(counts):
        pairs = [(frame, box) for frame, in_frame in zip(frames, boxes, strict=True) for box in in_frame.tolist()]
        predictions = torch.stack(model.predict_boxes(video, pairs)).double().numpy()
    return np.split(predictions, np.cumsum(counts)[:-1])


def track(
    follower: Follower, inputs: Sequence[str], options: TrackOptions, show: Callable[[Mapping[str, float]], None]
) -> None:
    """Track each video, and print its scores if there is a truth. `show` gets the counts and the scores of all."""
    videos = _find_videos(inputs)
    if options.fps and not any(path.is_dir() for path in videos):
        raise SettingError("--fps is for a folder of frames. A video has its own times.")
    if options.draws:
        require_pyav("--video")
    paths = videos
    if isinstance(follower.detector, FileDetector):
        if len(videos) > 1:
            raise SettingError(f"{follower.detector.path} holds the detections of one video, not of {len(videos):,}.")
        paths = videos or [follower.detector.path]
    if options.truths and len(options.truths) != len(paths):
        raise SettingError(f"Give a --truth for each of the {len(paths):,} video(s), in their order.")
    if options.unlabelled and not options.truths:
        raise SettingError("--unlabelled says how to score, so it needs a --truth.")
    truths = {
        path: Truth(file, path, follower.skeleton, follower.detector.box_size)
        for path, file in zip(paths, options.truths, strict=False)
    }
    opened = _open(videos, follower.models, options.fps)
    all_files = {
        path: TrackFiles(options.out, name, path, opened.get(path), follower.skeleton, draws=options.draws)
        for path, name in zip(paths, output_names(list(map(_named_path, paths))), strict=True)
        if path in opened or not videos
    }
    for files in all_files.values():
        files.require_room()
    for model in follower.models:
        say(f"{model.job.name} runs with the {model.description}.")

    totals: Counter[str] = Counter()
    tallies = {}
    damage = {}
    for path, files in all_files.items():
        follower.follow(files)
        summary = files.published_summary()
        _describe(path, files, summary)
        damage[str(path)] = " ".join(summary.damage)
        totals.update(frames=summary.frames, tracks=summary.tracks)
        if truth := truths.get(path):
            if files.video and max(truth.frames) >= summary.frames:
                lengths = f"{truth.path} has {max(truth.frames) + 1:,} frames, and {path} only {summary.frames:,}."
                if not summary.damage:
                    raise DataError(f"{lengths} Give each video's own --truth, in their order. The tracks are written.")
                warn(lengths)
            tallies[files.name] = truth.tally(files.published_frames(), options.unlabelled)
    show({**totals, **_print_scores(tallies)} if tallies else dict(totals))
    report_damage(damage, skip_bad=follower.detector.skip_bad)


def _find_videos(inputs: Sequence[str]) -> list[Path]:
    videos = []
    for path in map(Path, without_earlier_outputs(inputs)):
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        if not (found := videos_at(path) or frame_folders_at(path)):
            raise DataError(f"{path} is not a video, or a folder with videos or with the frames of one as images.")
        videos += found
    return without_repeats(videos)


def _named_path(path: Path) -> Path:
    """Return a file's path whose stem names the outputs. Each of MOTChallenge's sequences has a folder `img1`."""
    if not path.is_dir():
        return path
    folder = Path(os.path.normpath(path.absolute()))
    return Path(f"{folder.parent if folder.name == MOT_FOLDER else folder}.frames")


def _open(paths: Sequence[Path], models: Sequence[VideoModel], fps: float | None) -> dict[Path, Video]:
    """The first model's `skip_bad` says whether to go on without a video that cannot be used."""

    def open_video(path: Path) -> Video:
        return FrameFolder(path, fps) if path.is_dir() else Video(path)

    videos = open_videos(paths, models[0], open_video) if models else list(map(open_video, paths))
    for model, video in product(models[1:], videos):
        model.check(video)
    return {video.path: video for video in videos}


def _describe(path: Path, files: TrackFiles, summary: Summary) -> None:
    say(f"{path}: {summary.tracks:,} track(s) over {summary.frames:,} frame(s) in {files.staging.folder / files.table}")
    if summary.tracks > deeplabcut.MAX_TRACKS:
        say(f"With over {deeplabcut.MAX_TRACKS} tracks there is no DeepLabCut table. If you know it, give --subjects.")


def _print_scores(tallies: Mapping[str, Tally]) -> dict[str, float]:
    overall = reduce(add, tallies.values()).scores()
    rows = {name: tally.scores() for name, tally in tallies.items()}
    say(score_table(rows, list(overall), "video", overall if len(rows) > 1 else None))
    return overall
